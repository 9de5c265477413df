// The planner: will it fit, and will more GPUs help? Run it with --help for the flags.
#include <cstdlib>
#include <fstream>
#include <iostream>
#include <optional>
#include <string>

#include <ddp/detail/posix/file.hpp>
#include <ddp/scaling/measure_network.hpp>
#include <ddp/world/launch.hpp>

#include "examples/common/program.hpp"
#include "tools/planner/plan.hpp"
#include "tools/planner/request.hpp"

namespace planner {
namespace {

void answer(const Request& request) {
  const Plan plan{request};
  if (!request.svg.empty()) {
    std::ofstream file{request.svg};
    if (!(file << as_svg(plan) << std::flush)) ddp::detail::throw_file_error("write", request.svg);
  }
  std::cout << (request.as_json ? as_json(plan) : as_text(plan));
}

int run(common::Arguments arguments) {
  std::optional<Request> request = parse_request(arguments);
  if (!request) return EXIT_SUCCESS;
  if (!request->measures) {
    answer(*request);
    return EXIT_SUCCESS;
  }
  return ddp::launch(2, [&, &asked = *request](ddp::World& world) {
    Request own = asked;
    own.cluster.network = ddp::scaling::measure_network(world, own.cluster.network);
    override_network(arguments, own);
    if (world.rank() == 0) answer(own);
  });
}

}  // namespace
}  // namespace planner

int main(int argc, char** argv) { return common::run_program(argc, argv, planner::run); }

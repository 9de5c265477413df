// `write_outputs DIRECTORY` trains a model with awkward names for six steps, goes back to step 3,
// and makes the last three again. Step n has a loss of n at first, and of -n the second time.
#include <array>
#include <cstddef>
#include <cstdint>
#include <limits>
#include <span>
#include <string>
#include <string_view>

#include <ddp/ddp.hpp>

#include "tests/support/finished_step.hpp"

namespace {

using namespace std::string_view_literals;

constexpr std::array names{R"(quote" back\slash)"sv, "line\nbreak\ttab\0zero"sv,
                           "</script><b>&amp;"sv, "权重 🙂 وزن"sv, "not utf-8 \xff\xc3"sv};

struct Model {
  std::array<std::array<float, 2>, names.size()> values{}, gradients{};

  void visit_parameters(auto&& visit) {
    for (std::size_t i = 0; i < names.size(); ++i)
      visit(names.at(i), values.at(i), gradients.at(i));
  }
};

void train(ddp::World& world, const std::string& directory, int first_step, double sign) {
  Model model;
  ddp::JsonLines metrics{world, directory + "/metrics.jsonl"};
  ddp::TensorBoard board{world, directory + "/board"};
  ddp::Trainer trainer{model, world, ddp::BucketPerTensor{},
                       ddp::Trace{world, directory + "/trace.json"}};

  // A checkpoint cannot hold these names, so the writers are told of the steps by hand.
  for (std::int64_t step = first_step; step <= 6; ++step) {
    const ddp::StepReport report = trainer.step([&](ddp::Backward& /*pass*/) {
      return ddp::Loss{.sum = sign * static_cast<double>(step), .count = 1};
    });
    metrics.after_step(test::finished_step(world, step, report));
    board.after_step(test::finished_step(world, step, report));
  }
  for (const std::string_view name : names) {
    metrics.log(6, name, sign * std::numeric_limits<double>::infinity());
    board.log(6, name, sign / 2);
  }
}

}  // namespace

int main(int argc, char** argv) {
  const std::string directory = std::span{argv, static_cast<std::size_t>(argc)}.back();
  return ddp::launch(2, [&](ddp::World& world) {
    train(world, directory, 1, 1);
    train(world, directory, 4, -1);
  });
}

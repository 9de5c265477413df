#include "tests/support/ranks.hpp"

#include <functional>
#include <initializer_list>
#include <string>
#include <string_view>

#include "ddp/world/launch.hpp"
#include "ddp/world/launch_threads.hpp"

#include "tests/support/checks.hpp"
#include "tests/support/files.hpp"

namespace test {

Rank& rank_set_up() {
  static Rank set_up = [](ddp::World& /*world*/) {};
  return set_up;
}

void on_threads(int ranks, const Rank& body) {
  ddp::launch_threads(ranks, [&](ddp::World& world) {
    rank_set_up()(world);
    body(world);
  });
}

void check_all_throw(int ranks, const Rank& body, std::initializer_list<std::string_view> parts) {
  on_threads(ranks,
             [&](ddp::World& world) { check_mentions(error_of([&] { body(world); }), parts); });
}

JobResult on_processes(const ddp::LaunchOptions& options,
                       const std::function<int(ddp::World&)>& body) {
  const CapturedErrors errors;
  const int status = ddp::launch(options, body);
  return {status, errors.text()};
}

}  // namespace test

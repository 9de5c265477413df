/// The launchers, compiled once instead of in every test.
#pragma once

#include <functional>
#include <initializer_list>
#include <string>
#include <string_view>

#include "ddp/world/options.hpp"
#include "ddp/world/world.hpp"

namespace test {

using Rank = std::function<void(ddp::World&)>;

/// `on_threads` calls this function first on each rank. A platform may set it before `main`.
Rank& rank_set_up();

void on_threads(int ranks, const Rank& body);

/// Checks that `body` throws a `ddp::Error` with all of `parts` on every rank.
void check_all_throw(int ranks, const Rank& body, std::initializer_list<std::string_view> parts);

struct JobResult {
  int status = 0;
  std::string errors;  // All that the launcher and the ranks wrote to standard error.
};

/// doctest does not see checks in another process, so `body` must throw or print instead.
JobResult on_processes(const ddp::LaunchOptions& options,
                       const std::function<int(ddp::World&)>& body);

}  // namespace test

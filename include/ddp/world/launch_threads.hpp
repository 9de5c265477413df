#pragma once

#include <exception>
#include <mutex>
#include <thread>
#include <utility>
#include <vector>

#include "ddp/count.hpp"
#include "ddp/detail/function_ref.hpp"
#include "ddp/error.hpp"
#include "ddp/world/membership.hpp"
#include "ddp/world/options.hpp"
#include "ddp/world/rank_function.hpp"
#include "ddp/world/supervisor.hpp"
#include "ddp/world/world.hpp"

namespace ddp {
namespace detail {

class FirstException {
 public:
  void keep_current() {
    const std::lock_guard lock{mutex_};
    if (!first_) first_ = std::current_exception();
  }

  [[nodiscard]] std::exception_ptr get() const { return first_; }

 private:
  std::mutex mutex_;
  std::exception_ptr first_;
};

inline void run_rank_as_thread(World& world, FunctionRef<int(World&)> body, FirstException& first) {
  try {
    if (const int status = body(world); status != 0) {
      throw CommonError{describe_exit_status(world.rank(), status)};
    }
  } catch (...) {
    first.keep_current();  // Before the peers hear of it and throw in their turn.
    supervisor_of(world).report(describe_current_exception(supervisor_of(world).name()));
  }
}

inline std::exception_ptr attempt_on_threads(const LaunchOptions& options, int restarts,
                                             FunctionRef<int(World&)> body) {
  FirstException first;
  const auto run = [&](Membership member) {
    try {
      World world = make_world(std::move(member), options);
      run_rank_as_thread(world, body, first);
    } catch (...) {
      first.keep_current();
    }
  };
  std::vector<std::thread> threads;
  try {
    for (Membership& member : connect_locally(static_cast<int>(options.ranks), restarts)) {
      threads.emplace_back(run, std::move(member));
    }
  } catch (...) {
    first.keep_current();  // The ranks that did start see the others' links close.
  }
  for (std::thread& thread : threads) thread.join();
  return first.get();
}

inline void run_threads(LaunchOptions options, FunctionRef<int(World&)> body) {
  validate(options);
  options.min_ranks = 0;  // A thread cannot die alone.
  for (int restarts = 0;
       const std::exception_ptr failure = attempt_on_threads(options, restarts, body); ++restarts) {
    if (restarts == options.max_restarts) std::rethrow_exception(failure);
  }
}

}  // namespace detail

/// Runs `function(world)` on `options.ranks` threads at once, for unit tests, debuggers and
/// ThreadSanitizer. Returns when all have ended, and rethrows the first failure as it was thrown.
template <detail::RankFunction Function>
void launch_threads(const LaunchOptions& options, Function function) {
  detail::run_threads(options,
                      [&](World& world) { return detail::exit_status_of(function, world); });
}

template <detail::Integer Ranks, detail::RankFunction Function>
void launch_threads(Ranks ranks, Function function) {
  launch_threads({.ranks = ranks}, std::move(function));
}

}  // namespace ddp

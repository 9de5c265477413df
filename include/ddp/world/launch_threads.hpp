#pragma once

#include <utility>

#include "ddp/world/rank_function.hpp"
#include "ddp/world/world.hpp"

namespace ddp {
namespace detail {

DDP_DECL void run_threads(LaunchOptions options, RankBody body);

}  // namespace detail

/// Runs `function(world)` on `options.ranks` threads at once, for unit tests, debuggers and
/// ThreadSanitizer. Returns when all have ended, and rethrows the first failure as it was thrown.
template <detail::RankFunction Function>
void launch_threads(const LaunchOptions& options, Function function) {
  detail::run_threads(options,
                      [&](World& world) { return detail::exit_status_of(function, world); });
}

/// Runs `function(world)` on `ranks` threads with the default options.
template <detail::Integer Ranks, detail::RankFunction Function>
void launch_threads(Ranks ranks, Function function) {
  launch_threads({.ranks = ranks}, std::move(function));
}

}  // namespace ddp

#if !defined(DDP_SEPARATE_COMPILATION)
#include "ddp/world/impl/launch_threads.ipp"
#endif

#pragma once

#include <algorithm>

#include "ddp/detail/clock.hpp"
#include "ddp/world/world.hpp"

namespace ddp::detail {

/// Collective. Returns what to add to this rank's clock to get rank 0's, to within a message's
/// round trip. It returns 0 if the measurements allow that, as they do on rank 0's machine.
inline Clock::duration offset_to_first_rank(World& world) {
  const auto now = [] { return Clock::now().time_since_epoch(); };
  Clock::duration least = Clock::duration::min();
  Clock::duration most = Clock::duration::max();
  for (int round = 0; round < 8; ++round) {
    // Rank 0 reads its clock after this rank enters the barrier, and before the broadcast ends.
    const Clock::duration before = now();
    world.barrier();
    const Clock::duration theirs{world.broadcast(now().count())};
    least = std::max(least, theirs - now());
    most = std::min(most, theirs - before);
  }
  const bool may_be_the_same = least.count() <= 0 && most.count() >= 0;
  return may_be_the_same ? Clock::duration{} : least + (most - least) / 2;
}

}  // namespace ddp::detail

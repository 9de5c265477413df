#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <map>
#include <span>
#include <string>
#include <vector>

#include "ddp/count.hpp"
#include "ddp/detail/crc32c.hpp"
#include "ddp/detail/require.hpp"
#include "ddp/detail/text.hpp"
#include "ddp/error.hpp"
#include "ddp/policy/observer/finished_step.hpp"
#include "ddp/policy/role.hpp"
#include "ddp/world/supervisor.hpp"
#include "ddp/world/world.hpp"

namespace ddp {

/// Compares the checksums of the ranks' parameters, and ends the job if they differ: after a stray
/// write, a missing `values_changed()`, or a fault of the hardware. Each check reads all values.
struct ReplicaCheck {
  using Role = role::Observer;

  /// In updates.
  Count every_steps = 100;

  void after_step(const FinishedStep& step) const {
    detail::require_at_least(1, every_steps, "a replica check", "every_steps");
    if (!step.report.updated || step.steps % every_steps != 0) return;
    const std::vector<TensorChecksum> tensors = step.checksums();
    std::vector<std::uint32_t> own;
    own.reserve(tensors.size());
    for (const TensorChecksum& tensor : tensors) own.push_back(tensor.crc32c);
    const Checksums ranks =
        step.world.all_gather(detail::crc_remainder(std::as_bytes(std::span{own})));
    const Vote vote = count_votes(ranks);
    if (vote.agreeing == step.world.size()) return;

    const Checksums right = step.world.broadcast(own, vote.usual);
    const Checksums wrong = step.world.broadcast(own, vote.odd);
    const auto first =
        std::mismatch(right.begin(), right.end(), wrong.begin()).first - right.begin();
    throw detail::CommonError{detail::concat(describe(vote, step), " by step ", step.steps,
                                             ", first in '",
                                             tensors[static_cast<std::size_t>(first)].name, "'")};
  }

 private:
  using Checksums = std::vector<std::uint32_t>;

  struct Vote {
    /// The lowest rank with the most common checksum, and the lowest with another.
    int usual = 0;
    int odd = 0;
    int agreeing = 0;
  };

  static Vote count_votes(const Checksums& ranks) {
    std::map<std::uint32_t, int> votes;
    for (const std::uint32_t checksum : ranks) ++votes[checksum];
    const auto usual = std::max_element(ranks.begin(), ranks.end(),
                                        [&](auto a, auto b) { return votes[a] < votes[b]; });
    const auto odd =
        std::find_if(ranks.begin(), ranks.end(), [&](auto other) { return other != *usual; });
    return {static_cast<int>(usual - ranks.begin()), static_cast<int>(odd - ranks.begin()),
            votes[*usual]};
  }

  static std::string describe(const Vote& vote, const FinishedStep& step) {
    const detail::Topology& topology = detail::supervisor_of(step.world).topology();
    if (2 * vote.agreeing <= step.world.size())
      return detail::concat(topology.describe(vote.usual), " and ", topology.describe(vote.odd),
                            " have diverged");
    return detail::concat(topology.describe(vote.odd), " has diverged from ", vote.agreeing,
                          " other ranks");
  }
};

}  // namespace ddp

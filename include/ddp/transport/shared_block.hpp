#pragma once

#include <cstddef>
#include <memory>

#include "ddp/detail/annotations.hpp"
#include "ddp/device/memory.hpp"
#include "ddp/world/topology.hpp"
#include "ddp/world/world.hpp"

namespace ddp::detail {

/// Zeroed memory that all ranks of a machine can reach, with an equal part for each of them.
struct SharedBlock {
  std::shared_ptr<std::byte> start;
  /// The distance in bytes from one rank's part to the next.
  std::size_t stride = 0;

  [[nodiscard]] std::byte* part(int rank) const {
    return start.get() + stride * static_cast<std::size_t>(rank);
  }

  /// Returns the first `bytes` of this rank's own part, for arrays that the program can reach. A
  /// child that the rank forks gets a copy of them.
  [[nodiscard]] DDP_DECL Memory take_part(int rank, std::size_t bytes) const;
};

/// Collective over the world. Makes a block on each machine, in which every rank reserves its own
/// part, so that those pages are near the core that uses them most. `reads_all` says whether each
/// rank will often read the other ranks' parts.
DDP_DECL SharedBlock share_memory(World& world, const Group& machine, std::size_t bytes,
                                  bool reads_all = true);

}  // namespace ddp::detail

#if !defined(DDP_SEPARATE_COMPILATION)
#include "ddp/transport/impl/shared_block.ipp"
#endif

#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "ddp/detail/numeric.hpp"
#include "ddp/detail/posix/mapping.hpp"
#include "ddp/error.hpp"
#include "ddp/world/call.hpp"
#include "ddp/world/collective_error.hpp"
#include "ddp/world/topology.hpp"
#include "ddp/world/world.hpp"

namespace ddp::detail {

/// Zeroed memory with an equal part for each rank of a machine, all of which each can reach.
struct SharedBlock {
  std::shared_ptr<std::byte> start;
  /// From one rank's part to the next.
  std::size_t stride = 0;

  [[nodiscard]] std::byte* part(int rank) const {
    return start.get() + stride * static_cast<std::size_t>(rank);
  }
};

/// Collective over the world, for a block on each machine. The first of `machine`'s ranks makes the
/// file, and each reserves its own part, so that those pages are near the core that will use them
/// most. `reads_all` says whether each rank will often read the others' parts.
inline SharedBlock share_memory(World& world, const Group& machine, std::size_t bytes,
                                bool reads_all = true) {
  const Call call{.name = "allocate", .count = static_cast<std::int64_t>(bytes)};
  const std::size_t ranks = machine.ranks.size();
  const std::size_t stride = round_up(std::max<std::size_t>(bytes, 1),
                                      bytes >= huge_page_bytes ? huge_page_bytes : page_bytes());

  std::optional<MemoryFile> file;
  const std::vector<std::string> paths = world.all_gather(run_on_all_ranks(world, call, [&] {
    if (stride > physical_memory_bytes() / ranks) {
      throw_error("cannot reserve ", bytes, " bytes of shared memory for each of ", ranks,
                  " ranks: this machine has ", physical_memory_bytes());
    }
    return machine.own == 0 ? file.emplace(MemoryFile::create(stride * ranks)).path() : "";
  }));
  const SharedBlock block = run_on_all_ranks(world, call, [&] {
    const MemoryFile own = MemoryFile::open(paths[static_cast<std::size_t>(machine.rank_at(0))]);
    own.reserve(stride * static_cast<std::size_t>(machine.own), stride);
    const SharedBlock mapped{own.map(), stride};
    ask_for_huge_pages(mapped.part(machine.own), stride);
    return mapped;
  });
  // This maps the other ranks' parts as huge pages too.
  if (reads_all) ask_for_huge_pages(block.start.get(), stride * ranks);
  return block;
}

}  // namespace ddp::detail

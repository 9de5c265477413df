#pragma once

#include <algorithm>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "ddp/detail/numeric.hpp"
#include "ddp/detail/posix/at_fork.hpp"
#include "ddp/detail/posix/mapping.hpp"
#include "ddp/error.hpp"
#include "ddp/transport/shared_block.hpp"
#include "ddp/world/collective_error.hpp"

namespace ddp::detail {

DDP_DECL Memory SharedBlock::take_part(int rank, std::size_t bytes) const {
  const std::shared_ptr<std::byte> own{start, part(rank)};
  if (bytes > 0) copy_on_fork(own, round_up(bytes, page_bytes()));
  return {own, bytes};
}

DDP_DECL SharedBlock share_memory(World& world, const Group& machine, std::size_t bytes,
                                  bool reads_all) {
  const Call call{.name = "allocate", .count = static_cast<std::int64_t>(bytes)};
  const std::size_t ranks = machine.ranks.size();
  std::size_t stride = round_up(std::max<std::size_t>(bytes, 1),
                                bytes >= huge_page_bytes ? huge_page_bytes : page_bytes());
  // On AMD's processors, parts that lie a large power of two apart evict each other from the cache.
  if (stride % (8 * huge_page_bytes) == 0) stride += huge_page_bytes;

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
    const SharedBlock mapped{own.map(), stride};
    own.reserve_huge(mapped.start.get(), stride * static_cast<std::size_t>(machine.own), stride);
    return mapped;
  });
  // This maps the other ranks' parts as huge pages too.
  if (reads_all) ask_for_huge_pages(block.start.get(), stride * ranks);
  return block;
}

}  // namespace ddp::detail

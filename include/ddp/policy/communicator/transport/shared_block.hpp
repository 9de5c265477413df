#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>

#include "ddp/detail/numeric.hpp"
#include "ddp/detail/posix/mapping.hpp"
#include "ddp/detail/posix/memory_file.hpp"
#include "ddp/error.hpp"
#include "ddp/world/call.hpp"
#include "ddp/world/together.hpp"
#include "ddp/world/world.hpp"

namespace ddp::detail {

/// Zeroed memory with an equal part for each rank, all of which every rank can reach.
struct SharedBlock {
  std::shared_ptr<std::byte> start;
  /// From one rank's part to the next.
  std::size_t stride = 0;

  [[nodiscard]] std::byte* part(int rank) const {
    return start.get() + stride * static_cast<std::size_t>(rank);
  }
};

/// Collective. Rank 0 makes the file, and each rank reserves its own part, so that those pages
/// are near the core that will use them most.
inline SharedBlock share_memory(World& world, std::size_t bytes) {
  const Call call{.name = "allocate", .count = static_cast<std::int64_t>(bytes)};
  const auto ranks = static_cast<std::size_t>(world.size());
  const std::size_t stride = round_up(std::max<std::size_t>(bytes, 1), page_bytes());

  std::optional<MemoryFile> file;
  const std::string path = world.broadcast(make_together(world, call, [&] {
    if (stride > physical_memory_bytes() / ranks) {
      throw_error("cannot reserve ", bytes, " bytes of shared memory for each of ", ranks,
                  " ranks: this machine has ", physical_memory_bytes());
    }
    return world.rank() == 0 ? file.emplace(MemoryFile::create(stride * ranks)).path() : "";
  }));
  return make_together(world, call, [&] {
    const MemoryFile own = MemoryFile::open(path);
    own.reserve(stride * static_cast<std::size_t>(world.rank()), stride);
    return SharedBlock{own.map(), stride};
  });
}

}  // namespace ddp::detail

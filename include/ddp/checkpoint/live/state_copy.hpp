/// A job's state in memory: each entry's key and then its elements, as `split_frames` reads them.
#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "ddp/checkpoint/state/entry.hpp"
#include "ddp/checkpoint/state/state_dict.hpp"
#include "ddp/detail/bytes.hpp"
#include "ddp/detail/quoted.hpp"
#include "ddp/detail/text.hpp"
#include "ddp/error.hpp"
#include "ddp/world/control_plane.hpp"
#include "ddp/world/payload.hpp"

namespace ddp::detail {

inline std::string key_of(const Entry& entry) {
  return concat(name_of(entry.section), " ", entry.name);
}

inline std::size_t size_of_copy(const Entry& entry) {
  return 2 * sizeof(std::uint64_t) + key_of(entry).size() + entry.type.size_of(entry.piece.size);
}

/// Requires that this rank has all of the entry.
inline void append_copy(const Entry& entry, Bytes& copy) {
  const auto append = [&](std::span<const std::byte> part, const MemorySpace& space) {
    MemorySpace{}.copy(part, add_frame(copy, part.size()), space);
  };
  const std::string key = key_of(entry);
  append(std::as_bytes(std::span{key}), {});
  append({entry.piece.data, entry.type.size_of(entry.piece.size)}, entry.piece.space);
}

/// The elements in a copy, by their keys.
using CopyIndex = std::map<std::string, std::span<const std::byte>>;

inline CopyIndex index_of_copy(std::span<const std::byte> copy) {
  const std::vector<std::span<const std::byte>> frames = split_frames(copy);
  CopyIndex kept;
  for (std::size_t i = 1; i < frames.size(); i += 2)
    kept.emplace(decode<std::string>(frames[i - 1]), frames[i]);
  return kept;
}

/// Collective, unless `purpose` is a refill.
inline void fill_from_copy(const StateDict& state, Walk::Purpose purpose, const CopyIndex& kept) {
  state.walk(purpose, [&](const Entry& entry) {
    const auto found = kept.find(key_of(entry));
    if (found == kept.end() && entry.is_optional) return;
    if (found == kept.end() ||
        (!entry.resize && found->second.size() != entry.type.size_of(entry.piece.size))) {
      throw_error(Quoted{entry.name},
                  " was absent or had another size before the ranks regrouped; "
                  "the rank's function must build the same things each time");
    }
    std::byte* to =
        entry.resize ? (*entry.resize)(found->second.size() / entry.type.bytes) : entry.piece.data;
    entry.piece.space.copy(found->second, to, {});
  });
}

}  // namespace ddp::detail

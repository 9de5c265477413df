#pragma once

#include <cstddef>
#include <cstring>
#include <utility>
#include <vector>

#include "ddp/checkpoint/catalog.hpp"
#include "ddp/checkpoint/state/entry.hpp"
#include "ddp/checkpoint/state/state_dict.hpp"
#include "ddp/detail/posix/mapping.hpp"
#include "ddp/device/cpu/streaming.hpp"
#include "ddp/device/memory.hpp"

namespace ddp::detail {

/// A copy of one rank's share of a save, on the host, so that training can go on while it is
/// written.
class Snapshot {
 public:
  /// Takes the pages now: faulting them in would cost more than the copy does.
  void reserve(std::size_t bytes) {
    if (bytes <= memory_.as<std::byte>().size()) return;
    memory_ = {};
    memory_ = allocate_on_host(bytes + bytes / 64 + page_bytes());  // Extras may grow a little.
    std::memset(memory_.as<std::byte>().data(), 0, bytes);
  }

  void take(const Catalog& catalog, const StateDict& state) {
    reserve(catalog.bytes());
    shares_.clear();
    std::byte* next = memory_.as<std::byte>().data();
    catalog.for_each_share(state, [&](const Entry& entry, std::size_t index) {
      const std::size_t bytes = entry.type.size_of(entry.piece.size);
      if (entry.piece.space.gpu() == MemorySpace::host) {
        copy_by_streaming({entry.piece.data, bytes}, next);
      } else {
        MemorySpace{}.copy({entry.piece.data, bytes}, next, entry.piece.space);
      }
      shares_.emplace_back(Entry{.section = entry.section,
                                 .type = entry.type,
                                 .shape = entry.shape,
                                 .order = entry.order,
                                 .piece = {next, entry.piece.start, entry.piece.size}},
                           index);
      next += bytes;
    });
    finish_streaming();
  }

  void for_each_share(Catalog::Share use) const {
    for (const auto& [entry, index] : shares_) use(entry, index);
  }

 private:
  Memory memory_;
  std::vector<std::pair<Entry, std::size_t>> shares_;
};

}  // namespace ddp::detail

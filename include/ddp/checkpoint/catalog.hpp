#pragma once

#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "ddp/checkpoint/errand.hpp"
#include "ddp/checkpoint/format/safetensors.hpp"
#include "ddp/checkpoint/format/section.hpp"
#include "ddp/checkpoint/format/tensor_file.hpp"
#include "ddp/checkpoint/state/entry.hpp"
#include "ddp/checkpoint/state/runs.hpp"
#include "ddp/checkpoint/state/scope.hpp"
#include "ddp/checkpoint/state/state_dict.hpp"
#include "ddp/detail/crc32c.hpp"
#include "ddp/detail/function_ref.hpp"
#include "ddp/detail/quoted.hpp"
#include "ddp/detail/text.hpp"
#include "ddp/error.hpp"
#include "ddp/world/world.hpp"

namespace ddp::detail {

/// What a save will write: the table of each file, on which the ranks agree, and this rank's share.
class Catalog {
 public:
  /// Some elements of the tensor that has number `index` in its file's table.
  using Share = FunctionRef<void(const Entry& entry, std::size_t index)>;

  /// Collective. It lists the state and compares it across the ranks, and touches no file.
  Catalog(const StateDict& state, const Errand& errand, const PerSection<Metadata>& metadata)
      : rank_{state.world->rank()}, loads_(static_cast<std::size_t>(state.world->size())) {
    errand.together(
        [&] { state.walk(Walk::Purpose::save, [&](const Entry& entry) { list(entry); }); });
    errand.require_same(description_);
    const std::vector<Crc> first_ranks = state.world->broadcast(fingerprints_);
    errand.together([&] { require_promises_kept(first_ranks); });
    for (const Section section : sections) {
      std::string own;
      errand.together([&] { own = TensorTable::arrange(std::move(own_[section]), {}).json(); });
      const std::vector<std::string> each_ranks = state.world->all_gather(own);
      errand.together([&] { arrange(section, each_ranks, metadata[section]); });
    }
  }

  [[nodiscard]] const TensorTable& table(Section section) const { return tables_[section]; }

  /// The size of this rank's share.
  [[nodiscard]] std::size_t bytes() const { return bytes_; }

  /// Visits the state again, for this rank's share of it.
  void for_each_share(const StateDict& state, Share use) const {
    auto next = items_.begin();
    const auto require_unchanged = [](bool is_unchanged, const std::string& name) {
      if (!is_unchanged)
        throw_error(Quoted{name}, " changed from one call of visit_state to the next");
    };
    state.walk(Walk::Purpose::save, [&](Entry entry) {
      require_unchanged(next != items_.end() && next->name == entry.name &&
                            next->bytes == entry.type.size_of(entry.piece.size),
                        entry.name);
      const Item& item = *next++;
      if (item.size == 0) return;
      entry.piece = {entry.piece.data + entry.type.size_of(item.skipped),
                     entry.piece.start + item.skipped, item.size, entry.piece.space};
      use(entry, tables_[entry.section].find(entry.name).value());
    });
    if (next != items_.end()) require_unchanged(false, next->name);
  }

 private:
  /// Of an entry's piece, which has `bytes`, this rank writes `size` elements after the first
  /// `skipped`.
  struct Item {
    std::string name;
    std::size_t bytes = 0;
    std::int64_t skipped = 0;
    std::int64_t size = 0;
  };

  void list(const Entry& entry) {
    StoredTensor tensor = entry.as_stored();
    if (entry.spread == Spread::per_rank) {
      own_[entry.section].push_back(std::move(tensor));
    } else {
      description_ += concat(Quoted{entry.name}, " as ", tensor.describe_form(), "\n");
      common_[entry.section].push_back(std::move(tensor));
    }
    if (entry.spread == Spread::promised_alike && loads_.size() > 1) take_fingerprint(entry);
    bytes_ += entry.type.size_of(items_.emplace_back(deal(entry)).size);
  }

  /// What all ranks have is split among them if that leaves long runs, and else goes whole to the
  /// one that has least so far.
  Item deal(const Entry& entry) {
    Item item{entry.name, entry.type.size_of(entry.piece.size), 0, entry.piece.size};
    if (entry.spread == Spread::sharded || entry.spread == Spread::per_rank) return item;
    const std::int64_t ranks = std::ssize(loads_);
    if (entry.spread == Spread::from_first_rank) {
      if (rank_ != 0) item.size = 0;
    } else if (entry.order == Order::row_major &&
               static_cast<std::int64_t>(item.bytes) >= ranks * chunk_bytes) {
      item.skipped = entry.piece.size * rank_ / ranks;
      item.size = entry.piece.size * (rank_ + 1) / ranks - item.skipped;
    } else {
      const auto lightest = std::min_element(loads_.begin(), loads_.end());
      *lightest += item.bytes;
      if (lightest - loads_.begin() != rank_) item.size = 0;
    }
    return item;
  }

  void take_fingerprint(const Entry& entry) {
    const std::int64_t bytes = entry.piece.size * entry.type.bytes;
    Crc& crc = fingerprints_.emplace_back();
    mover_.take_from(entry, [&](std::int64_t offset, std::span<std::byte> run) {
      crc ^= crc_share(run, bytes - offset - std::ssize(run));
    });
    fingerprinted_.push_back(entry.name);
  }

  void require_promises_kept(std::span<const Crc> first_ranks) const {
    for (std::size_t i = 0; i < fingerprints_.size(); ++i) {
      if (i < first_ranks.size() && fingerprints_[i] == first_ranks[i]) continue;
      throw_error(Quoted{fingerprinted_[i]},
                  " differs from rank 0's, but an extra must be alike on all ranks unless it is "
                  "wrapped in ddp::per_rank");
    }
  }

  void arrange(Section section, std::span<const std::string> each_ranks, const Metadata& metadata) {
    std::vector<StoredTensor> all = std::move(common_[section]);
    for (const std::string& json : each_ranks) {
      const TensorTable own = TensorTable::parse(json);
      all.insert(all.end(), own.tensors().begin(), own.tensors().end());
    }
    tables_[section] = TensorTable::arrange(std::move(all), metadata);
  }

  int rank_;
  std::vector<Item> items_;  // In the order of the visit.
  std::size_t bytes_ = 0;
  PerSection<TensorTable> tables_;

  // Only the constructor uses these.
  std::vector<std::size_t> loads_;
  std::string description_;
  PerSection<std::vector<StoredTensor>> common_;
  PerSection<std::vector<StoredTensor>> own_;
  std::vector<Crc> fingerprints_;
  std::vector<std::string> fingerprinted_;
  RunMover mover_;
};

/// Collective. A text for a temporary name, which no other save has.
inline std::string make_token(World& world) {
  static std::atomic<int> count = 0;
  return world.broadcast(concat(std::chrono::system_clock::now().time_since_epoch().count(), "-",
                                ::getpid(), "-", ++count));
}

}  // namespace ddp::detail

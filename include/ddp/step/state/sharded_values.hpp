#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <utility>
#include <vector>

#include "ddp/device/memory.hpp"
#include "ddp/step/backend/backend.hpp"
#include "ddp/step/setup/placement.hpp"
#include "ddp/step/state/buffer_pool.hpp"
#include "ddp/step/state/handles.hpp"
#include "ddp/step/state/regions.hpp"
#include "ddp/step/state/site.hpp"
#include "ddp/step/state/value_shards.hpp"
#include "ddp/step/step_report.hpp"

namespace ddp::detail {

/// Values of which a rank keeps only its part: `Zero3`. Some buckets at a time are whole, the same
/// ones on every rank.
class ShardedValues {
 public:
  /// Collective.
  ShardedValues(const Site& site, const ShardHandles& handles)
      : site_{site}, pool_{site.backend->space()}, buffers_(site.buckets().size()) {
    for (const Bucket& bucket : site.buckets()) {
      for (const Slot& slot : bucket.slots) {
        if (slot.size > 0)
          handles[slot.tensor]->set_recovery(
              shards_->recovery_of(bucket, slot, site.tensor(slot).name));
      }
    }
  }

  /// Collective. Takes rank 0's values, a bucket at a time, while the model still has them.
  void take_from_model() {
    for (const Bucket& bucket : site_.buckets()) scatter_from_model(bucket);
  }

  [[nodiscard]] static Memory memory_of(const Slot& /*slot*/) { return {}; }

  /// Where the update writes an element that this rank owns.
  [[nodiscard]] void* at(const Slot& slot, std::int64_t index) const {
    const Bucket& bucket = site_.buckets()[slot.bucket];
    return owned_[bucket].part(slot.offset + index - bucket.own_start, 1).data;
  }

  /// Collective. Frees the buckets that are in neither sorted set, and starts to gather the missing
  /// ones.
  void keep_whole(std::span<const std::size_t> now, std::span<const std::size_t> soon) {
    std::erase_if(whole_, [&](std::size_t index) {
      if (std::binary_search(now.begin(), now.end(), index) ||
          std::binary_search(soon.begin(), soon.end(), index))
        return false;
      arrive(index);
      pool_.give_back(std::move(buffers_[index].memory));
      return true;
    });
    for (const auto indices : {now, soon}) {
      for (const std::size_t index : indices) gather(site_.buckets()[index]);
    }
  }

  /// Of a bucket that is kept whole. Later compute sees its values.
  [[nodiscard]] std::byte* value_of(const Slot& slot) {
    arrive(slot.bucket);
    return as_array(site_.buckets()[slot.bucket]).part(slot).data;
  }

  /// Later compute sees all the buckets that are kept whole.
  void await_whole() {
    for (const std::size_t index : whole_) arrive(index);
  }

  /// Collective. For the buckets that are whole, all ranks take rank 0's values.
  void broadcast() {
    for (const std::size_t index : whole_) scatter(site_.buckets()[index]);
    shards_->note_change();
  }

  /// Before and after an update.
  static void refresh() {}
  void publish() { shards_->note_change(); }

  void trim() { pool_.trim(); }

  void add_to(MemoryReport& report) const {
    report.values += std::ssize(owned_.bytes());
    report.in_flight += pool_.bytes();
  }

 private:
  struct Buffer {
    Memory memory;
    std::optional<Backend::Ticket> on_its_way;
  };

  [[nodiscard]] Array as_array(const Bucket& bucket) const {
    return {buffers_[bucket.index].memory.as<std::byte>().data(), bucket.size, bucket.format.value};
  }

  Array take_buffer(const Bucket& bucket) {
    buffers_[bucket.index].memory = pool_.take(bucket.format.value.size_of(bucket.size));
    return as_array(bucket);
  }

  void scatter_from_model(const Bucket& bucket) {
    const Array whole = take_buffer(bucket);
    for (const Slot& slot : bucket.slots) {
      if (site_.world->rank() == 0 || site_.tensor(slot).is_orphan())
        site_.copy_in(slot, whole.part(slot));
    }
    scatter(bucket);
    site_.backend->finish();
    pool_.give_back(std::move(buffers_[bucket.index].memory));
  }

  void scatter(const Bucket& bucket) {
    site_.backend->run({Exchange::Kind::broadcast, as_array(bucket).bytes()});
    transfer(*site_.backend, as_array(bucket).own_part(bucket), owned_[bucket]);
  }

  void gather(const Bucket& bucket) {
    if (as_array(bucket).data != nullptr) return;
    const Array whole = take_buffer(bucket);
    whole_.push_back(bucket.index);
    transfer(*site_.backend, owned_[bucket], whole.own_part(bucket));
    buffers_[bucket.index].on_its_way =
        site_.backend->start({Exchange::Kind::all_gather, whole.bytes(), whole.type, bucket.index});
  }

  void arrive(std::size_t index) {
    if (const auto ticket = std::exchange(buffers_[index].on_its_way, std::nullopt))
      site_.backend->await(*ticket);
  }

  Site site_;
  std::shared_ptr<ValueShards> shards_ = std::make_shared<ValueShards>(site_);
  Regions owned_ = shards_->owned();
  BufferPool pool_;
  std::vector<Buffer> buffers_;
  std::vector<std::size_t> whole_;
};

}  // namespace ddp::detail

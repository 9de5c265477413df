#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "ddp/device/memory.hpp"
#include "ddp/device/segment.hpp"
#include "ddp/step/backend/backend.hpp"
#include "ddp/step/backend/segment_table.hpp"
#include "ddp/step/setup/formats.hpp"
#include "ddp/step/setup/placement.hpp"
#include "ddp/step/state/regions.hpp"
#include "ddp/step/state/site.hpp"
#include "ddp/step/step_report.hpp"

namespace ddp::detail {

/// Values of which each rank updates its part, and then gathers the rest: `Zero1` and `Zero2`. They
/// lie as the buckets do. Those that the model owns are copies of these.
class GatheredValues {
 public:
  /// Collective.
  explicit GatheredValues(const Site& site)
      : site_{site}, values_{site.allocate_shared([](const Bucket& bucket) {
          return Array{nullptr, bucket.size, bucket.format.value};
        })} {
    for (const Bucket& bucket : site.buckets()) {
      for (const Slot& slot : bucket.slots) {
        const Array place = values_[bucket].part(slot);
        if (site.tensor(slot).is_value_movable()) {
          site.copy_in(slot, place);
        } else {
          from_model_[bucket.kind].add({place.data, site.tensor(slot).value.data(), slot.size});
          to_model_[bucket.kind].add({site.tensor(slot).value.data(), place.data, slot.size});
          const auto [start, size] = site.placement->owned_of(slot);
          own_from_model_[bucket.kind].add(
              {place.part(start, size).data,
               site.tensor(slot).value.data() + place.type.size_of(start), size});
        }
      }
    }
    for (SegmentTable& table : from_model_) table.upload(site.backend->space());
    for (SegmentTable& table : own_from_model_) table.upload(site.backend->space());
    for (SegmentTable& table : to_model_) table.upload(site.backend->space());
  }

  /// For a `Parameter`.
  [[nodiscard]] Memory memory_of(const Slot& slot) const { return values_.share(array_of(slot)); }

  /// Where the update writes an element.
  [[nodiscard]] void* at(const Slot& slot, std::int64_t index) const {
    return array_of(slot).part(index, 1).data;
  }

  /// Collective. All ranks take rank 0's.
  void broadcast() {
    copy(from_model_);
    site_.backend->run({Exchange::Kind::broadcast, values_.bytes()});
    copy(to_model_);
  }

  /// Before this rank's part is read. The program or another trainer may have written the model's.
  void refresh() const { copy(own_from_model_); }

  /// Collective. After an update, or one that was skipped: a GPU's host does not know which.
  void publish() {
    for (const Bucket& bucket : site_.buckets()) {
      site_.backend->start(
          {Exchange::Kind::all_gather, values_[bucket].bytes(), bucket.format.value, bucket.index});
    }
    site_.backend->await_all();
    copy(to_model_);
  }

  /// For one that is about to be replaced.
  void free() { values_ = {}; }

  void add_to(MemoryReport& report) const {
    report.values += std::ssize(values_.bytes()) + site_.model_owned_value_bytes();
  }

 private:
  [[nodiscard]] Array array_of(const Slot& slot) const {
    return values_[site_.buckets()[slot.bucket]].part(slot);
  }

  void copy(const PerKind<SegmentTable>& tables) const {
    const std::span<const Format> formats = site_.placement->formats();
    for (std::size_t kind = 0; kind < formats.size(); ++kind) {
      site_.backend->move(tables[kind].all(), formats[kind].value, formats[kind].value,
                          Store::assign);
    }
  }

  Site site_;
  Regions values_;
  PerKind<SegmentTable> from_model_;
  PerKind<SegmentTable> own_from_model_;
  PerKind<SegmentTable> to_model_;
};

}  // namespace ddp::detail

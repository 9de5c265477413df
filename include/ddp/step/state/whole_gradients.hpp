#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "ddp/device/memory.hpp"
#include "ddp/device/segment.hpp"
#include "ddp/model/parameter.hpp"
#include "ddp/step/backend/backend.hpp"
#include "ddp/step/backend/segment_table.hpp"
#include "ddp/step/setup/formats.hpp"
#include "ddp/step/setup/placement.hpp"
#include "ddp/step/state/regions.hpp"
#include "ddp/step/state/site.hpp"
#include "ddp/step/step_report.hpp"

namespace ddp::detail {

/// Gradients of which every rank has all, and which travel once a step: `Replicated` and `Zero1`.
/// A `Parameter`'s lies where it is reduced, unless the wire has another type.
class WholeGradients {
 public:
  /// Collective.
  explicit WholeGradients(const Site& site)
      : site_{site},
        wire_{site.allocate_shared(
            [](const Bucket& bucket) { return Array{nullptr, bucket.size, bucket.format.wire}; })},
        apart_{site.allocate([&](const Bucket& bucket) {
          const bool has_parameter =
              std::any_of(bucket.slots.begin(), bucket.slots.end(),
                          [&](const Slot& slot) { return site.is_parameter(slot); });
          return Array{nullptr, is_converted(bucket) && has_parameter ? bucket.size : 0,
                       bucket.format.value};
        })} {
    for (const Bucket& bucket : site.buckets()) {
      for (const Slot& slot : bucket.slots) {
        std::byte* gradient = gradient_of(bucket, slot);
        if (const auto& tensor = site.tensor(slot); tensor.hook != nullptr) {
          attended_[bucket.kind].push_back(tensor.memory);
        } else {
          zeroing_[bucket.kind].add({.target = gradient, .size = slot.size});
        }
        if (std::byte* sent = wire_[bucket].part(slot).data; sent != gradient)
          packing_.add({sent, gradient, slot.size});
        gradients_.add({.source = gradient, .size = slot.size});
      }
      packing_.end_part();
      gradients_.end_part();
    }
    for (SegmentTable* table : {&zeroing_.front(), &zeroing_.back(), &packing_, &gradients_})
      table->upload(site.backend->space());
  }

  /// For a `Parameter`.
  [[nodiscard]] Memory memory_of(const Bucket& bucket, const Slot& slot) const {
    const Regions& home = is_converted(bucket) ? apart_ : wire_;
    return home.share(home[bucket].part(slot));
  }

  [[nodiscard]] Array reduced(const Bucket& bucket) const { return wire_[bucket].own_part(bucket); }

  /// A bucket's gradients, where closures write them.
  [[nodiscard]] Segments unsent(const Bucket& bucket) const {
    return gradients_.part(bucket.index);
  }

  /// Before each closure. Wide gradients in floating point go on adding up where they are.
  void begin_pass() {
    const std::span<const Format> formats = site_.placement->formats();
    for (std::size_t kind = 0; kind < formats.size(); ++kind) {
      if (are_kept(formats[kind])) continue;
      site_.backend->zero(zeroing_[kind].all(), formats[kind].value);
      for (ParameterMemory* memory : attended_[kind]) memory->is_grad_stale = true;
    }
    for (const Bucket& bucket : site_.buckets()) {
      if (are_kept(bucket.format)) site_.check->note_kept(bucket, unsent(bucket));
    }
  }

  /// After a closure that is not the step's last. 16-bit gradients are added up as `float`s.
  void hold() {
    for (const Bucket& bucket : site_.buckets()) {
      if (bucket.format.is_fixed_point()) {
        encode(bucket);
      } else if (bucket.format.has_master()) {
        add_to_sums(bucket);
      }
      if (!site_.first_norm->is_measuring()) continue;
      if (!bucket.format.is_fixed_point()) pack(bucket);
      site_.first_norm->add(wire_[bucket]);
    }
    ++held_passes_;
  }

  /// In the step's last closure, once the bucket's gradients are final. It returns at once.
  void send(const Bucket& bucket) {
    if (bucket.format.is_fixed_point()) {
      encode(bucket);
    } else if (held_passes_ > 0 && bucket.format.has_master()) {
      add_to_sums(bucket);
      transfer(*site_.backend, sums_[bucket], wire_[bucket]);
    } else {
      pack(bucket);
    }
    site_.first_norm->add(wire_[bucket]);
    site_.backend->start({Exchange::Kind::reduce, wire_[bucket].bytes(), bucket.format.wire,
                          bucket.index, bucket.names});
  }

  /// Later compute sees the `reduced` gradients.
  void complete() {
    held_passes_ = 0;
    site_.backend->await_all();
  }

  /// For one that is about to be replaced.
  void free() {
    for (Regions* regions : {&wire_, &apart_, &sums_}) *regions = {};
  }

  void add_to(MemoryReport& report) const {
    report.gradients +=
        std::ssize(wire_.bytes()) + std::ssize(apart_.bytes()) + site_.model_owned_gradient_bytes();
    report.accumulator += std::ssize(sums_.bytes());
  }

 private:
  static bool is_converted(const Bucket& bucket) {
    return bucket.format.wire != bucket.format.value;
  }

  [[nodiscard]] std::byte* gradient_of(const Bucket& bucket, const Slot& slot) const {
    return site_.is_parameter(slot) ? memory_of(bucket, slot).as<std::byte>().data()
                                    : site_.tensor(slot).grad.data();
  }

  [[nodiscard]] bool are_kept(const Format& format) const {
    return held_passes_ > 0 && !format.has_master() && !format.is_fixed_point();
  }

  [[nodiscard]] Store summing() const { return held_passes_ > 0 ? Store::add : Store::assign; }

  void pack(const Bucket& bucket) const {
    site_.backend->move(packing_.part(bucket.index), bucket.format.wire, bucket.format.value,
                        Store::assign);
  }

  void encode(const Bucket& bucket) const {
    site_.fixed_point->encode(bucket, packing_.part(bucket.index), summing());
    site_.check->note_integers(bucket, wire_[bucket]);
  }

  void add_to_sums(const Bucket& bucket) {
    if (!sums_.exists()) make_sums();
    site_.backend->move(summing_.part(bucket.index), bucket.format.wide, bucket.format.value,
                        summing());
  }

  void make_sums() {
    sums_ = site_.allocate([](const Bucket& bucket) {
      return Array{nullptr, bucket.format.has_master() ? bucket.size : 0, bucket.format.wide};
    });
    for (const Bucket& bucket : site_.buckets()) {
      for (const Slot& slot : bucket.slots) {
        if (bucket.format.has_master())
          summing_.add({sums_[bucket].part(slot).data, gradient_of(bucket, slot), slot.size});
      }
      summing_.end_part();
    }
    summing_.upload(site_.backend->space());
  }

  Site site_;
  Regions wire_;
  Regions apart_;
  Regions sums_;  // Made at the first `hold`.
  PerKind<SegmentTable> zeroing_;
  PerKind<std::vector<ParameterMemory*>> attended_;
  SegmentTable packing_;
  SegmentTable gradients_;
  SegmentTable summing_;
  std::int64_t held_passes_ = 0;
};

}  // namespace ddp::detail

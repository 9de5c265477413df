#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "ddp/device/backend.hpp"
#include "ddp/device/memory.hpp"
#include "ddp/device/segment.hpp"
#include "ddp/model/parameter.hpp"
#include "ddp/step/bucket_layout.hpp"
#include "ddp/step/context.hpp"
#include "ddp/step/formats.hpp"
#include "ddp/step/step_report.hpp"
#include "ddp/step/store/bucket_arrays.hpp"
#include "ddp/step/store/fixed_point_sum.hpp"
#include "ddp/step/store/gradient_store.hpp"
#include "ddp/step/store/segment_table.hpp"

namespace ddp::detail {

/// Keeps all gradients on every rank, and reduces them once a step, as `Replicated` and `Zero1` do.
/// A `Parameter`'s gradient lies in the array that is reduced, unless the wire has another type.
class WholeGradients final : public GradientStore {
 public:
  /// Collective. `fixed_point` is null unless the summation is `Reproducible`.
  WholeGradients(const StepContext& context, const FixedPointSum* fixed_point)
      : context_{context},
        fixed_point_{fixed_point},
        wire_{context.allocate_shared(
            [](const Bucket& bucket) { return Array{nullptr, bucket.size, bucket.format.wire}; })},
        unconverted_{context.allocate([&](const Bucket& bucket) {
          const bool has_parameter =
              std::any_of(bucket.slots.begin(), bucket.slots.end(),
                          [&](const Slot& slot) { return context.is_parameter(slot); });
          return Array{nullptr, is_converted(bucket) && has_parameter ? bucket.size : 0,
                       bucket.format.value};
        })} {
    for (const Bucket& bucket : context.buckets()) {
      for (const Slot& slot : bucket.slots) {
        std::byte* gradient = gradient_of(bucket, slot);
        if (const auto& tensor = context.tensor(slot); tensor.hook != nullptr) {
          hooked_[bucket.kind].push_back(tensor.memory);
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
      table->upload(context.backend->space());
  }

  void begin_pass(bool /*finds_late_writes*/) override {
    const std::span<const Format> formats = context_.layout->formats();
    for (std::size_t kind = 0; kind < formats.size(); ++kind) {
      if (is_in_place(formats[kind])) continue;
      context_.backend->zero(zeroing_[kind].all(), formats[kind].value);
      for (ParameterMemory* memory : hooked_[kind]) memory->is_grad_stale = true;
    }
  }

  [[nodiscard]] bool accumulates_in_place(const Bucket& bucket) const override {
    return is_in_place(bucket.format);
  }
  [[nodiscard]] Segments local(const Bucket& bucket) const override {
    return gradients_.part(bucket.index);
  }

  /// 16-bit gradients are accumulated as `float`s.
  Array accumulate(const Bucket& bucket, bool needs_packed) override {
    if (bucket.format.is_fixed_point()) return pack(bucket);
    if (bucket.format.has_master()) add_to_sums(bucket);
    if (needs_packed) copy_to_wire(bucket);
    return wire_[bucket];
  }

  Array pack(const Bucket& bucket) override {
    if (bucket.format.is_fixed_point()) {
      fixed_point_->encode(bucket, packing_.part(bucket.index), summing());
    } else if (passes_ > 0 && bucket.format.has_master()) {
      add_to_sums(bucket);
      transfer(*context_.backend, sums_[bucket], wire_[bucket]);
    } else {
      copy_to_wire(bucket);
    }
    return wire_[bucket];
  }

  void end_pass() override { ++passes_; }

  void complete() override {
    passes_ = 0;
    context_.queue->await_all();
  }

  [[nodiscard]] Array reduced(const Bucket& bucket) const override {
    return wire_[bucket].own_part(bucket);
  }

  void bind(const Slot& slot, ParameterMemory& memory) const override {
    memory.grad = memory_of(context_.buckets()[slot.bucket], slot);
  }

  void free() override {
    for (BucketArrays* arrays : {&wire_, &unconverted_, &sums_}) *arrays = {};
  }

  void add_to(MemoryReport& report) const override {
    report.gradients +=
        std::ssize(wire_.bytes()) + std::ssize(unconverted_.bytes()) +
        context_.trained_bytes([](const TensorInfo& own) { return own.memory == nullptr; });
    report.accumulator += std::ssize(sums_.bytes());
  }

 private:
  static bool is_converted(const Bucket& bucket) {
    return bucket.format.wire != bucket.format.value;
  }

  [[nodiscard]] Memory memory_of(const Bucket& bucket, const Slot& slot) const {
    const BucketArrays& arrays = is_converted(bucket) ? unconverted_ : wire_;
    return arrays.share(arrays[bucket].part(slot));
  }

  [[nodiscard]] std::byte* gradient_of(const Bucket& bucket, const Slot& slot) const {
    return context_.is_parameter(slot) ? memory_of(bucket, slot).as<std::byte>().data()
                                       : context_.tensor(slot).grad.data();
  }

  /// Wide gradients in floating point go on adding up where they are.
  [[nodiscard]] bool is_in_place(const Format& format) const {
    return passes_ > 0 && !format.has_master() && !format.is_fixed_point();
  }

  [[nodiscard]] Store summing() const { return passes_ > 0 ? Store::add : Store::assign; }

  void copy_to_wire(const Bucket& bucket) const {
    context_.backend->move(packing_.part(bucket.index), bucket.format.wire, bucket.format.value,
                           Store::assign);
  }

  void add_to_sums(const Bucket& bucket) {
    if (!sums_.exists()) make_sums();
    context_.backend->move(summing_.part(bucket.index), bucket.format.wide, bucket.format.value,
                           summing());
  }

  void make_sums() {
    sums_ = context_.allocate([](const Bucket& bucket) {
      return Array{nullptr, bucket.format.has_master() ? bucket.size : 0, bucket.format.wide};
    });
    for (const Bucket& bucket : context_.buckets()) {
      for (const Slot& slot : bucket.slots) {
        if (bucket.format.has_master())
          summing_.add({sums_[bucket].part(slot).data, gradient_of(bucket, slot), slot.size});
      }
      summing_.end_part();
    }
    summing_.upload(context_.backend->space());
  }

  StepContext context_;
  const FixedPointSum* fixed_point_;
  BucketArrays wire_;
  BucketArrays unconverted_;  // The `Parameter`s' gradients, if the wire has another type.
  BucketArrays sums_;         // Made at the first `accumulate`.
  PerKind<SegmentTable> zeroing_;
  PerKind<std::vector<ParameterMemory*>>
      hooked_;  // A framework overwrites these, so they need no zeroing.
  SegmentTable packing_;
  SegmentTable gradients_;
  SegmentTable summing_;
  std::int64_t passes_ = 0;  // Those that have ended in this step.
};

}  // namespace ddp::detail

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
#include "ddp/step/store/slot_arrays.hpp"
#include "ddp/step/store/staging.hpp"

namespace ddp::detail {

/// Keeps all gradients on every rank, and reduces them once a step, as `Replicated` and `Zero1` do.
/// A bucket takes one of three ways:
///
/// - If it has only `Parameter`s, their gradients lie in the array that is reduced.
/// - If it has storage that the model owns, it is staged, and the sums replace the gradients.
/// - If the wire has another type, the gradients are converted into an array of that type.
class WholeGradients final : public GradientStore {
 public:
  /// Collective. `fixed_point` is null unless the summation is `Reproducible`.
  WholeGradients(const StepContext& context, const FixedPointSum* fixed_point)
      : context_{context},
        fixed_point_{fixed_point},
        wire_{context.allocate_shared([&](const Bucket& bucket) {
          return Array{nullptr, is_staged(bucket) ? 0 : bucket.size, bucket.format.wire};
        })} {
    std::vector<bool> is_apart;
    for (const Bucket& bucket : context.buckets())
      is_apart.push_back(wire_[bucket].size == 0 || is_converted(bucket));
    apart_ = {context,
              [&](const Slot& slot) { return is_apart[slot.bucket] && context.is_parameter(slot); },
              [&](std::size_t bytes) { return context.backend->space().allocate(bytes); }};
    staging_ = {context, Collective::Kind::reduce,
                [&](const Bucket& bucket) { return wire_[bucket].size == 0; },
                [&](const Slot& slot) { return gradient_of(slot); }};

    for (const Bucket& bucket : context.buckets()) {
      for (const Slot& slot : bucket.slots) {
        std::byte* gradient = gradient_of(slot);
        if (const auto& tensor = context.tensor(slot); tensor.hook != nullptr) {
          hooked_[bucket.kind].push_back(tensor.memory);
        } else {
          zeroing_[bucket.kind].add({.target = gradient, .size = slot.size});
        }
        if (is_converted(bucket))
          packing_.add({wire_[bucket].part(slot).data, gradient, slot.size});
        gradients_.add({.source = gradient, .size = slot.size});
      }
      packing_.end_part();
      gradients_.end_part();
    }
    for (SegmentTable* table : {&zeroing_.front(), &zeroing_.back(), &packing_, &gradients_})
      table->upload(context.backend->space());
  }

  void begin_pass(bool /*finds_late_writes*/) override {
    if (is_cleared()) return;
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
    if (bucket.format.is_fixed_point()) return encode(bucket, encoding_clears());
    if (bucket.format.has_master()) add_to_sums(bucket);
    if (needs_packed) convert(bucket);
    return wire_[bucket];
  }

  Array pack(const Bucket& bucket) override {
    const Format& format = bucket.format;
    if (format.is_fixed_point()) return encode(bucket, /*clears=*/false);
    if (passes_ > 0 && format.has_master()) {
      add_to_sums(bucket);
      context_.backend->move(narrowing_.part(bucket.index), format.wire, format.wide,
                             Store::assign);
    } else {
      convert(bucket);
    }
    return wire_[bucket];
  }

  [[nodiscard]] std::span<const StagedChunk> chunks_of(const Bucket& bucket) const override {
    return staging_.chunks_of(bucket);
  }

  void end_pass() override { ++passes_; }

  [[nodiscard]] bool is_cleared() const override { return passes_ > 0 && encoding_clears(); }

  void complete() override {
    passes_ = 0;
    context_.queue->await_all();
  }

  [[nodiscard]] Array reduced(const Slot& slot) const override {
    const auto [start, size] = context_.layout->owned_of(slot);
    return sent(slot).part(start, size);
  }

  void clear_after_step() override { begin_pass(/*finds_late_writes=*/false); }

  void bind(const Slot& slot, ParameterMemory& memory) const override {
    memory.grad = memory_of(slot);
  }

  void free() override {
    wire_ = sums_ = {};
    apart_ = {};
    staging_ = {};
  }

  void add_to(MemoryReport& report) const override {
    report.gradients +=
        std::ssize(wire_.bytes()) + std::ssize(apart_.bytes()) +
        context_.trained_bytes([](const TensorInfo& own) { return own.memory == nullptr; });
    report.accumulator += std::ssize(sums_.bytes());
    report.in_flight += staging_.bytes();
  }

 private:
  static bool is_converted(const Bucket& bucket) {
    return bucket.format.wire != bucket.format.value;
  }

  [[nodiscard]] bool is_staged(const Bucket& bucket) const {
    return !is_converted(bucket) &&
           !std::all_of(bucket.slots.begin(), bucket.slots.end(),
                        [&](const Slot& slot) { return context_.is_parameter(slot); });
  }

  [[nodiscard]] Memory memory_of(const Slot& slot) const {
    const Bucket& bucket = context_.buckets()[slot.bucket];
    if (wire_[bucket].size == 0 || is_converted(bucket)) return apart_.share(slot);
    return wire_.share(wire_[bucket].part(slot));
  }

  [[nodiscard]] std::byte* gradient_of(const Slot& slot) const {
    return context_.is_parameter(slot) ? memory_of(slot).as<std::byte>().data()
                                       : context_.tensor(slot).grad.data();
  }

  /// Returns where the reduction reads a tensor's gradient, and leaves its sum.
  [[nodiscard]] Array sent(const Slot& slot) const {
    const Array& wire = wire_[context_.buckets()[slot.bucket]];
    return wire.size > 0 ? wire.part(slot) : Array{gradient_of(slot), slot.size, wire.type};
  }

  /// `float` and `double` gradients accumulate in place, except under `Reproducible`.
  [[nodiscard]] bool is_in_place(const Format& format) const {
    return passes_ > 0 && !format.has_master() && !format.is_fixed_point();
  }

  [[nodiscard]] Store summing() const { return passes_ > 0 ? Store::add : Store::assign; }

  /// Between two closures, the pass that encodes the gradients also clears them. A framework's need
  /// no clearing.
  [[nodiscard]] bool encoding_clears() const {
    return fixed_point_ != nullptr && fixed_point_->reads_all_gradients() &&
           context_.table->hooks().empty();
  }

  [[nodiscard]] Array encode(const Bucket& bucket, bool clears) const {
    fixed_point_->encode(
        bucket, packing_.part(bucket.index), wire_[bucket], summing(),
        [&](const Slot& slot) { return gradient_of(slot); }, clears);
    return wire_[bucket];
  }

  void convert(const Bucket& bucket) const {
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
        if (!bucket.format.has_master()) continue;
        std::byte* sum = sums_[bucket].part(slot).data;
        summing_.add({sum, gradient_of(slot), slot.size});
        narrowing_.add({sent(slot).data, sum, slot.size});
      }
      summing_.end_part();
      narrowing_.end_part();
    }
    summing_.upload(context_.backend->space());
    narrowing_.upload(context_.backend->space());
  }

  StepContext context_;
  const FixedPointSum* fixed_point_;
  BucketArrays wire_;  // The array of a staged bucket is empty.
  SlotArrays apart_;   // The gradients of the `Parameter`s that do not lie in `wire_`.
  Staging staging_;
  BucketArrays sums_;  // Made at the first `accumulate`.
  PerKind<SegmentTable> zeroing_;
  // A framework overwrites these, so they need no zeroing.
  PerKind<std::vector<ParameterMemory*>> hooked_;
  SegmentTable packing_;
  SegmentTable gradients_;
  SegmentTable summing_;
  SegmentTable narrowing_;
  std::int64_t passes_ = 0;  // Those that have ended in this step.
};

}  // namespace ddp::detail

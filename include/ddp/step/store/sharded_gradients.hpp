#pragma once

#include <algorithm>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <span>
#include <utility>
#include <vector>

#include "ddp/detail/posix/guard_pages.hpp"
#include "ddp/detail/quoted.hpp"
#include "ddp/detail/text.hpp"
#include "ddp/device/backend.hpp"
#include "ddp/device/memory.hpp"
#include "ddp/device/segment.hpp"
#include "ddp/error.hpp"
#include "ddp/model/shard_handle.hpp"
#include "ddp/step/bucket_layout.hpp"
#include "ddp/step/context.hpp"
#include "ddp/step/step_report.hpp"
#include "ddp/step/store/bucket_arrays.hpp"
#include "ddp/step/store/buffer_pool.hpp"
#include "ddp/step/store/fixed_point_sum.hpp"
#include "ddp/step/store/gradient_store.hpp"

namespace ddp::detail {

/// Keeps only this rank's shard of the gradients, as `Zero2` and `Zero3` do.
///
/// A bucket gets memory when the closure first asks for one of its gradients, and is reduced in
/// every pass. Then this rank's shard of the sum is kept, and the memory goes to another bucket.
class ShardedGradients final : public GradientStore {
 public:
  /// `fixed_point` is null unless the summation is `Reproducible`.
  ShardedGradients(const StepContext& context, const FixedPointSum* fixed_point)
      : context_{context},
        fixed_point_{fixed_point},
        handles_(context.table->tensors().size()),
        owned_{context.allocate([](const Bucket& bucket) {
          return Array{nullptr, bucket.own_size, bucket.format.wire};
        })},
        pool_{context.backend->space()},
        buffers_(context.buckets().size()) {
    for (const Bucket& bucket : context.buckets()) {
      for (const Slot& slot : bucket.slots) {
        if (slot.size == 0) continue;
        const TensorInfo& tensor = context.tensor(slot);
        handles_[slot.tensor] = std::make_shared<ShardHandle>(
            tensor.name, slot.tensor, tensor.bytes(), context.stage.shards_values);
        handles_[slot.tensor]->attach(allocator_);
      }
    }
  }
  ShardedGradients(const ShardedGradients&) = delete;
  ShardedGradients& operator=(const ShardedGradients&) = delete;
  ~ShardedGradients() override {
    for (const std::shared_ptr<ShardHandle>& handle : handles_) {
      if (handle) handle->detach();
    }
  }

  /// Returns the handle of each tensor, which is null for a buffer and for an empty tensor.
  [[nodiscard]] std::span<const std::shared_ptr<ShardHandle>> handles() const { return handles_; }

  void bind(const Slot& slot, ParameterMemory& memory) const override {
    memory.shard = handles_[slot.tensor];
  }

  [[nodiscard]] Array reduced(const Slot& slot) const override {
    const Bucket& bucket = context_.buckets()[slot.bucket];
    const auto [start, size] = context_.layout->owned_of(slot);
    return owned_[bucket].part(size > 0 ? slot.offset + start - bucket.own_start : 0, size);
  }

  [[nodiscard]] std::optional<GradientPlace> place_of(const std::byte* address) const override {
    const std::lock_guard lock{mutex_};
    const std::less<> before;
    for (const Bucket& bucket : context_.buckets()) {
      const Array whole = as_array(bucket);
      if (buffers_[bucket.index].is_sent || whole.data == nullptr || before(address, whole.data) ||
          !before(address, whole.data + whole.bytes().size()))
        continue;
      const auto after =
          std::partition_point(bucket.slots.begin(), bucket.slots.end(),
                               [&](const Slot& slot) { return whole.part(slot).data <= address; });
      const Slot& slot = after[-1];
      return GradientPlace{slot.tensor, static_cast<std::size_t>(address - whole.part(slot).data)};
    }
    return std::nullopt;
  }

  /// There are none if the closure has asked for none.
  [[nodiscard]] Segments local(const Bucket& bucket) const override {
    const std::lock_guard lock{mutex_};
    const Array whole = as_array(bucket);
    return Segments::of(nullptr, whole.data, whole.data != nullptr ? whole.size : 0);
  }

  void begin_pass(bool finds_late_writes) override {
    free_stray_gradients();
    is_between_passes_ = false;
    finds_late_writes_ = finds_late_writes;
    guard_pages_.reset();
    if (finds_late_writes && context_.backend->space().gpu() == MemorySpace::host)
      guard_pages_.emplace();
  }

  void refuse_use(bool refuses) override { is_between_passes_ = refuses; }

  void free_stray_gradients() override {
    const std::lock_guard lock{mutex_};
    if (passes_ > 0) return;
    for (const Bucket& bucket : context_.buckets()) {
      set_gradients(bucket, {});
      pool_.discard(std::move(buffers_[bucket.index].memory));
    }
  }

  Array pack(const Bucket& bucket) override {
    const std::lock_guard lock{mutex_};
    const Array whole = open(bucket);
    set_gradients(bucket, {});
    sent_.push_back(bucket.index);
    buffers_[bucket.index].is_sent = true;
    if (bucket.format.wire == bucket.format.value) return whole;
    Memory& memory = buffers_[bucket.index].memory;
    Memory unconverted = std::exchange(memory, pool_.take(bucket.format.wire.size_of(bucket.size)));
    const Array wire{memory.as<std::byte>().data(), bucket.size, bucket.format.wire};
    if (bucket.format.is_fixed_point()) {
      fixed_point_->encode(bucket, Segments::of(wire.data, whole.data, wire.size), wire,
                           Store::assign, [&](const Slot& slot) { return whole.part(slot).data; });
    } else {
      transfer(*context_.backend, whole, wire);
    }
    release(bucket, std::move(unconverted));
    return wire;
  }

  void on_started(const Bucket& bucket, CollectiveQueue::Work work) override {
    const std::lock_guard lock{mutex_};
    buffers_[bucket.index].work = work;
    // A late write to a bucket that is in flight would pass unseen.
    if (sent_.size() - kept_ > (finds_late_writes_ ? 0 : max_in_flight)) keep_oldest();
  }

  void end_pass() override {
    const std::lock_guard lock{mutex_};
    while (kept_ < sent_.size()) keep_oldest();
    for (Buffer& buffer : buffers_) buffer.is_sent = false;
    sent_.clear();
    kept_ = 0;
    ++passes_;
    is_between_passes_ = true;
  }

  void complete() override {
    for (const Bucket& bucket : context_.buckets()) {
      if (passes_ > 1 && needs_sums(bucket))
        transfer(*context_.backend, sums_[bucket], owned_[bucket]);
    }
    passes_ = 0;
    is_between_passes_ = false;
  }

  void add_to(MemoryReport& report) const override {
    const std::lock_guard lock{mutex_};
    report.gradients += std::ssize(owned_.bytes());
    report.accumulator += std::ssize(sums_.bytes());
    report.in_flight += pool_.bytes();
  }

 private:
  static constexpr std::size_t max_in_flight = 2;

  struct Buffer {
    Memory memory;
    CollectiveQueue::Work work = 0;
    bool is_sent = false;
  };

  /// Gives a bucket memory when a `Parameter`'s gradient is asked for, on any thread.
  struct Allocator {
    ShardedGradients* self;

    void operator()(std::size_t tensor) const {
      const std::lock_guard lock{self->mutex_};
      const Slot& slot = self->context_.layout->slot_of(tensor);
      if (self->buffers_[slot.bucket].is_sent) {
        throw_error("the gradient of '", self->context_.tensor(slot).name,
                    "' was used after ready() had announced it");
      }
      if (self->is_between_passes_) {
        throw_error("the gradient of '", self->context_.tensor(slot).name,
                    "' was used between two closures of a step, or after reduce(), when it is "
                    "sharded; use it only inside a closure");
      }
      self->open(self->context_.buckets()[slot.bucket]);
    }
  };

  static bool needs_sums(const Bucket& bucket) {
    return bucket.format.wire.bytes < bucket.format.wide.bytes;
  }

  [[nodiscard]] Array as_array(const Bucket& bucket) const {
    return {buffers_[bucket.index].memory.as<std::byte>().data(), bucket.size, bucket.format.value};
  }

  Array open(const Bucket& bucket) {
    if (as_array(bucket).data == nullptr && bucket.size > 0) {
      buffers_[bucket.index].memory = pool_.take(bucket.format.value.size_of(bucket.size));
      clear(*context_.backend, as_array(bucket));
      set_gradients(bucket, as_array(bucket));
    }
    return as_array(bucket);
  }

  void set_gradients(const Bucket& bucket, const Array& whole) const {
    for (const Slot& slot : bucket.slots) {
      if (slot.size > 0)
        handles_[slot.tensor]->set_grad(whole.data != nullptr ? whole.part(slot).data : nullptr);
    }
  }

  /// Returns a block to the pool. While late writes are looked for, it is unmapped instead, since a
  /// write to reused memory would change another tensor's gradient.
  void release(const Bucket& bucket, Memory block) {
    if (!guard_pages_ || bucket.slots.empty()) return pool_.give_back(std::move(block));
    guard_pages_->guard_when_freed(
        owner_of(block),
        concat("ddp: a gradient in the bucket of ",
               Quoted{context_.tensor(bucket.slots.front()).name},
               " was used after ready() or unused() had announced it; make that call after the "
               "last write\n"));
    pool_.discard(std::move(block));
  }

  /// Awaits the oldest reduction, and adds this rank's shard of it to the step's sum. From a step's
  /// second pass on, 16-bit shards are added as `float`s.
  void keep_oldest() {
    Backend& backend = *context_.backend;
    const Bucket& bucket = context_.buckets()[sent_[kept_++]];
    Buffer& buffer = buffers_[bucket.index];
    context_.queue->await(buffer.work);
    const Array part =
        Array{buffer.memory.as<std::byte>().data(), bucket.size, bucket.format.wire}.own_part(
            bucket);
    if (passes_ == 0 || !needs_sums(bucket)) {
      transfer(backend, part, owned_[bucket], passes_ == 0 ? Store::assign : Store::add);
    } else {
      if (!sums_.exists()) {
        sums_ = context_.allocate([](const Bucket& any) {
          return Array{nullptr, needs_sums(any) ? any.own_size : 0, any.format.wide};
        });
      }
      if (passes_ == 1) transfer(backend, owned_[bucket], sums_[bucket]);
      transfer(backend, part, sums_[bucket], Store::add);
    }
    release(bucket, std::move(buffer.memory));
  }

  StepContext context_;
  const FixedPointSum* fixed_point_;
  std::vector<std::shared_ptr<ShardHandle>> handles_;
  Allocator allocator_{this};
  BucketArrays owned_;
  BucketArrays sums_;
  mutable std::mutex mutex_;
  BufferPool pool_;
  bool finds_late_writes_ = false;
  std::optional<GuardPages> guard_pages_;  // Set while late writes are looked for on the host.
  std::vector<Buffer> buffers_;
  std::vector<std::size_t> sent_;  // The buckets that were packed in this pass, in that order.
  std::size_t kept_ = 0;           // The number of those whose sums have been added.
  std::int64_t passes_ = 0;        // Those that have ended in this step.
  std::atomic<bool> is_between_passes_ = false;
};

}  // namespace ddp::detail

#pragma once

#include <algorithm>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <mutex>
#include <optional>
#include <utility>
#include <vector>

#include "ddp/detail/posix/guard_pages.hpp"
#include "ddp/detail/quoted.hpp"
#include "ddp/detail/text.hpp"
#include "ddp/device/memory.hpp"
#include "ddp/device/segment.hpp"
#include "ddp/error.hpp"
#include "ddp/step/backend/backend.hpp"
#include "ddp/step/setup/placement.hpp"
#include "ddp/step/state/buffer_pool.hpp"
#include "ddp/step/state/handles.hpp"
#include "ddp/step/state/regions.hpp"
#include "ddp/step/state/site.hpp"
#include "ddp/step/step_report.hpp"

namespace ddp::detail {

/// Gradients of which a rank keeps only its part: `Zero2` and `Zero3`.
///
/// A bucket gets memory when the closure first asks for one of its gradients, and travels in every
/// pass. Then this rank's part of the sum is kept, and the memory goes to another bucket.
class ShardedGradients {
 public:
  ShardedGradients(const Site& site, const ShardHandles& handles)
      : site_{site},
        handles_{&handles},
        owned_{site.allocate([](const Bucket& bucket) {
          return Array{nullptr, bucket.own_size, bucket.format.wire};
        })},
        pool_{site.backend->space()},
        buffers_(site.buckets().size()) {
    for (const Bucket& bucket : site.buckets()) {
      for (const Slot& slot : bucket.slots) {
        if (slot.size > 0) handles[slot.tensor]->attach(lender_);
      }
    }
  }

  ShardedGradients(const ShardedGradients&) = delete;
  ShardedGradients& operator=(const ShardedGradients&) = delete;
  ~ShardedGradients() = default;

  [[nodiscard]] Array reduced(const Bucket& bucket) const { return owned_[bucket]; }

  /// The tensor whose gradient starts at an address just now.
  [[nodiscard]] std::optional<std::size_t> tensor_at(const std::byte* address) const {
    const std::lock_guard lock{mutex_};
    const std::less<> before;
    for (std::size_t index = sent_; index < buffers_.size(); ++index) {
      const Bucket& bucket = site_.buckets()[index];
      const Array whole = as_array(bucket);
      if (whole.data == nullptr || before(address, whole.data) ||
          !before(address, whole.data + whole.bytes().size()))
        continue;
      const auto after =
          std::partition_point(bucket.slots.begin(), bucket.slots.end(),
                               [&](const Slot& slot) { return whole.part(slot).data <= address; });
      if (whole.part(after[-1]).data == address) return after[-1].tensor;
    }
    return std::nullopt;
  }

  /// A bucket's gradients, where the closure writes them. There are none if it has asked for none.
  [[nodiscard]] Segments unsent(const Bucket& bucket) const {
    const std::lock_guard lock{mutex_};
    const Array whole = as_array(bucket);
    return Segments::of(nullptr, whole.data, whole.data != nullptr ? whole.size : 0);
  }

  /// Before each closure.
  void begin_pass() {
    drop_strays();
    is_between_passes_ = false;
    guard_pages_.reset();
    if (site_.check->holds_buckets_back() && site_.backend->space().gpu() == MemorySpace::host)
      guard_pages_.emplace();
  }

  /// Frees the gradients that were asked for between steps, as `for_each_parameter` does.
  void drop_strays() {
    const std::lock_guard lock{mutex_};
    if (passes_ > 0) return;
    for (const Bucket& bucket : site_.buckets()) {
      lend(bucket, {});
      pool_.discard(std::move(buffers_[bucket.index].memory));
    }
  }

  /// Buckets come in order, once their gradients are final. It waits if too many are on their way.
  void send(const Bucket& bucket) {
    const std::lock_guard lock{mutex_};
    Buffer& buffer = buffers_[bucket.index];
    Array sent = open(bucket);
    lend(bucket, {});
    if (bucket.format.wire != bucket.format.value) {
      const Array unconverted = sent;
      Memory original =
          std::exchange(buffer.memory, pool_.take(bucket.format.wire.size_of(bucket.size)));
      sent = {buffer.memory.as<std::byte>().data(), bucket.size, bucket.format.wire};
      convert(bucket, unconverted, sent);
      release(bucket, std::move(original));
    }
    site_.first_norm->add(sent);
    buffer.ticket = site_.backend->start(
        {Exchange::Kind::reduce, sent.bytes(), sent.type, bucket.index, bucket.names});
    // While late writes are looked for, no bucket stays on its way, where one would pass unseen.
    if (++sent_ - kept_ > (site_.check->holds_buckets_back() ? 0 : max_in_flight)) keep_oldest();
  }

  /// After all buckets were sent.
  void end_pass() {
    const std::lock_guard lock{mutex_};
    while (kept_ < sent_) keep_oldest();
    sent_ = kept_ = 0;
    ++passes_;
    is_between_passes_ = true;
  }

  /// After the step's last pass.
  void complete() {
    for (const Bucket& bucket : site_.buckets()) {
      if (passes_ > 1 && needs_sums(bucket))
        transfer(*site_.backend, sums_[bucket], owned_[bucket]);
    }
    passes_ = 0;
    is_between_passes_ = false;
  }

  void add_to(MemoryReport& report) const {
    const std::lock_guard lock{mutex_};
    report.gradients += std::ssize(owned_.bytes());
    report.accumulator += std::ssize(sums_.bytes());
    report.in_flight += pool_.bytes();
  }

 private:
  static constexpr std::size_t max_in_flight = 2;

  struct Buffer {
    Memory memory;
    Backend::Ticket ticket = 0;
  };

  /// Any thread may ask for a gradient.
  struct Lender {
    ShardedGradients* self;

    void operator()(std::size_t tensor) const {
      const std::lock_guard lock{self->mutex_};
      const Slot& slot = self->site_.placement->slot_of(tensor);
      if (slot.bucket < self->sent_) {
        throw_error("the gradient of '", self->site_.tensor(slot).name,
                    "' was used after ready() had announced it");
      }
      if (self->is_between_passes_) {
        throw_error("the gradient of '", self->site_.tensor(slot).name,
                    "' was used between two closures of a step, when it is sharded; use it only "
                    "inside a closure");
      }
      self->open(self->site_.buckets()[slot.bucket]);
    }
  };

  static bool needs_sums(const Bucket& bucket) {
    return bucket.format.wire.bytes < bucket.format.wide.bytes;
  }

  void convert(const Bucket& bucket, const Array& from, const Array& to) const {
    if (!bucket.format.is_fixed_point()) return transfer(*site_.backend, from, to);
    site_.fixed_point->encode(bucket, Segments::of(to.data, from.data, to.size), Store::assign);
    site_.check->note_integers(bucket, to);
  }

  [[nodiscard]] Array as_array(const Bucket& bucket) const {
    return {buffers_[bucket.index].memory.as<std::byte>().data(), bucket.size, bucket.format.value};
  }

  Array open(const Bucket& bucket) {
    if (as_array(bucket).data == nullptr && bucket.size > 0) {
      buffers_[bucket.index].memory = pool_.take(bucket.format.value.size_of(bucket.size));
      clear(*site_.backend, as_array(bucket));
      lend(bucket, as_array(bucket));
    }
    return as_array(bucket);
  }

  void lend(const Bucket& bucket, const Array& whole) const {
    for (const Slot& slot : bucket.slots) {
      if (slot.size > 0)
        (*handles_)[slot.tensor]->set_grad(whole.data != nullptr ? whole.part(slot).data : nullptr);
    }
  }

  /// Reused memory would let a late write change another tensor's gradient.
  void release(const Bucket& bucket, Memory block) {
    if (!guard_pages_ || bucket.slots.empty()) return pool_.give_back(std::move(block));
    guard_pages_->guard_when_freed(
        owner_of(block),
        concat("ddp: a gradient in the bucket of ", Quoted{site_.tensor(bucket.slots.front()).name},
               " was used after ready() or unused() had announced it; make that call after the "
               "last write\n"));
    pool_.discard(std::move(block));
  }

  /// From a step's second pass on, 16-bit parts are added up as `float`s.
  void keep_oldest() {
    Backend& backend = *site_.backend;
    const Bucket& bucket = site_.buckets()[kept_++];
    Buffer& buffer = buffers_[bucket.index];
    backend.await(buffer.ticket);
    const Array part =
        Array{buffer.memory.as<std::byte>().data(), bucket.size, bucket.format.wire}.own_part(
            bucket);
    if (passes_ == 0 || !needs_sums(bucket)) {
      transfer(backend, part, owned_[bucket], passes_ == 0 ? Store::assign : Store::add);
    } else {
      if (!sums_.exists()) {
        sums_ = site_.allocate([](const Bucket& any) {
          return Array{nullptr, needs_sums(any) ? any.own_size : 0, any.format.wide};
        });
      }
      if (passes_ == 1) transfer(backend, owned_[bucket], sums_[bucket]);
      transfer(backend, part, sums_[bucket], Store::add);
    }
    release(bucket, std::move(buffer.memory));
  }

  Site site_;
  const ShardHandles* handles_;
  Lender lender_{this};
  Regions owned_;
  Regions sums_;
  mutable std::mutex mutex_;
  BufferPool pool_;
  std::optional<GuardPages> guard_pages_;  // In a thorough step on the host.
  std::vector<Buffer> buffers_;
  std::size_t sent_ = 0;  // In this pass.
  std::size_t kept_ = 0;
  std::int64_t passes_ = 0;  // In this step.
  std::atomic<bool> is_between_passes_ = false;
};

}  // namespace ddp::detail

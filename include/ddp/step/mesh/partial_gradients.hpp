#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <iterator>
#include <vector>

#include "ddp/detail/numeric.hpp"
#include "ddp/device/memory.hpp"
#include "ddp/step/context.hpp"
#include "ddp/step/optimizer/frozen_tensors.hpp"
#include "ddp/step/store/bucket_arrays.hpp"
#include "ddp/step/store/gradient_store.hpp"

namespace ddp::detail {

/// Sums the gradients that are marked `partial_gradient` over the tensor group, once they have been
/// reduced along the data axis.
///
/// Each rank gathers the terms and adds them in rank order. An all-reduce might add them in another
/// order in each tensor group, and the replicas would then diverge.
class PartialGradients {
 public:
  /// Collective. It requires a tensor group.
  PartialGradients(const StepContext& context, const GradientStore& gradients,
                   const FrozenTensors& frozen)
      : context_{context}, gradients_{&gradients}, frozen_{&frozen} {
    for (const Bucket& bucket : context.buckets()) {
      for (const Slot& slot : bucket.slots) {
        if (!context.tensor(slot).partition.is_partial) continue;
        slots_[bucket.kind].push_back(slot);
        capacity_ += round_up(context.layout->owned_of(slot).size, granule);
      }
    }
    capacity_ = std::min(capacity_, most_at_once);
    if (capacity_ == 0) return;
    const std::size_t bytes = data_type_of<double>().size_of(capacity_);
    terms_ = context.queue->tensor_communicator().allocate(
        bytes * static_cast<std::size_t>(context.tensor_ranks()));
    sums_ = context.backend->space().allocate(bytes);
  }

  /// Collective. Many small tensors travel in one call.
  void sum() {
    for (std::size_t kind = 0; const Format& format : context_.layout->formats()) {
      for (const Slot& slot : slots_[kind++]) {
        const Array own = frozen_->is_frozen(slot.tensor) ? Array{} : gradients_->reduced(slot);
        for (std::int64_t done = 0; done < own.size; done += pieces_.back().size) {
          if (size_ == capacity_) sum_pieces(format);
          pieces_.push_back(own.part(done, std::min(own.size - done, capacity_ - size_)));
          size_ += round_up(pieces_.back().size, granule);
        }
      }
      if (size_ > 0) sum_pieces(format);
    }
  }

  void add_to(MemoryReport& report) const {
    report.in_flight += std::ssize(terms_.as<std::byte>()) + std::ssize(sums_.as<std::byte>());
  }

 private:
  static constexpr std::int64_t most_at_once = std::int64_t{1} << 17U;

  void sum_pieces(const Format& format) {
    Backend& backend = *context_.backend;
    const Array all{terms_.as<std::byte>().data(), size_ * context_.tensor_ranks(), format.wire};
    const Array sums{sums_.as<std::byte>().data(), size_,
                     format.is_fixed_point() ? format.wire : format.wide};
    for (std::int64_t at = size_ * context_.tensor_rank(); const Array& piece : pieces_) {
      transfer(backend, piece, all.part(at, piece.size));
      at += round_up(piece.size, granule);
    }
    context_.run_on_tensor_group(Collective::Kind::from_owners, all.bytes());
    for (std::int64_t at = 0; at < all.size; at += size_)
      transfer(backend, all.part(at, size_), sums, at == 0 ? Store::assign : Store::add);
    for (std::int64_t at = 0; const Array& piece : pieces_) {
      transfer(backend, sums.part(at, piece.size), piece);
      at += round_up(piece.size, granule);
    }
    pieces_.clear();
    size_ = 0;
  }

  StepContext context_;
  const GradientStore* gradients_;
  const FrozenTensors* frozen_;
  PerKind<std::vector<Slot>> slots_;
  std::int64_t capacity_ = 0;
  Memory terms_;  // It has room for `capacity_` elements of each rank.
  Memory sums_;
  std::vector<Array> pieces_;  // These wait for the next call.
  std::int64_t size_ = 0;      // Their elements, with padding.
};

}  // namespace ddp::detail

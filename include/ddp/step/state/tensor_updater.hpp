#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <span>

#include "ddp/checkpoint/entry.hpp"
#include "ddp/detail/function_ref.hpp"
#include "ddp/device/memory.hpp"
#include "ddp/device/rule.hpp"
#include "ddp/device/segment.hpp"
#include "ddp/model/parameter_table.hpp"
#include "ddp/policy/optimizer/concept.hpp"
#include "ddp/step/backend/backend.hpp"
#include "ddp/step/setup/placement.hpp"
#include "ddp/step/state/regions.hpp"
#include "ddp/step/state/site.hpp"
#include "ddp/step/state/updater.hpp"
#include "ddp/step/step_report.hpp"

namespace ddp::detail {

/// Runs a `TensorOptimizer`, a bucket at a time.
///
/// Sharding cuts through tensors. Then a bucket's arrays are gathered first, each rank updates the
/// tensors of which it owns a piece, and it keeps that piece.
class TensorUpdater {
 public:
  TensorUpdater(const Site& site, const Updater& updater, bool is_sharded)
      : site_{site}, updater_{&updater}, is_sharded_{is_sharded} {
    for (const Bucket& bucket : site.buckets())
      pitch_ = std::max(pitch_, bucket.format.wide.size_of(bucket.size));
    room_ = site.backend->space().allocate(pitch_ * (1 + (is_sharded ? kept_arrays() : 0)));
  }

  /// Collective under sharding. It follows a decision to update.
  template <class T, TensorOptimizer O>
  void update(O& optimizer, const CoefficientTable& table, Updater::ValueAt value_at,
              Updater::Reduced reduced) {
    for (const Bucket& bucket : site_.buckets()) {
      fetch(bucket, value_at, reduced);
      for (const Slot& slot : bucket.slots) {
        const std::int32_t group = table.groups[slot.tensor];
        if (group == CoefficientTable::untouched || site_.placement->owned_of(slot).size == 0)
          continue;
        auto tensor = describe<WholeTensorOf<O, T>>(bucket, slot, value_at);
        const std::size_t count = tensor.coefficients.size();
        std::copy_n(&table.numbers[static_cast<std::size_t>(group) * count], count,
                    tensor.coefficients.begin());
        optimizer.update_tensor(tensor);
        keep(bucket, slot, value_at);
      }
    }
  }

  void add_to(MemoryReport& report) const { report.in_flight += std::ssize(room_.as<std::byte>()); }

 private:
  /// The rule's states, and then the values or their master weights.
  [[nodiscard]] std::size_t kept_arrays() const { return updater_->rule().states + 1; }

  /// This rank's piece of one of those.
  [[nodiscard]] Array own(const Bucket& bucket, const Slot& slot, std::size_t array,
                          Updater::ValueAt value_at) const {
    const bool is_value = array + 1 == kept_arrays() && !bucket.format.has_master();
    const TensorSlice piece =
        is_value ? updater_->values_of(slot, value_at) : updater_->piece_of(slot.tensor, array);
    return {piece.data, piece.size, bucket.format.wide};
  }

  [[nodiscard]] Array mean_gradient(const Bucket& bucket) const {
    return {room_.as<std::byte>().data(), bucket.size, bucket.format.wide};
  }

  [[nodiscard]] Array gathered(const Bucket& bucket, std::size_t array) const {
    return {room_.as<std::byte>().data() + pitch_ * (1 + array), bucket.size, bucket.format.wide};
  }

  [[nodiscard]] Array own_within(const Array& whole_bucket, const Slot& slot) const {
    const auto [start, size] = site_.placement->owned_of(slot);
    return whole_bucket.part(slot.offset + start, size);
  }

  void fetch(const Bucket& bucket, Updater::ValueAt value_at, Updater::Reduced reduced) const {
    Backend& backend = *site_.backend;
    const Array mean = mean_gradient(bucket).own_part(bucket);
    backend.update({Segments::of(mean.data, reduced(bucket).data, mean.size)}, bucket.format.value);
    if (!is_sharded_) return;
    const auto gather = [&](const Array& whole) {
      backend.start({Exchange::Kind::all_gather, whole.bytes(), whole.type, bucket.index});
    };
    gather(mean_gradient(bucket));
    for (std::size_t array = 0; array < kept_arrays(); ++array) {
      const Array whole = gathered(bucket, array);
      for (const Slot& slot : bucket.slots)
        transfer(backend, own(bucket, slot, array, value_at), own_within(whole, slot));
      gather(whole);
    }
    backend.await_all();
  }

  template <class Tensor>
  [[nodiscard]] Tensor describe(const Bucket& bucket, const Slot& slot,
                                Updater::ValueAt value_at) const {
    using T = typename Tensor::Number;
    const auto whole = [&](std::size_t array) {
      return view_as<T>(is_sharded_ ? gathered(bucket, array).part(slot).bytes()
                                    : own(bucket, slot, array, value_at).bytes());
    };
    const TensorInfo& known = site_.tensor(slot);
    Tensor tensor{.name = known.name,
                  .shape = known.shape,
                  .order = known.order,
                  .value = whole(kept_arrays() - 1),
                  .grad = view_as<T>(mean_gradient(bucket).part(slot).bytes()),
                  .stream = site_.backend->compute_stream()};
    for (std::size_t array = 0; std::span<T> & state : tensor.state) state = whole(array++);
    return tensor;
  }

  void keep(const Bucket& bucket, const Slot& slot, Updater::ValueAt value_at) const {
    for (std::size_t array = 0; is_sharded_ && array < kept_arrays(); ++array) {
      transfer(*site_.backend, own_within(gathered(bucket, array), slot),
               own(bucket, slot, array, value_at));
    }
    if (!bucket.format.has_master()) return;
    const TensorSlice values = updater_->values_of(slot, value_at);
    transfer(*site_.backend, own(bucket, slot, kept_arrays() - 1, value_at),
             {values.data, values.size, bucket.format.value});
  }

  Site site_;
  const Updater* updater_;
  bool is_sharded_;
  std::size_t pitch_ = 0;  // In bytes, from one array in `room_` to the next.
  Memory room_;
};

}  // namespace ddp::detail

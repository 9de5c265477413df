#pragma once

#include <cmath>
#include <cstddef>
#include <cstdint>
#include <span>
#include <utility>
#include <vector>

#include "ddp/detail/numeric.hpp"
#include "ddp/device/fixed_point.hpp"
#include "ddp/policy/observer/concept.hpp"
#include "ddp/step/context.hpp"
#include "ddp/step/optimizer/frozen_tensors.hpp"
#include "ddp/step/optimizer/shared_update.hpp"
#include "ddp/step/optimizer/tile_sums.hpp"
#include "ddp/step/store/fixed_point_sum.hpp"
#include "ddp/step/store/gradient_store.hpp"
#include "ddp/step/store/segment_table.hpp"

namespace ddp::detail {

/// Measures the reduced gradient: as a whole in each step, and by tensor on request. Frozen tensors
/// do not count, and each of the others counts on one rank of a tensor group and of a pipeline.
class GradientNorms {
 public:
  /// `fixed_point` is null unless the summation is `Reproducible`.
  GradientNorms(const StepContext& context, const GradientStore& gradients,
                const FrozenTensors& frozen, const FixedPointSum* fixed_point)
      : context_{context},
        gradients_{&gradients},
        frozen_{&frozen},
        fixed_point_{fixed_point},
        share_{share_of(context)},
        tiles_{context, fixed_point != nullptr ? ShardIndex{} : share_},
        total_{space().allocate(sizeof(double))} {}

  [[nodiscard]] TileSums& tiles() { return tiles_; }

  /// Lists the tensors that count. Call it before the first step, and after any are frozen. See
  /// `TileSums::list` for `are_sums_final`.
  void list_tensors(bool are_sums_final) {
    const auto counted = [&](const Slot& slot) {
      const Array own = counts(slot) ? gradients_->reduced(slot) : Array{};
      if (fixed_point_ == nullptr) return own;
      // An exact sum needs no tiles, so ranks with the same sums may each take part of a tensor.
      const auto [start, size] = part_of(own.size, share_);
      return own.part(start, size);
    };
    tiles_.list(counted, are_sums_final && fixed_point_ == nullptr);
  }

  /// Returns where `compute_total` leaves the squared norm, on the device.
  [[nodiscard]] double* total() const { return total_.as<double>().data(); }

  /// Completes the norm. It is collective under sharding, with a `SharedUpdate`, and on a mesh.
  void compute_total() {
    if (fixed_point_ != nullptr) {
      for (const SegmentTable& table : tiles_.tables()) fixed_point_->add_squares(table.all());
      if (share_.shards > 1)
        context_.queue->run({Collective::Kind::sum_norm, fixed_point_->squares()});
      sum_over_shards(fixed_point_->squares());
      return fixed_point_->close(total());
    }
    tiles_.add_up(total());
    sum_over_shards(total_.as<std::byte>());
  }

  /// Returns the norm of each tensor's gradient over `divisor`, under each of its names. It is
  /// collective, and waits for the device.
  std::vector<TensorNorm> by_tensor(double divisor) {
    const std::span<const TensorInfo> tensors = context_.table->tensors();
    if (by_tensor_.as<double>().empty()) {
      by_tensor_ = space().allocate(tensors.size() * sizeof(double));
      exact_ = space().allocate(fixed_point_ != nullptr ? tensors.size() * sizeof(ExactSum) : 0);
    }
    fixed_point_ != nullptr ? square_each_exactly() : square_each();
    context_.queue->await_decision();
    std::vector<double> squares(tensors.size());
    MemorySpace{}.copy(by_tensor_.as<std::byte>(), squares.data(), space());
    double whole = 0;
    MemorySpace{}.copy(total_.as<std::byte>(), &whole, space());

    std::vector<TensorNorm> norms;
    for (std::size_t i = 0; i < tensors.size(); ++i) {
      if (!tensors[i].is_trained || tensors[i].is_copy || frozen_->is_frozen(i)) continue;
      // After a fault, any of the integers may be wrong.
      const double square = fixed_point_ != nullptr && !is_finite(whole) ? whole : squares[i];
      const double norm = divisor > 0 ? std::sqrt(square) / divisor : 0;
      norms.push_back({tensors[i].name, norm});
      for (const std::string& alias : tensors[i].aliases) norms.push_back({alias, norm});
    }
    return norms;
  }

 private:
  [[nodiscard]] MemorySpace space() const { return context_.backend->space(); }

  /// Ranks that share an update without shards all have the same sums, and so divide the work.
  static ShardIndex share_of(const StepContext& context) {
    if (context.shared_update == nullptr || context.stage.shards_state) return {};
    return {context.world->rank(), context.world->size()};
  }

  [[nodiscard]] bool counts(const Slot& slot) const {
    return !frozen_->is_frozen(slot.tensor) && context_.counts(slot);
  }

  /// Calls `use` with this rank's piece of each reduced gradient that counts.
  void for_each_own(FunctionRef<void(const Bucket&, const Slot&, const Array&)> use) const {
    for (const Bucket& bucket : context_.buckets()) {
      for (const Slot& slot : bucket.slots) {
        const Array own = gradients_->reduced(slot);
        if (own.size > 0 && counts(slot)) use(bucket, slot, own);
      }
    }
  }

  void sum_over_shards(std::span<std::byte> numbers) const {
    if (context_.stage.shards_state) context_.queue->run({Collective::Kind::sum_norm, numbers});
    context_.run_on_tensor_group(Collective::Kind::sum_norm, numbers);
    // Two tensor groups may add three or more terms in different orders.
    if (context_.tensor_ranks() > 2 && context_.world->size() > 1)
      context_.queue->run({Collective::Kind::broadcast, numbers});
    context_.sum_over_stages(numbers, /*are_integers=*/fixed_point_ != nullptr);
  }

  void square_each() const {
    const std::span<std::byte> all = by_tensor_.as<std::byte>();
    const DataType type = context_.layout->formats().front().wide;
    clear(*context_.backend, {all.data(), std::ssize(all) / type.bytes, type});
    for_each_own([&](const Bucket& /*bucket*/, const Slot& slot, const Array& own) {
      context_.backend->sum_squares(Segments::of(nullptr, own.data, own.size), own.type,
                                    &by_tensor_.as<double>()[slot.tensor], Store::assign);
    });
    sum_over_shards(by_tensor_.as<std::byte>());
  }

  void square_each_exactly() const {
    const std::span<ExactSum> sums = exact_.as<ExactSum>();
    for_each_own([&](const Bucket& /*bucket*/, const Slot& slot, const Array& own) {
      // This kernel needs whole granules, and the padding of a bucket is zero.
      context_.backend->sum_squares_exactly(
          Segments::of(nullptr, own.data, round_up(own.size, granule)), &sums[slot.tensor]);
    });
    sum_over_shards(exact_.as<std::byte>());
    for (std::size_t i = 0; i < sums.size(); ++i)
      context_.backend->close(&sums[i], &by_tensor_.as<double>()[i]);
  }

  StepContext context_;
  const GradientStore* gradients_;
  const FrozenTensors* frozen_;
  const FixedPointSum* fixed_point_;
  ShardIndex share_;
  TileSums tiles_;
  Memory total_;
  Memory by_tensor_;  // This and the next are made on the first request.
  Memory exact_;
};

}  // namespace ddp::detail

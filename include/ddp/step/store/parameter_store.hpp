#pragma once

#include <cstdint>
#include <memory>
#include <utility>

#include "ddp/detail/function_ref.hpp"
#include "ddp/model/parameter.hpp"
#include "ddp/step/backward.hpp"
#include "ddp/step/context.hpp"
#include "ddp/step/step_report.hpp"
#include "ddp/step/store/gradient_store.hpp"

namespace ddp::detail {

/// Keeps a rank's values and gradients at one stage of ZeRO. `make_store` chooses the classes:
///
///     Replicated, Zero1  WholeStore    WholeGradients
///     Zero2              WholeStore    ShardedGradients
///     Zero3              ShardedStore  ShardedGradients
class ParameterStore {
 public:
  using StartReduction = FunctionRef<void(const Bucket&)>;

  explicit ParameterStore(std::unique_ptr<GradientStore> gradients)
      : gradients_{std::move(gradients)} {}
  ParameterStore(const ParameterStore&) = delete;
  ParameterStore& operator=(const ParameterStore&) = delete;
  virtual ~ParameterStore() = default;

  [[nodiscard]] GradientStore& gradients() const { return *gradients_; }

  /// Returns the memory of a `Parameter`'s value, which is empty if that is sharded.
  [[nodiscard]] virtual Memory value_memory(const Slot& slot) const = 0;
  /// Returns where the update writes an element that this rank owns.
  [[nodiscard]] virtual void* value_at(const Slot& slot, std::int64_t index) const = 0;
  /// Collective. Gives all ranks rank 0's values.
  virtual void broadcast() = 0;
  /// Collective. Makes each rank's new shard visible to the others. Call it after the ranks have
  /// written their shards, or may have.
  virtual void sync_values() {}
  /// Frees the values early, to lower peak memory while the buckets are rebuilt.
  virtual void free() {}
  virtual void add_to(MemoryReport& report) const = 0;

  // Only `overlap_gather` needs these four.

  /// Returns null unless the value's readers may have to wait for it.
  [[nodiscard]] virtual std::shared_ptr<ValueGate> gate_of(const Slot& /*slot*/) const {
    return {};
  }
  virtual void begin_step() {}
  /// Collective. Does what `sync_values` does, but may return before the values have arrived.
  virtual void start_syncing_values() { sync_values(); }
  /// Waits for those values. Any thread may call it.
  virtual void await_values() {}

  // Only sharded values need the rest.

  /// Collective. Takes rank 0's values, or else this rank's, while the model still has them.
  virtual void take_from_model(bool /*from_rank_0*/) {}
  /// Returns what serves `Backward::use`. `start` must live until `end_pass`.
  virtual ValueGatherer* begin_pass(StartReduction /*start*/) { return nullptr; }
  /// Takes note that a bucket is complete. Returns true if the store will start its
  /// reduction, at a point that all ranks agree on.
  virtual bool defer_reduction(const Bucket& /*bucket*/) { return false; }
  /// Collective.
  virtual void end_pass() {}
  /// Collective. Runs `body` while the listed values exist, and keeps what rank 0 wrote to them.
  virtual void with_values(ValueGatherer::List /*list*/, FunctionRef<void()> body) { body(); }

 private:
  std::unique_ptr<GradientStore> gradients_;
};

}  // namespace ddp::detail

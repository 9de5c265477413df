#pragma once

#include <cstddef>
#include <memory>
#include <optional>
#include <span>

#include "ddp/model/parameter.hpp"
#include "ddp/step/context.hpp"
#include "ddp/step/step_report.hpp"

namespace ddp::detail {

/// A tensor's index, and a number of bytes from the start of its gradient.
struct GradientPlace {
  std::size_t tensor = 0;
  std::size_t offset = 0;
};

/// Keeps a rank's gradients: all of them (`WholeGradients`), or its shards (`ShardedGradients`).
/// A pass is one call of a closure. The functions stand in the order in which a step needs them.
class GradientStore {
 public:
  GradientStore() = default;
  GradientStore(const GradientStore&) = delete;
  GradientStore& operator=(const GradientStore&) = delete;
  virtual ~GradientStore() = default;

  /// Zeroes the gradients, except those that accumulate in place. `finds_late_writes` asks the
  /// store to give up speed so that a write after `ready` cannot pass unseen.
  virtual void begin_pass(bool finds_late_writes) = 0;
  /// Returns whether the bucket still holds the gradients of this step's earlier passes.
  [[nodiscard]] virtual bool accumulates_in_place(const Bucket& /*bucket*/) const { return false; }
  /// Finds the last gradient that starts at or before `address`, among those without a fixed place.
  [[nodiscard]] virtual std::optional<GradientPlace> place_of(const std::byte* /*address*/) const {
    return std::nullopt;
  }
  /// Returns a bucket's gradients where the closure writes them.
  [[nodiscard]] virtual Segments local(const Bucket& bucket) const = 0;
  /// Keeps a bucket's gradients for a later pass to reduce. The array that it returns is as `pack`
  /// would make it only if `needs_packed` is set or the bucket is in fixed point.
  virtual Array accumulate(const Bucket& /*bucket*/, bool /*needs_packed*/) { return {}; }
  /// Returns a complete bucket as one array of the wire's type. The array is
  /// empty if the bucket has `chunks_of`, and the gradients are then reduced where they are.
  virtual Array pack(const Bucket& bucket) = 0;
  [[nodiscard]] virtual std::span<const StagedChunk> chunks_of(const Bucket& /*bucket*/) const {
    return {};
  }
  /// Learns that the reduction of that array has started. It may wait for earlier ones.
  virtual void on_started(const Bucket& /*bucket*/, CollectiveQueue::Work /*work*/) {}
  virtual void end_pass() = 0;
  /// Returns whether `accumulate` has left the gradients zero.
  [[nodiscard]] virtual bool is_cleared() const { return false; }
  /// Ends the step's passes. Later compute sees the `reduced` gradients.
  virtual void complete() = 0;
  /// Returns the sum for those elements of a tensor that lie in this rank's shard.
  [[nodiscard]] virtual Array reduced(const Slot& slot) const = 0;
  /// Zeroes the model's gradients, so that an observer cannot mistake them for the mean gradient.
  virtual void clear_after_step() {}

  /// Tells a `Parameter` where its gradient is.
  virtual void bind(const Slot& slot, ParameterMemory& memory) const = 0;
  /// Makes it an error to ask for a gradient that has no memory, between `reduce` and `step`.
  virtual void refuse_use(bool /*refuses*/) {}
  /// Frees gradients that the program asked for between steps, as `for_each_parameter` does.
  virtual void free_stray_gradients() {}
  /// Frees the buffers early, to lower peak memory while the buckets are rebuilt.
  virtual void free() {}
  virtual void add_to(MemoryReport& report) const = 0;
};

}  // namespace ddp::detail

#pragma once

#include <atomic>
#include <cstddef>
#include <functional>
#include <mutex>
#include <optional>
#include <span>
#include <string>
#include <utility>

#include "ddp/detail/annotations.hpp"
#include "ddp/detail/function_ref.hpp"
#include "ddp/device/memory.hpp"

namespace ddp {

class World;

namespace detail {

class ValueGatherer;

/// Links a `Parameter` to a trainer that gives it memory only while it is in use: for its gradient
/// under `Zero2`, and for its value too under `Zero3`. The two share ownership of the handle.
class ShardHandle {
 public:
  /// Allocates memory for a tensor's gradient, and passes it to `set_grad`.
  using GradientAllocator = FunctionRef<void(std::size_t tensor)>;

  /// Assembles a sharded value at `to`. The call is collective unless `world` is null.
  using Recovery = std::function<void(std::byte* to, const MemorySpace& space, World* world)>;

  ShardHandle(std::string name, std::size_t tensor, std::size_t bytes, bool covers_value)
      : name_{std::move(name)}, tensor_{tensor}, bytes_{bytes}, covers_value_{covers_value} {}

  /// Returns the tensor's index in the trainer's `ParameterTable`.
  [[nodiscard]] std::size_t tensor() const { return tensor_; }
  [[nodiscard]] bool covers_value() const { return covers_value_; }
  [[nodiscard]] bool has_grad() const { return grad_ != nullptr; }
  [[nodiscard]] bool is_detached() const { return !allocate_grad_; }

  /// Throws unless the value is in use. A detached handle assembles it in memory of its own.
  [[nodiscard]] DDP_DECL std::span<std::byte> value(const MemorySpace& space);

  /// Allocates the gradient if need be: through the trainer, or in `space` once detached.
  [[nodiscard]] DDP_DECL std::span<std::byte> grad(const MemorySpace& space);

  /// Writes the value of a detached handle to a new trainer, and keeps no copy. It is collective.
  DDP_DECL void transfer_value(std::byte* to, const MemorySpace& space, const MemorySpace& own,
                               World& world) const;

  void set_recovery(Recovery recover) { recover_ = std::move(recover); }

  /// The trainer passes null to these when it takes the memory back.
  void set_value(std::byte* start) {
    value_ = start;
    if (follower_) (*follower_)(start);
  }
  void set_grad(std::byte* start) { grad_ = start; }

  /// A framework's tensor reads its value without asking, so it follows each `set_value`.
  void set_follower(std::optional<FunctionRef<void(std::byte*)>> follower) { follower_ = follower; }

  /// Returns what gathers the value, or null outside a closure and an evaluation.
  [[nodiscard]] ValueGatherer* gatherer() const { return gatherer_; }
  void set_gatherer(ValueGatherer* gatherer) { gatherer_ = gatherer; }

  void attach(GradientAllocator allocator) { allocate_grad_ = allocator; }
  DDP_DECL void detach();

 private:
  std::string name_;
  std::size_t tensor_;
  std::size_t bytes_;
  bool covers_value_;
  std::optional<GradientAllocator> allocate_grad_;
  std::optional<FunctionRef<void(std::byte*)>> follower_;
  ValueGatherer* gatherer_ = nullptr;
  std::atomic<std::byte*> value_ = nullptr;
  std::atomic<std::byte*> grad_ = nullptr;
  std::mutex mutex_;
  Memory own_value_;
  Memory own_grad_;
  Recovery recover_;
};

}  // namespace detail
}  // namespace ddp

#if !defined(DDP_SEPARATE_COMPILATION)
#include "ddp/model/impl/shard_handle.ipp"
#endif

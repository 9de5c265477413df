#pragma once

#include <atomic>
#include <cstddef>
#include <functional>
#include <mutex>
#include <optional>
#include <span>
#include <string>
#include <utility>

#include "ddp/detail/function_ref.hpp"
#include "ddp/device/memory.hpp"
#include "ddp/error.hpp"

namespace ddp {
class World;
}  // namespace ddp

namespace ddp::detail {

/// The link between a `Parameter` and a trainer that lends it memory only for a while: for its
/// gradient under `Zero2`, and for its value too under `Zero3`. Both own it.
class ShardHandle {
 public:
  /// Makes memory for a tensor's gradient, and calls `lend_grad`.
  using Lender = FunctionRef<void(std::size_t tensor)>;

  /// Puts a sharded value together at `to`. The world may be null. If it is not, the call is
  /// collective.
  using Recovery = std::function<void(std::byte* to, const MemorySpace& space, World* world)>;

  ShardHandle(std::string name, std::size_t tensor, std::size_t bytes, bool covers_value)
      : name_{std::move(name)}, tensor_{tensor}, bytes_{bytes}, covers_value_{covers_value} {}

  /// Its index in the trainer's layout.
  [[nodiscard]] std::size_t tensor() const { return tensor_; }
  [[nodiscard]] bool covers_value() const { return covers_value_; }
  [[nodiscard]] bool has_grad() const { return grad_ != nullptr; }
  [[nodiscard]] bool has_ended() const { return !lender_; }

  /// Once the trainer is gone, the value is put together in memory of its own.
  [[nodiscard]] std::span<std::byte> value(const MemorySpace& space) {
    if (value_ == nullptr) {
      if (!has_ended()) {
        throw_error("the value of '", name_,
                    "' is sharded by ddp::Zero3; it exists only under "
                    "pass.use(...) or inside trainer.with_values(...)");
      }
      const std::lock_guard lock{mutex_};
      if (value_ == nullptr) {
        own_value_ = space.allocate(bytes_);
        recover_(own_value_.as<std::byte>().data(), space, nullptr);
        value_ = own_value_.as<std::byte>().data();
      }
    }
    return {value_.load(), bytes_};
  }

  /// Collective. For a new trainer, once this one is gone. It keeps no copy of the value.
  void hand_value_on(std::byte* to, const MemorySpace& space, const MemorySpace& own,
                     World& world) const {
    value_ != nullptr ? space.copy({value_.load(), bytes_}, to, own) : recover_(to, space, &world);
  }

  void set_recovery(Recovery recover) { recover_ = std::move(recover); }

  /// Once the trainer is gone, the gradient gets memory of its own.
  [[nodiscard]] std::span<std::byte> grad(const MemorySpace& space) {
    if (!has_grad()) {
      if (lender_) {
        (*lender_)(tensor_);
      } else {
        const std::lock_guard lock{mutex_};
        if (!has_grad()) lend_grad((own_grad_ = space.allocate(bytes_)).as<std::byte>().data());
      }
    }
    return {grad_.load(), bytes_};
  }

  /// Null takes the memory back.
  void lend_value(std::byte* start) { value_ = start; }
  void lend_grad(std::byte* start) { grad_ = start; }

  void begin(Lender lender) { lender_ = lender; }

  void end() {
    lender_.reset();
    value_ = grad_ = nullptr;
  }

 private:
  std::string name_;
  std::size_t tensor_;
  std::size_t bytes_;
  bool covers_value_;
  std::optional<Lender> lender_;
  std::atomic<std::byte*> value_ = nullptr;
  std::atomic<std::byte*> grad_ = nullptr;
  std::mutex mutex_;
  Memory own_value_;
  Memory own_grad_;
  Recovery recover_;
};

}  // namespace ddp::detail

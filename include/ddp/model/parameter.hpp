#pragma once

#include <concepts>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <utility>

#include "ddp/detail/bytes.hpp"
#include "ddp/detail/data_type.hpp"
#include "ddp/detail/meta.hpp"
#include "ddp/device/memory.hpp"
#include "ddp/model/shape.hpp"
#include "ddp/model/shard_handle.hpp"

namespace ddp {

namespace detail {

/// A `bool` that refuses a real number, which it would take for `true`.
class Switch {
 public:
  // NOLINTBEGIN(google-explicit-constructor): it stands in for a `bool`.
  constexpr Switch(bool is_on) : is_on_{is_on} {}

  template <std::floating_point T>
  constexpr Switch(T /*amount*/) : is_on_{} {
    static_assert(never<T>,
                  "ddp: a ParameterOptions' weight_decay is true or false. Give the amount to the "
                  "optimizer.");
  }

  constexpr operator bool() const { return is_on_; }
  // NOLINTEND(google-explicit-constructor)

 private:
  bool is_on_;
};

}  // namespace detail

/// How the optimizer treats one parameter: what PyTorch does with parameter groups.
struct ParameterOptions {
  /// Whether the optimizer's weight decay applies.
  detail::Switch weight_decay = true;
  /// A factor on the learning rate.
  double lr_scale = 1;

  friend bool operator==(const ParameterOptions&, const ParameterOptions&) = default;
};

namespace detail {

/// The memory of a `Parameter`, which a trainer replaces with parts of its arena.
struct ParameterMemory {
  Memory value;
  Memory grad;
  MemorySpace space{};
  /// If set, it stands in for `grad`, and perhaps for `value`, which are then empty.
  std::shared_ptr<ShardHandle> shard{};
  /// For an hook, which must then overwrite `grad`: that saves zeroing it and reading it.
  bool is_grad_stale = false;
  /// If set, a trainer replaces only the gradient, and `value` names storage that the model owns.
  bool is_value_fixed = false;
  bool has_had_trainer = false;
  /// It expires with the trainer that has moved the parameter here.
  std::weak_ptr<const void> trainer{};
  /// Set if a failure has left some elements updated and others not.
  bool is_torn = false;

  [[nodiscard]] bool is_value_sharded() const { return shard && shard->covers_value(); }
  [[nodiscard]] bool is_orphan() const { return is_value_sharded() && shard->has_ended(); }

  [[nodiscard]] std::span<std::byte> open_value() const {
    return is_value_sharded() ? shard->value(space) : value.as<std::byte>();
  }
  [[nodiscard]] std::span<std::byte> open_grad() const {
    return shard ? shard->grad(space) : grad.as<std::byte>();
  }
};

struct ParameterAccess {
  static auto& memory(auto& parameter) { return parameter.memory_; }
};

}  // namespace detail

/// A row-major tensor and its gradient, both zero at first.
///
/// They start on the host. A trainer moves them into its arena, on its device, so that a step
/// copies nothing. Using a host span from before that ends the process, with a message. The
/// parameter shares in owning the arena, and so stays valid after the trainer is gone.
template <detail::Numeric T>
class Parameter {
 public:
  Parameter() = default;

  explicit Parameter(const Shape& shape) : Parameter{shape, detail::MemorySpace{}} {}

  /// A copy is deep, is on the same device, and belongs to no trainer.
  Parameter(const Parameter& other) : Parameter{other.shape_, other.memory_.space} {
    copy_elements(other, /*onto_zeros=*/true);
  }

  /// Writes in place if the shapes agree, as a vector would, so `model = saved` suits a trainer.
  Parameter& operator=(const Parameter& other) {
    if (this == &other) return *this;
    if (shape_ != other.shape_ || memory_.is_orphan())
      take(Parameter{other.shape_, other.memory_.space});
    copy_elements(other);
    return *this;
  }

  /// Leaves `other` empty.
  Parameter(Parameter&& other) noexcept
      : shape_{std::exchange(other.shape_, empty_shape())},
        memory_{std::exchange(other.memory_, {})} {}

  /// It too writes in place, while this parameter has a trainer and the shapes agree.
  // NOLINTNEXTLINE(*-noexcept-move-*, bugprone-exception-escape): a sharded value may be away.
  Parameter& operator=(Parameter&& other) {
    if (this == &other) return *this;
    if (!memory_.trainer.expired() && shape_ == other.shape_) {
      copy_elements(other);
    } else {
      take(std::move(other));
    }
    return *this;
  }

  ~Parameter() = default;

  [[nodiscard]] const Shape& shape() const { return shape_; }
  [[nodiscard]] std::int64_t size() const { return shape_.size(); }

  /// Under `Zero3`, it throws unless the value is in use.
  [[nodiscard]] std::span<T> value() { return detail::view_as<T>(memory_.open_value()); }
  [[nodiscard]] std::span<const T> value() const {
    return detail::view_as<T>(memory_.open_value());
  }

  /// Under `Zero2` and `Zero3`, the span lasts until it is announced or the closure returns.
  [[nodiscard]] std::span<T> grad() { return detail::view_as<T>(memory_.open_grad()); }
  [[nodiscard]] std::span<const T> grad() const { return detail::view_as<T>(memory_.open_grad()); }

 private:
  friend detail::ParameterAccess;

  static Shape empty_shape() noexcept { return {0}; }  // NOLINT(bugprone-exception-escape)

  Parameter(const Shape& shape, const detail::MemorySpace& space)
      : shape_{shape}, memory_{space.allocate(bytes()), space.allocate(bytes()), space} {}

  [[nodiscard]] std::size_t bytes() const { return static_cast<std::size_t>(size()) * sizeof(T); }

  void take(Parameter&& other) {  // NOLINT(*-rvalue-reference-param-not-moved)
    shape_ = std::exchange(other.shape_, empty_shape());
    memory_ = std::exchange(other.memory_, {});
  }

  void copy_elements(const Parameter& other, bool onto_zeros = false) {
    const auto copy = [&](std::span<const T> from, std::span<T> to) {
      if (onto_zeros && memory_.space.gpu() == detail::MemorySpace::host) {
        detail::copy_onto_zeros(std::as_bytes(from), to.data());
      } else {
        memory_.space.copy(std::as_bytes(from), to.data(), other.memory_.space);
      }
    };
    copy(other.value(), value());
    memory_.is_torn = other.memory_.is_torn;
    // A leased gradient may have no memory just now.
    if (!other.memory_.shard || other.memory_.shard->has_grad()) copy(other.grad(), grad());
  }

  Shape shape_ = empty_shape();
  detail::ParameterMemory memory_;
};

namespace detail {

template <class T>
inline constexpr bool is_parameter = is_a<T, Parameter>;

}  // namespace detail
}  // namespace ddp

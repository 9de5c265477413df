#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <utility>

#include "ddp/detail/data_type.hpp"
#include "ddp/device/memory.hpp"
#include "ddp/device/memory_space.hpp"
#include "ddp/model/shape.hpp"

namespace ddp {

/// How the optimizer treats one parameter: what PyTorch does with parameter groups.
struct ParameterOptions {
  /// Whether the optimizer's weight decay applies.
  bool weight_decay = true;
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
};

struct ParameterAccess {
  static ParameterMemory& memory(auto& parameter) { return parameter.memory_; }
};

}  // namespace detail

/// A row-major tensor and its gradient, both zero at first.
///
/// They start on the host. A trainer moves them into its arena, on its device, so that a step
/// copies nothing. Spans taken before that go stale. The parameter shares in owning the arena, and
/// so stays valid after the trainer is gone.
template <detail::Arithmetic T>
class Parameter {
 public:
  Parameter() = default;

  explicit Parameter(const Shape& shape) : Parameter{shape, detail::MemorySpace{}} {}

  /// A copy is deep, is on the same device, and belongs to no trainer.
  Parameter(const Parameter& other) : Parameter{other.shape_, other.memory_.space} {
    copy_elements(other);
  }

  /// Writes in place if the shapes agree, as a vector would, so `model = saved` suits a trainer.
  Parameter& operator=(const Parameter& other) {
    if (this == &other) return *this;
    if (shape_ != other.shape_) *this = Parameter{other.shape_, other.memory_.space};
    copy_elements(other);
    return *this;
  }

  /// Leaves `other` empty.
  Parameter(Parameter&& other) noexcept
      : shape_{std::exchange(other.shape_, empty_shape())}, memory_{std::move(other.memory_)} {}

  Parameter& operator=(Parameter&& other) noexcept {
    shape_ = std::exchange(other.shape_, empty_shape());
    memory_ = std::move(other.memory_);
    return *this;
  }

  ~Parameter() = default;

  [[nodiscard]] const Shape& shape() const { return shape_; }
  [[nodiscard]] std::int64_t size() const { return shape_.size(); }

  [[nodiscard]] std::span<T> value() { return memory_.value.as<T>(); }
  [[nodiscard]] std::span<const T> value() const { return memory_.value.as<T>(); }
  [[nodiscard]] std::span<T> grad() { return memory_.grad.as<T>(); }
  [[nodiscard]] std::span<const T> grad() const { return memory_.grad.as<T>(); }

 private:
  friend detail::ParameterAccess;

  static Shape empty_shape() noexcept { return {0}; }  // NOLINT(bugprone-exception-escape)

  Parameter(const Shape& shape, const detail::MemorySpace& space)
      : shape_{shape}, memory_{space.allocate(bytes()), space.allocate(bytes()), space} {}

  [[nodiscard]] std::size_t bytes() const { return static_cast<std::size_t>(size()) * sizeof(T); }

  void copy_elements(const Parameter& other) {
    memory_.space.copy(std::as_bytes(other.value()), value().data(), other.memory_.space);
    memory_.space.copy(std::as_bytes(other.grad()), grad().data(), other.memory_.space);
  }

  Shape shape_ = empty_shape();
  detail::ParameterMemory memory_;
};

namespace detail {

template <class T>
inline constexpr bool is_parameter = false;
template <class T>
inline constexpr bool is_parameter<Parameter<T>> = true;

}  // namespace detail
}  // namespace ddp

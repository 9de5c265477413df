#pragma once

#include <concepts>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string_view>

#include "ddp/detail/annotations.hpp"
#include "ddp/detail/bytes.hpp"
#include "ddp/detail/data_type.hpp"
#include "ddp/detail/meta.hpp"
#include "ddp/device/memory.hpp"
#include "ddp/model/shape.hpp"

namespace ddp {
namespace detail {

/// A `bool` that rejects a floating-point number, which would otherwise convert to `true`.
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

/// Says how the optimizer treats one parameter, as PyTorch's parameter groups do.
struct ParameterOptions {
  /// The optimizer's weight decay applies only if this is set.
  detail::Switch weight_decay = true;
  /// The learning rate is multiplied by this.
  double lr_scale = 1;

  friend bool operator==(const ParameterOptions&, const ParameterOptions&) = default;
};

namespace detail {

class ShardHandle;
class ValueGate;

/// The memory of a `Parameter`, which a trainer replaces with parts of its flat arrays.
struct ParameterMemory {
  Memory value;
  Memory grad;
  MemorySpace space{};
  /// If set, it replaces `grad`, and under `Zero3` also `value`, which are then empty.
  std::shared_ptr<ShardHandle> shard{};
  /// If set, a framework hook must overwrite `grad`, which saves zeroing it and reading it.
  bool is_grad_stale = false;
  /// If set, a trainer replaces only the gradient, and `value` names storage that the model owns.
  bool is_value_fixed = false;
  /// It expires with the trainer whose flat arrays hold this memory. It is empty for other memory.
  std::weak_ptr<const void> trainer{};
  /// It is set if a failure has left some elements updated and others not.
  bool is_torn = false;
  /// If set, `value` may still be in flight, and can be read only after `await_value`.
  std::shared_ptr<ValueGate> gate{};

  [[nodiscard]] DDP_DECL bool is_value_sharded() const;
  /// Returns whether the value is in the shards of a `Zero3` trainer that has been destroyed.
  [[nodiscard]] DDP_DECL bool is_orphan() const;
  DDP_DECL void await_value() const;
  [[nodiscard]] DDP_DECL std::span<std::byte> open_value() const;
  [[nodiscard]] DDP_DECL std::span<std::byte> open_grad() const;
};

/// Refuses to read a value that a failure has left partly updated.
[[noreturn]] DDP_DECL void throw_torn(std::string_view name);

/// The part of a `Parameter` that does not depend on its element type.
struct UntypedParameter {
  DDP_DECL UntypedParameter(const Shape& extents, DataType element, const MemorySpace& space = {});
  DDP_DECL UntypedParameter(const UntypedParameter& other);
  DDP_DECL UntypedParameter(UntypedParameter&& other) noexcept;
  DDP_DECL UntypedParameter& operator=(const UntypedParameter& other);
  // NOLINTNEXTLINE(*-noexcept-move-*): it throws if it must copy a sharded value.
  DDP_DECL UntypedParameter& operator=(UntypedParameter&& other);
  DDP_DECL ~UntypedParameter();

  Shape shape;
  DataType type;
  ParameterMemory memory;
};

struct ParameterAccess {
  static auto& memory(auto& parameter) { return parameter.untyped_.memory; }
};

}  // namespace detail

/// A row-major tensor and its gradient, both zero at first.
///
/// They start on the host. A trainer moves them into its flat arrays, on its device, so that a step
/// copies no bucket that has only `Parameter`s. Using a host span from before that ends the
/// process, with a message. The parameter shares in owning those arrays, and so stays valid after
/// the trainer is gone.
///
/// A copy is deep, is on the same device, and belongs to no trainer. Copy assignment writes in
/// place if the shapes agree, so `model = saved` works under a trainer. Move assignment does the
/// same while the target has a trainer. Any other move leaves its source empty.
template <detail::Numeric T>
class Parameter {
 public:
  /// Makes a parameter without elements.
  Parameter() noexcept : Parameter{Shape{0}} {}  // NOLINT(bugprone-exception-escape)
  /// Makes a parameter of zeros on the host.
  explicit Parameter(const Shape& shape) : untyped_{shape, detail::data_type_of<T>()} {}

  /// Returns the shape that the value and the gradient share.
  [[nodiscard]] const Shape& shape() const { return untyped_.shape; }
  /// Returns the number of elements.
  [[nodiscard]] std::int64_t size() const { return shape().size(); }

  /// Returns the weights. Under `Zero3`, it throws unless they are in use. Under `overlap_gather`,
  /// it waits for them, and the span is valid only until the next update.
  [[nodiscard]] std::span<T> value() { return detail::view_as<T>(memory().open_value()); }
  /// Returns the weights for reading, under the same condition.
  [[nodiscard]] std::span<const T> value() const {
    return detail::view_as<T>(memory().open_value());
  }

  /// Returns the gradient. Under `Zero2` and `Zero3`, the span is valid only until `ready` is
  /// called for it or the closure returns.
  [[nodiscard]] std::span<T> grad() { return detail::view_as<T>(memory().open_grad()); }
  /// Returns the gradient for reading, with the same lifetime.
  [[nodiscard]] std::span<const T> grad() const { return detail::view_as<T>(memory().open_grad()); }

 private:
  friend detail::ParameterAccess;

  [[nodiscard]] const detail::ParameterMemory& memory() const { return untyped_.memory; }

  detail::UntypedParameter untyped_;
};

}  // namespace ddp

#if !defined(DDP_SEPARATE_COMPILATION)
#include "ddp/model/impl/parameter.ipp"
#endif

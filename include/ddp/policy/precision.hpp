#pragma once

#include <concepts>

#include "ddp/count.hpp"
#include "ddp/detail/meta.hpp"
#include "ddp/half.hpp"
#include "ddp/policy/role.hpp"

namespace ddp {

/// The loss's scale starts at `initial_scale`, a power of two. It is halved after a step that
/// overflows, and doubled after `growth_interval` steps in a row that do not, unless that is 0.
struct LossScaling {
  double initial_scale = 1;
  Count growth_interval = 0;
};

/// Chooses the types of training. `Value` is the type of the model's values and gradients, and
/// `Wire` the type in which gradients are reduced. They are equal, or one is `float` and the other
/// has 16 bits. 16-bit values get `float` master weights and optimizer state. The policy may also
/// have `LossScaling loss_scaling() const`.
template <class P>
concept Precision =
    detail::HasRole<P, role::Precision> &&
    detail::OneOf<typename P::Value, float, double, bfloat16, float16> &&
    (detail::OneOf<typename P::Wire, typename P::Value, detail::Wide<typename P::Value>> ||
     (std::same_as<typename P::Value, float> &&
      detail::OneOf<typename P::Wire, bfloat16, float16>));

template <class P>
struct detail::Requirements<role::Precision, P> {
  static constexpr bool is_met = Precision<P>;

  static void explain() {
    static_assert(never<P>,
                  "ddp: a precision needs the types `Value` and `Wire`: both float, double, "
                  "ddp::bfloat16 or ddp::float16, or one float and the other of 16 bits.");
  }
};

/// The precision for models of `float`. Values, gradients and optimizer state all have 32 bits.
struct Fp32 {
  using Role = role::Precision;
  using Value = float;
  using Wire = float;
};

/// The precision for models of `double`. Values, gradients and optimizer state all have 64 bits.
struct Fp64 {
  using Role = role::Precision;
  using Value = double;
  using Wire = double;
};

/// The precision for `bfloat16` models, with `float` master weights. `float` tensors may be mixed
/// in.
struct Bf16 {
  using Role = role::Precision;
  using Value = bfloat16;
  using Wire = bfloat16;
};

/// The precision for `float16` models, with `float` master weights. `float` tensors may be mixed
/// in. Small gradients would vanish, so the loss is scaled, as by PyTorch's `GradScaler`.
struct Fp16 {
  using Role = role::Precision;
  using Value = float16;
  using Wire = float16;

  double initial_scale = 65'536;
  Count growth_interval = 2000;

  /// Returns the settings of dynamic loss scaling.
  [[nodiscard]] LossScaling loss_scaling() const { return {initial_scale, growth_interval}; }
};

/// A precision whose gradients are reduced in another type: `WithWire<Bf16, float>` for finer sums,
/// or `WithWire<Fp32, bfloat16>` for half the traffic.
template <Precision Base, class T>
struct WithWire : Base {
  using Wire = T;
};

}  // namespace ddp

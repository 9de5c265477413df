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

/// A table of types. `Value` is that of the model's values and gradients, and `Wire` that in which
/// gradients are reduced: the same, or one of them is `float` and the other has 16 bits. 16-bit
/// values get `float` master weights and state. It may have `LossScaling loss_scaling() const`.
template <class P>
concept Precision =
    detail::HasRole<P, role::Precision> &&
    detail::OneOf<typename P::Value, float, double, bfloat16, float16> &&
    (detail::OneOf<typename P::Wire, typename P::Value, detail::Wide<typename P::Value>> ||
     (std::same_as<typename P::Value, float> &&
      detail::OneOf<typename P::Wire, bfloat16, float16>));

template <>
struct detail::Requirements<role::Precision> {
  template <class P>
  static constexpr bool is_met = Precision<P>;

  template <class P>
  static void explain() {
    static_assert(never<P>,
                  "ddp: a precision needs the types `Value` and `Wire`: both float, double, "
                  "ddp::bfloat16 or ddp::float16, or one float and the other of 16 bits.");
  }
};

}  // namespace ddp

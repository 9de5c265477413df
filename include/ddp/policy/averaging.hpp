#pragma once

#include "ddp/detail/meta.hpp"
#include "ddp/policy/role.hpp"

namespace ddp {

/// Keeps no average of the weights.
struct NoAveraging {
  using Role = role::Averaging;
};

/// Keeps an exponential moving average of the weights and the floating-point buffers, as PyTorch's
/// `AveragedModel` does. It starts from those after the first update. `Trainer::with_average`
/// gives access to it.
struct Ema {
  using Role = role::Averaging;

  /// Each update keeps this share of the average. It must be at least 0 and below 1.
  double decay = 0.999;
};

template <class P>
struct detail::Requirements<role::Averaging, P> {
  static constexpr bool is_met = OneOf<P, NoAveraging, Ema>;

  static void explain() {
    static_assert(never<P>, "ddp: the averaging must be ddp::NoAveraging or ddp::Ema.");
  }
};

}  // namespace ddp

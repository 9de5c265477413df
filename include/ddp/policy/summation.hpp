#pragma once

#include <optional>

#include "ddp/count.hpp"
#include "ddp/detail/meta.hpp"
#include "ddp/policy/role.hpp"

namespace ddp {

/// Adds gradients in floating point, in the order that suits the communicator. The last bits of a
/// sum then depend on the number of ranks.
struct Fastest {
  using Role = role::Summation;
};

/// Adds gradients as 64-bit integers, which is exact. So the same closure calls give the same
/// weights, loss and norm, however they are divided among the ranks, and whatever the buckets, the
/// communicator and the sharding are.
struct Reproducible {
  using Role = role::Summation;

  /// Each closure's gradient is rounded to a multiple of 2^exponent, and must be smaller than
  /// 2^(exponent + 47). The range is -64 to 16. The default is the checkpoint's, or else -28.
  std::optional<Count> exponent{};
};

/// Says how gradients are added. A program cannot add one, since each has kernels of its own.
template <class P>
concept Summation = detail::OneOf<P, Fastest, Reproducible>;

template <class P>
struct detail::Requirements<role::Summation, P> {
  static constexpr bool is_met = Summation<P>;

  static void explain() {
    static_assert(never<P>, "ddp: the summation must be ddp::Fastest or ddp::Reproducible.");
  }
};

}  // namespace ddp

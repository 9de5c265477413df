#pragma once

#include <optional>

#include "ddp/count.hpp"
#include "ddp/policy/role.hpp"

namespace ddp {

/// Adds gradients as 64-bit integers, which is exact. So the same closure calls give the same
/// weights, loss and norm, however they are dealt to ranks, and whatever the buckets, the
/// communicator and the sharding.
struct Reproducible {
  using Role = role::Summation;

  /// Each closure's gradient is rounded to a multiple of 2^exponent, and must be smaller than
  /// 2^(exponent + 47). From -64 to 16. If it is left out, a checkpoint's is used, or else -28.
  std::optional<Count> exponent{};
};

}  // namespace ddp

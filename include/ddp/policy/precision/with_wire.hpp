#pragma once

#include "ddp/policy/precision/concept.hpp"

namespace ddp {

/// A precision whose gradients are reduced in another type: `WithWire<Bf16, float>` for finer sums,
/// or `WithWire<Fp32, bfloat16>` for half the traffic.
template <Precision Base, class T>
struct WithWire : Base {
  using Wire = T;
};

}  // namespace ddp

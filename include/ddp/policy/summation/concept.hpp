#pragma once

#include "ddp/detail/meta.hpp"
#include "ddp/policy/role.hpp"
#include "ddp/policy/summation/fastest.hpp"
#include "ddp/policy/summation/reproducible.hpp"

namespace ddp {

/// Says how gradients are added. The set is closed, since each has kernels of its own.
template <class P>
concept Summation = detail::OneOf<P, Fastest, Reproducible>;

template <>
struct detail::Requirements<role::Summation> {
  template <class P>
  static constexpr bool is_met = Summation<P>;

  template <class P>
  static void explain() {
    static_assert(never<P>, "ddp: the summation must be ddp::Fastest or ddp::Reproducible.");
  }
};

}  // namespace ddp

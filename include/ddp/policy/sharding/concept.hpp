#pragma once

#include "ddp/detail/meta.hpp"
#include "ddp/policy/role.hpp"
#include "ddp/policy/sharding/stages.hpp"

namespace ddp {

/// Says which rank holds what. The set is closed, since each is a way to run the step itself.
template <class P>
concept Sharding = detail::OneOf<P, Replicated, Zero1, Zero2, Zero3>;

template <>
struct detail::Requirements<role::Sharding> {
  template <class P>
  static constexpr bool is_met = Sharding<P>;

  template <class P>
  static void explain() {
    static_assert(never<P>, "ddp: the sharding must be ddp::Replicated, Zero1, Zero2 or Zero3.");
  }
};

}  // namespace ddp

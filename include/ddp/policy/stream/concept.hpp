#pragma once

#include <concepts>

#include "ddp/detail/meta.hpp"
#include "ddp/policy/role.hpp"
#include "ddp/policy/stream/stream.hpp"

template <>
struct ddp::detail::Requirements<ddp::role::Stream> {
  template <class P>
  static constexpr bool is_met = std::same_as<P, Stream>;

  template <class P>
  static void explain() {
    static_assert(never<P>, "ddp: a trainer's stream must be a ddp::Stream.");
  }
};

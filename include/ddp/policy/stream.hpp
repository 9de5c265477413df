#pragma once

#include <concepts>

#include "ddp/detail/meta.hpp"
#include "ddp/device/context.hpp"
#include "ddp/policy/role.hpp"

namespace ddp {

/// A CUDA stream, which the caller keeps alive: `Stream{s}`, or `Stream{}` for the default one. As
/// a policy, it names the stream on which the closure computes.
struct Stream {
  using Role = role::Stream;

  CUstream_st* handle = nullptr;
};

template <class P>
struct detail::Requirements<role::Stream, P> {
  static constexpr bool is_met = std::same_as<P, Stream>;

  static void explain() {
    static_assert(never<P>, "ddp: a trainer's stream must be a ddp::Stream.");
  }
};

}  // namespace ddp

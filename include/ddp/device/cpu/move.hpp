#pragma once

#include <concepts>
#include <cstddef>
#include <cstring>

#include "ddp/detail/annotations.hpp"
#include "ddp/device/cpu/simd/dispatch.hpp"
#include "ddp/device/cpu/simd/pack.hpp"
#include "ddp/device/segment.hpp"
#include "ddp/half.hpp"

namespace ddp::detail {

template <class To, class From, Store How>
struct MoveKernel {
  Segments segments;

  template <class Isa>
  DDP_INLINE void run() const {
    using Number = Pack<Wide<To>, Isa>;
    for (const Segment& segment : segments) {
      auto* to = static_cast<To*>(segment.target);
      const auto* from = static_cast<const From*>(segment.source);
      const auto size = static_cast<std::size_t>(segment.size);
      std::size_t at = 0;
      for (; at + Number::lanes <= size; at += Number::lanes)
        move<Number>(to + at, from + at, Number::lanes);
      if (at < size) move<Number>(to + at, from + at, size - at);
    }
  }

  template <class Number>
  DDP_INLINE static void move(To* to, const From* from, std::size_t count) {
    Number number = Number::load(from, count);
    if constexpr (How == Store::add) number = Number::load(to, count) + number;
    if constexpr (How == Store::reconcile)
      number = Number::load(to, count).reconciled_with(from, count);
    number.store(to, count);
  }
};

/// Converts the sources, and writes them to the targets.
template <class To, class From, Store How = Store::assign>
void move_sources(const Segments& segments) {
  if constexpr (std::same_as<To, From> && How == Store::assign) {
    for (const Segment& segment : segments) {
      std::memcpy(segment.target, segment.source,
                  static_cast<std::size_t>(segment.size) * sizeof(To));
    }
  } else {
    MoveKernel<To, From, How> kernel{segments};
    run_simd(kernel);
  }
}

}  // namespace ddp::detail

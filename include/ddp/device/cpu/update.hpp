#pragma once

#include <cstddef>

#include "ddp/detail/annotations.hpp"
#include "ddp/device/cpu/simd/pack.hpp"
#include "ddp/device/rule.hpp"
#include "ddp/device/segment.hpp"

namespace ddp::detail {

/// Divides by the count, clips and applies the rule, in one pass over memory.
template <class Rule, class T>
struct UpdateKernel {
  UpdateJob<T> job;
  double grad_factor = 0;

  template <class Isa>
  DDP_INLINE void run() const {
    for (const Segment& segment : job.segments) update<Pack<T, Isa>>(segment);
  }

 private:
  /// One segment's arrays and constants. It lives in registers.
  template <class Number>
  struct Loop {
    T* value;
    const T* grad;
    T* state;
    std::size_t state_pitch;
    Number grad_factor;
    Number coefficients[Rule::coefficients];  // NOLINT(*-avoid-c-arrays): see `Element`.

    /// Only the values can end within a vector: the arena's arrays are padded.
    DDP_INLINE void update(std::size_t at, std::size_t values) const {
      typename Rule::template ElementOf<Number> element{Number::load(value + at, values),
                                                        Number::load(grad + at) * grad_factor,
                                                        {},
                                                        coefficients};
      DDP_UNROLL
      for (std::size_t k = 0; k != Rule::states; ++k) {
        element.state[k] = Number::load(state + k * state_pitch + at);
      }
#if !defined(__CUDA_ARCH__)  // nvcc's pass for the GPU would refuse a rule on the host's vectors.
      Rule::Optimizer::update(element);
#endif
      element.value.store(value + at, values);
      DDP_UNROLL
      for (std::size_t k = 0; k != Rule::states; ++k) {
        element.state[k].store(state + k * state_pitch + at);
      }
    }
  };

  template <class Number>
  DDP_INLINE void update(const Segment& segment) const {
    Loop<Number> loop{static_cast<T*>(segment.target),
                      static_cast<const T*>(segment.source),
                      Rule::states > 0 ? job.state + segment.offset : nullptr,
                      static_cast<std::size_t>(job.state_pitch),
                      grad_factor,
                      {}};
    const std::size_t first = static_cast<std::size_t>(segment.group) * Rule::coefficients;
    DDP_UNROLL
    for (std::size_t k = 0; k != Rule::coefficients; ++k) {
      loop.coefficients[k] = job.coefficients[first + k];
    }

    const auto size = static_cast<std::size_t>(segment.size);
    std::size_t at = 0;
    for (; at + Number::lanes <= size; at += Number::lanes) loop.update(at, Number::lanes);
    if (at < size) loop.update(at, size - at);
  }
};

}  // namespace ddp::detail

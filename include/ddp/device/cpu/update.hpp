#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>

#include "ddp/detail/annotations.hpp"
#include "ddp/device/cpu/simd/dispatch.hpp"
#include "ddp/device/cpu/simd/pack.hpp"
#include "ddp/device/rule.hpp"
#include "ddp/device/segment.hpp"
#include "ddp/half.hpp"

namespace ddp::detail {

/// Unscales, divides by the count, clips, applies the rule and narrows, in one pass over memory.
template <class Rule, class Value, class Grad>
struct UpdateKernel {
  using T = Wide<Value>;

  UpdateArguments arguments;

  template <class Isa>
  DDP_INLINE void run() const {
    for (const Segment& segment : arguments.job.segments) update<Pack<T, Isa>>(segment);
  }

 private:
  /// Holds one segment's arrays and constants, which the compiler keeps in registers.
  template <class Number>
  struct Loop {
    Value* value;
    const Grad* grad;
    T* state;
    std::size_t state_pitch;
    T* average;
    Number decay;
    Number grad_factor;
    Number coefficients[Rule::coefficients];  // NOLINT(*-avoid-c-arrays): see `Element`.

    [[nodiscard]] DDP_INLINE T* array(std::size_t k) const { return state + k * state_pitch; }

    DDP_INLINE void prefetch(std::size_t at) const {
      prefetch_ahead(value + at);
      prefetch_ahead(grad + at);
      DDP_UNROLL
      for (std::size_t k = 0; k != Rule::states + (Narrow<Value> ? 1 : 0); ++k)
        prefetch_ahead(array(k) + at);
    }

    /// Loads the master weights. A 16-bit value that the program has written overrides its master
    /// weight.
    [[nodiscard]] DDP_INLINE Number load_value(std::size_t at, std::size_t values) const {
      if constexpr (Narrow<Value>) {
        return Number::load(array(Rule::states) + at).reconciled_with(value + at, values);
      } else {
        return Number::load(value + at, values);
      }
    }

    DDP_INLINE void update_average(std::size_t at, const Number& now) const {
      select(decay > 0, now + (Number::load(average + at) - now) * decay, now).store(average + at);
    }

    /// Only the values can end within a vector, since the trainer's own arrays are padded.
    DDP_INLINE void update(std::size_t at, std::size_t values) const {
      typename Rule::template ElementOf<Number> element{
          load_value(at, values), Number::load(grad + at) * grad_factor, {}, coefficients};
      DDP_UNROLL
      for (std::size_t k = 0; k != Rule::states; ++k)
        element.state[k] = Number::load(array(k) + at);
#if !defined(__CUDA_ARCH__)  // nvcc's pass for the GPU would refuse a rule on the host's vectors.
      Rule::Optimizer::update(element);
#endif
      element.value.store(value + at, values);
      if constexpr (Narrow<Value>) element.value.store(array(Rule::states) + at);
      DDP_UNROLL
      for (std::size_t k = 0; k != Rule::states; ++k) element.state[k].store(array(k) + at);
      if (average == nullptr) return;
      prefetch_ahead(average + at);
      update_average(at, element.value);
    }
  };

  template <class Number>
  DDP_INLINE void update(const Segment& segment) const {
    const UpdateJob& job = arguments.job;
    const std::int32_t row = arguments.rows[segment.tensor];
    if (row == CoefficientTable::untouched && job.average == nullptr) return;
    Loop<Number> loop{
        static_cast<Value*>(segment.target),
        static_cast<const Grad*>(segment.source),
        job.state != nullptr ? static_cast<T*>(job.state) + segment.offset : nullptr,
        static_cast<std::size_t>(job.state_pitch),
        job.average != nullptr ? static_cast<T*>(job.average) + segment.offset : nullptr,
        job.decay,
        arguments.decision->grad_factor,
        {}};
    const auto size = static_cast<std::size_t>(segment.size);
    if (row == CoefficientTable::untouched) {
      for (std::size_t at = 0; at < size; at += Number::lanes)
        loop.update_average(at,
                            loop.load_value(at, std::min<std::size_t>(+Number::lanes, size - at)));
      return;
    }
    const auto first = static_cast<std::size_t>(row);
    DDP_UNROLL
    for (std::size_t k = 0; k != Rule::coefficients; ++k)
      loop.coefficients[k] = static_cast<const double*>(arguments.coefficients)[first + k];

    std::size_t at = 0;
    for (; at + Number::lanes <= size; at += Number::lanes) {
      loop.prefetch(at);
      loop.update(at, Number::lanes);
    }
    if (at < size) loop.update(at, size - at);
  }
};

template <class Rule, class Value, class Grad>
void update_on_cpu(const UpdateArguments& arguments, CUstream_st* /*stream*/) {
  UpdateKernel<Rule, Value, Grad> kernel{arguments};
  if (arguments.decision->update) run_simd(kernel);
}

}  // namespace ddp::detail

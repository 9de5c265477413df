#pragma once

#include <algorithm>
#include <concepts>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <span>

#include "ddp/detail/annotations.hpp"
#include "ddp/device/cpu/simd/dispatch.hpp"
#include "ddp/device/cpu/simd/pack.hpp"
#include "ddp/device/rule.hpp"
#include "ddp/device/segment.hpp"
#include "ddp/half.hpp"

namespace ddp::detail {

/// Unscales, divides by the count, clips, applies the rule and narrows, in one pass over memory.
/// Only a kernel that `Averages` looks at the job's average, since its tiles slow the rule down.
template <class Rule, class Value, class Grad, bool Averages>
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
  struct Loop {  // NOLINT(*.Padding): it lives in registers.
    using Bits = typename VectorOf<std::uint64_t, Number::lanes * sizeof(Value) / 8>::Type;

    Value* value;
    const Grad* grad;
    T* state;
    std::size_t state_pitch = 0;
    Number grad_factor;
    Number coefficients[Rule::coefficients];  // NOLINT(*-avoid-c-arrays): see `Element`.
    std::span<const std::ptrdiff_t> peers;
    /// The bits in which a peer's copy has differed from this rank's values.
    Bits differences{};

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

    [[nodiscard]] DDP_INLINE Number load_grad(std::size_t at, std::size_t values) const {
      if constexpr (std::integral<Grad>) {
        return Number::load(grad + at);
      } else {
        return Number::load(grad + at, values);
      }
    }

    /// Writes the result to every copy. A store would fetch a peer's cache line anyway, so
    /// comparing it first costs nothing, and no write by one rank alone is lost unseen.
    DDP_INLINE void store_value(const Number& result, std::size_t at, std::size_t values) {
      const std::size_t bytes = values * sizeof(Value);
      Bits before{};
      std::memcpy(&before, value + at, bytes);
      result.store(value + at, values);
      for (const std::ptrdiff_t distance : peers) {
        std::byte* const copy = reinterpret_cast<std::byte*>(value + at) + distance;
        prefetch_ahead(copy);
        Bits theirs{};
        std::memcpy(&theirs, copy, bytes);
        differences |= theirs ^ before;
        std::memcpy(copy, value + at, bytes);
      }
    }

    [[nodiscard]] DDP_INLINE bool has_found_difference() const {
      std::uint64_t any = 0;
      for (std::size_t k = 0; k < sizeof(Bits) / 8; ++k) any |= differences[k];
      return any != 0;
    }

    /// Only the model's own arrays can end within a vector, since the trainer's are padded.
    DDP_INLINE void update(std::size_t at, std::size_t values) {
      typename Rule::template ElementOf<Number> element{
          load_value(at, values), load_grad(at, values) * grad_factor, {}, coefficients};
      DDP_UNROLL
      for (std::size_t k = 0; k != Rule::states; ++k)
        element.state[k] = Number::load(array(k) + at);
#if !defined(__CUDA_ARCH__)  // nvcc's pass for the GPU would refuse a rule on the host's vectors.
      Rule::Optimizer::update(element);
#endif
      store_value(element.value, at, values);
      if constexpr (Narrow<Value>) element.value.store(array(Rule::states) + at);
      DDP_UNROLL
      for (std::size_t k = 0; k != Rule::states; ++k) element.state[k].store(array(k) + at);
    }
  };

  template <class Number>
  DDP_INLINE void update(const Segment& segment) const {
    const UpdateJob& job = arguments.job;
    const std::int32_t row = arguments.rows[segment.tensor];
    const bool is_touched = row != CoefficientTable::untouched;
    Loop<Number> loop{static_cast<Value*>(segment.target),
                      static_cast<const Grad*>(segment.source),
                      job.state != nullptr ? static_cast<T*>(job.state) + segment.offset : nullptr,
                      static_cast<std::size_t>(job.state_pitch),
                      arguments.decision->grad_factor,
                      {},
                      {job.peers.distances, job.peers.count}};
    if (is_touched) {
      const double* const own = static_cast<const double*>(arguments.coefficients) + row;
      DDP_UNROLL
      for (std::size_t k = 0; k != Rule::coefficients; ++k) loop.coefficients[k] = own[k];
    }

    const auto size = static_cast<std::size_t>(segment.size);
    if constexpr (!Averages) {
      if (is_touched) apply_rule(loop, 0, size);
    } else {
      // The average has a loop of its own, since the rule needs all registers. That loop follows
      // the rule tile by tile, so it finds the values in the cache.
      constexpr std::size_t tile = 128;
      for (std::size_t start = 0; start < size; start += tile) {
        const std::size_t stop = std::min(start + tile, size);
        if (is_touched) apply_rule(loop, start, stop);
        if (job.average != nullptr)
          update_average(loop, static_cast<T*>(job.average) + segment.offset, start, stop);
      }
    }
    if (loop.has_found_difference()) *job.peers.differing = segment.tensor;
  }

  template <class Number>
  DDP_INLINE static void apply_rule(Loop<Number>& loop, std::size_t at, std::size_t stop) {
    for (; at + Number::lanes <= stop; at += Number::lanes) {
      loop.prefetch(at);
      loop.update(at, Number::lanes);
    }
    if (at < stop) loop.update(at, stop - at);
  }

  template <class Number>
  DDP_INLINE void update_average(const Loop<Number>& loop, T* average, std::size_t at,
                                 std::size_t stop) const {
    const Number decay = arguments.job.decay;
    for (; at + Number::lanes <= stop; at += Number::lanes) {
      prefetch_ahead(average + at);
      blend(average + at, loop.load_value(at, Number::lanes), decay);
    }
    if (at < stop) blend(average + at, loop.load_value(at, stop - at), decay);
  }

  template <class Number>
  DDP_INLINE static void blend(T* average, const Number& now, const Number& decay) {
    select(decay > 0, now + (Number::load(average) - now) * decay, now).store(average);
  }
};

template <class Rule, class Value, class Grad, bool Averages = false>
void update_on_cpu(const UpdateArguments& arguments, CUstream_st* /*stream*/) {
  UpdateKernel<Rule, Value, Grad, Averages> kernel{arguments};
  if (arguments.decision->update) run_simd(kernel);
}

}  // namespace ddp::detail

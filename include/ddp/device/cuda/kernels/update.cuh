#pragma once

#include "ddp/device/cuda/kernels/chunk.cuh"
#include "ddp/device/cuda/kernels/cursor.cuh"
#include "ddp/device/cuda/kernels/rounded.cuh"
#include "ddp/device/cuda/launchers.hpp"

namespace ddp::detail {

/// Divides by the count, clips and applies the rule, in one pass over memory.
template <class Rule, class T>
__global__ void __launch_bounds__(block_threads) update_kernel(UpdateArguments<T> job) {
  using Number = Rounded<T>;
  constexpr int states = Rule::states;
  constexpr int coefficient_count = Rule::coefficients;
  if (!job.decision->update) return;
  const Number grad_factor = job.decision->grad_factor;

  for_each_chunk<lanes_of<T>>(job.segments, [&](const Cursor& at, int count) {
    // NOLINTBEGIN(*-avoid-c-arrays)
    Chunk<T> value = Chunk<T>::load(at.target<T>(), count);
    const Chunk<T> grad = Chunk<T>::load(at.source<T>());
    Chunk<T> state[states > 0 ? states : 1];
    Number coefficients[coefficient_count];
    // NOLINTEND(*-avoid-c-arrays)
#pragma unroll
    for (int k = 0; k < states; ++k)
      state[k] = Chunk<T>::load(job.state + k * job.state_pitch + at.offset());
#pragma unroll
    for (int k = 0; k < coefficient_count; ++k)
      coefficients[k] = job.coefficients[at.group() * coefficient_count + k];

#pragma unroll
    for (int i = 0; i < lanes_of<T>; ++i) {
      typename Rule::template ElementOf<Number> element{
          value.lane[i], grad.lane[i] * grad_factor, {}, coefficients};
#pragma unroll
      for (int k = 0; k < states; ++k) element.state[k] = state[k].lane[i];
      Rule::Optimizer::update(element);
      value.lane[i] = element.value.number();
#pragma unroll
      for (int k = 0; k < states; ++k) state[k].lane[i] = element.state[k].number();
    }

    value.store(at.target<T>(), count);
#pragma unroll
    for (int k = 0; k < states; ++k) state[k].store(job.state + k * job.state_pitch + at.offset());
  });
}

}  // namespace ddp::detail

#pragma once

#include <concepts>

#include "ddp/device/cuda/kernels/chunk.cuh"
#include "ddp/device/cuda/kernels/cursor.cuh"
#include "ddp/device/cuda/kernels/rounded.cuh"
#include "ddp/device/segment.hpp"

namespace ddp::detail {

template <class T>
__global__ void __launch_bounds__(block_threads) zero_kernel(Segments segments) {
  for_each_chunk<lanes_of<T>>(
      segments, [](const Cursor& at, int count) { Chunk<T>{}.store(at.target<T>(), count); });
}

template <class To, class From, Store How>
__global__ void __launch_bounds__(block_threads) move_kernel(Segments segments) {
  constexpr int lanes = lanes_of<To, From>;
  for_each_chunk<lanes>(segments, [](const Cursor& at, int count) {
    const auto source = Chunk<From, lanes>::load(at.source<From>(), count);
    auto chunk = source.template as<To>();
    if constexpr (How == Store::reconcile) {
      chunk = Chunk<To, lanes>::load(at.target<To>(), count);
      chunk.reconcile_with(source);
    } else if constexpr (How == Store::add) {
      const auto old = Chunk<To, lanes>::load(at.target<To>(), count);
#pragma unroll
      for (int i = 0; i < lanes; ++i) {
        if constexpr (std::integral<To>) {
          chunk.lane[i] += old.lane[i];
        } else {
          chunk.lane[i] = (Rounded<To>{old.lane[i]} + chunk.lane[i]).number();
        }
      }
    }
    chunk.store(at.target<To>(), count);
  });
}

}  // namespace ddp::detail

#pragma once

#include "ddp/device/cuda/kernels/chunk.cuh"
#include "ddp/device/cuda/kernels/cursor.cuh"
#include "ddp/device/segment.hpp"

namespace ddp::detail {

template <class T>
__global__ void __launch_bounds__(block_threads) zero_kernel(Segments segments) {
  for_each_chunk<lanes_of<T>>(
      segments, [](const Cursor& at, int count) { Chunk<T>{}.store(at.target<T>(), count); });
}

template <class T>
__global__ void __launch_bounds__(block_threads) assign_kernel(Segments segments) {
  for_each_chunk<lanes_of<T>>(segments, [](const Cursor& at, int count) {
    Chunk<T>::load(at.source<T>(), count).store(at.target<T>(), count);
  });
}

}  // namespace ddp::detail

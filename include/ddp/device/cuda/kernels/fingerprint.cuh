#pragma once

#include <cstdint>

#include "ddp/device/cuda/kernels/cursor.cuh"
#include "ddp/device/cuda/kernels/fixed_point.cuh"
#include "ddp/device/fingerprint.hpp"

namespace ddp::detail {

/// The number of sampled blocks of elements that one block of threads reads.
inline constexpr std::int64_t fingerprint_blocks = 16;

/// Each thread takes the same element of several blocks, so that a sample costs only its own size.
template <class Word>
__global__ void __launch_bounds__(block_threads) fingerprint_kernel(FingerprintJob job) {
  static_assert(Sampling::block == block_threads);
  const std::int64_t stride = job.sampling.period * Sampling::block;
  std::int64_t place =
      job.sampling.next_block(job.first_place / Sampling::block) * Sampling::block +
      blockIdx.x * fingerprint_blocks * stride + threadIdx.x;
  const auto exponent = static_cast<Word>(job.exponent);
  Cursor cursor{job.segments};
  std::uint64_t sum = 0;
#pragma unroll 1
  for (std::int64_t i = 0; i < fingerprint_blocks; ++i, place += stride) {
    const std::int64_t offset = job.segments.start + place - job.first_place;
    if (offset < job.segments.start || offset >= job.segments.stop || cursor.seek(offset, 1) == 0)
      continue;
    const Word bits = *cursor.source<Word>();
    sum += fingerprint_term(bits, place);
    if ((bits & exponent) == exponent && job.non_finite != nullptr)
      atomicMax(as_atomic(*job.non_finite), ~static_cast<unsigned long long>(place));
  }
#pragma unroll
  for (unsigned half = warp_threads / 2; half > 0; half /= 2)
    sum += __shfl_down_sync(whole_warp, sum, half);
  if (threadIdx.x % warp_threads == 0 && sum != 0)
    atomicAdd(as_atomic(*job.sum), sum * static_cast<std::uint64_t>(job.factor));
}

}  // namespace ddp::detail

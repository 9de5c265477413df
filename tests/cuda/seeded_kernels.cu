#include "tests/cuda/seeded_kernels.hpp"

namespace test {
namespace {

__global__ void increment_kernel(float* numbers) { numbers[threadIdx.x] += 1; }

__global__ void copy_four_kernel(const float4* from, float4* to) { *to = *from; }

__global__ void shift_kernel(float* numbers, bool has_barrier) {
  __shared__ float staged[64];  // NOLINT(*-avoid-c-arrays)
  staged[threadIdx.x] = numbers[threadIdx.x];
  if (has_barrier) __syncthreads();
  if (threadIdx.x >= 32) numbers[threadIdx.x] = staged[threadIdx.x - 32];
}

__global__ void sine_kernel(float* number) { *number = __sinf(*number); }

}  // namespace

void increment(float* numbers, int count, cudaStream_t stream) {
  increment_kernel<<<1, static_cast<unsigned>(count), 0, stream>>>(numbers);
}

void copy_four(const float* from, float* to, cudaStream_t stream) {
  copy_four_kernel<<<1, 1, 0, stream>>>(reinterpret_cast<const float4*>(from),
                                        reinterpret_cast<float4*>(to));
}

void shift_by_a_warp(float* numbers, bool has_barrier, cudaStream_t stream) {
  shift_kernel<<<1, 64, 0, stream>>>(numbers, has_barrier);
}

void take_sine(float* number, cudaStream_t stream) { sine_kernel<<<1, 1, 0, stream>>>(number); }

}  // namespace test

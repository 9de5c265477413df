/// Kernels for the model's own tests. Their arguments can make them wrong.
#pragma once

#include <cuda_runtime_api.h>

namespace test {

/// Adds 1 to `count` numbers.
void increment(float* numbers, int count, cudaStream_t stream);

/// Copies four numbers with one 128-bit load.
void copy_four(const float* from, float* to, cudaStream_t stream);

/// Each of 64 numbers but the first 32 becomes the one 32 places before it, through shared memory.
void shift_by_a_warp(float* numbers, bool has_barrier, cudaStream_t stream);

/// Uses an instruction that the model lacks.
void take_sine(float* number, cudaStream_t stream);

}  // namespace test

/// Training on NVIDIA GPUs: `Nccl`, `Cuda` and `select_gpu`, beside all of `ddp.hpp`.
#pragma once

#if !defined(__CUDACC__)
#error \
    "ddp: <ddp/nccl.hpp> makes kernels from the optimizer's rule, so compile this file with nvcc."
#else

// IWYU pragma: begin_exports
#include "ddp/ddp.hpp"
#include "ddp/device/cuda/cuda.hpp"
#include "ddp/device/cuda/kernels/launch.cuh"
#include "ddp/device/cuda/select_gpu.hpp"
#include "ddp/policy/communicator/nccl.hpp"
// IWYU pragma: end_exports

#endif

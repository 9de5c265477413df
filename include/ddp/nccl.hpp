/// Training on NVIDIA GPUs: `Nccl`, `Cuda` and `select_gpu`, beside all of `ddp.hpp`.
#pragma once

#if !defined(__CUDACC__) && !defined(DDP_SEPARATE_COMPILATION)
#error \
    "ddp: <ddp/nccl.hpp> has CUDA kernels, so compile this file with nvcc, or link ddp::compiled_nccl."
#else

// IWYU pragma: begin_exports
#include "ddp/ddp.hpp"
#include "ddp/device/cuda/cuda.hpp"
#include "ddp/device/cuda/select_gpu.hpp"
#include "ddp/policy/communicator/nccl.hpp"
// IWYU pragma: end_exports

namespace ddp::detail {

// `impl/nccl.ipp` has the kernels of these rules.
template <>
inline constexpr bool has_compiled_kernels<RuleOf<Adam>> = true;
template <>
inline constexpr bool has_compiled_kernels<RuleOf<AdamW>> = true;
template <>
inline constexpr bool has_compiled_kernels<RuleOf<Sgd>> = true;
template <>
inline constexpr bool has_compiled_kernels<MeanGradientRule> = true;

}  // namespace ddp::detail

#endif

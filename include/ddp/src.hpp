/// The compiled core. Define `DDP_SEPARATE_COMPILATION` for every file of a program, and include
/// this header in exactly one of them. For a program that trains on GPUs, nvcc must compile that
/// file. CMake's `ddp::compiled` and Bazel's `@ddp//:compiled` take the place of both steps.
#pragma once

#if !defined(DDP_SEPARATE_COMPILATION)
#error "ddp: <ddp/src.hpp> needs DDP_SEPARATE_COMPILATION, defined for every file of the program."
#else

#if defined(__CUDACC__)
#include "ddp/device/cuda/impl/cuda.ipp"
#include "ddp/device/cuda/impl/update_kernels.ipp"
#endif

#endif

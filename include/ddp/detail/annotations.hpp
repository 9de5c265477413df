#pragma once

/// Forces inlining. Hot loops are compiled once for each instruction set, and a function that they
/// call out of line would be compiled only for the baseline one.
#define DDP_INLINE __attribute__((always_inline)) inline

#if defined(__CUDACC__)
#define DDP_ANY_DEVICE __host__ __device__
#else
#define DDP_ANY_DEVICE
#endif

/// Marks an optimizer's `update`, and any helper that it calls.
#define DDP_RULE DDP_ANY_DEVICE DDP_INLINE

/// Unrolls a short host loop of fixed length, so that the arrays that it indexes stay in registers.
/// In a .cu file, nvcc passes the pragma to the host compiler, but warns that it does not know it.
#if defined(__NVCC__) && defined(__CUDACC__)
#define DDP_UNROLL _Pragma("nv_diag_suppress 1675") _Pragma("GCC unroll 16")
#else
#define DDP_UNROLL _Pragma("GCC unroll 16")
#endif

/// Marks a function that is declared in a header and defined in an `impl/*.ipp` file. Header-only
/// use includes that file with the header. With `DDP_SEPARATE_COMPILATION`, only `src.hpp` does.
#if defined(DDP_SEPARATE_COMPILATION)
#define DDP_DECL
#else
#define DDP_DECL inline
#define DDP_HEADER_ONLY
#endif

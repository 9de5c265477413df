#pragma once

/// Hot loops are compiled once for each instruction set. What they call must become part of them,
/// or it would be compiled for the plainest one.
#define DDP_INLINE __attribute__((always_inline)) inline

/// Marks an optimizer's `update`, and any helper that it calls.
#define DDP_RULE DDP_INLINE

/// Unrolls a loop of a short, fixed length, so that the arrays that it indexes stay in registers.
#define DDP_UNROLL _Pragma("GCC unroll 16")

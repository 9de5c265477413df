#pragma once

#include <atomic>
#include <cstdint>

#include "ddp/device/cpu/simd/avx2.hpp"
#include "ddp/device/cpu/simd/avx512.hpp"
#include "ddp/device/cpu/simd/portable.hpp"
#include "ddp/device/ieee_mode.hpp"

namespace ddp::detail {

/// Ordered by width. A processor that has one has those before it.
enum class SimdPath : std::uint8_t { portable, avx2, avx512 };

inline SimdPath widest_simd_path() {
#if defined(__x86_64__)
  __builtin_cpu_init();
  if (__builtin_cpu_supports("avx512f")) return SimdPath::avx512;
  if (__builtin_cpu_supports("avx2")) return SimdPath::avx2;
#endif
  return SimdPath::portable;
}

/// The path that this process takes. Tests and benchmarks narrow it.
inline std::atomic<SimdPath>& simd_path() {
  static std::atomic<SimdPath> path = widest_simd_path();
  return path;
}

/// Calls `kernel.run<Isa>()`, compiled for the instruction set that `simd_path()` names. A kernel
/// that does all its arithmetic in `Pack`s gives the same bits on every path.
template <class Kernel>
void run_simd(Kernel& kernel) {
  const IeeeMode mode;
#if defined(__x86_64__)
  const SimdPath path = simd_path().load(std::memory_order_relaxed);
  if (path == SimdPath::avx512) return Avx512::run(kernel);
  if (path == SimdPath::avx2) return Avx2::run(kernel);
#endif
  Portable::run(kernel);
}

}  // namespace ddp::detail

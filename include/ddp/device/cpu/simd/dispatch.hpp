#pragma once

#include <atomic>
#include <concepts>
#include <cstddef>
#include <cstdint>

#include "ddp/device/cpu/simd/portable.hpp"
#include "ddp/device/ieee_mode.hpp"

namespace ddp::detail {

#if defined(__x86_64__)
// NOLINTBEGIN(bugprone-branch-clone): the check cannot tell `asm` statements apart.

/// The instruction set with 256-bit vectors. `Portable` documents the members.
struct Avx2 {
  static constexpr std::size_t vector_bytes = 32;

  template <class Vector>
  [[gnu::target("avx2")]] static void pin(Vector& vector) {
    asm("" : "+x"(vector));
  }

  template <class T, class Vector>
  [[gnu::target("avx2")]] static void divide(Vector& a, const Vector& b) {
    if constexpr (std::same_as<T, float>) {
      asm("vdivps %1, %0, %0" : "+x"(a) : "x"(b));
    } else {
      asm("vdivpd %1, %0, %0" : "+x"(a) : "x"(b));
    }
  }

  template <class T, class Vector>
  [[gnu::target("avx2")]] static void square_root(Vector& a) {
    if constexpr (std::same_as<T, float>) {
      asm("vsqrtps %0, %0" : "+x"(a));
    } else {
      asm("vsqrtpd %0, %0" : "+x"(a));
    }
  }

  template <class Mask, class Vector>
  [[gnu::target("avx2")]] static void less(Mask& mask, const Vector& a, const Vector& b) {
    mask = a < b;
  }

  template <class Doubles, class Floats>
  [[gnu::target("avx2")]] static void widen_floats(Doubles& wide, const Floats& narrow) {
    asm("vcvtps2pd %1, %0" : "=x"(wide) : "x"(narrow));
  }

  template <class Words, class Halves>
  [[gnu::target("avx2")]] static void extend(Words& wide, const Halves& narrow) {
    asm("vpmovzxwd %1, %0" : "=x"(wide) : "x"(narrow));
  }

  template <class Halves, class Words>
  [[gnu::target("avx2")]] static void truncate(Halves& narrow, const Words& wide) {
    narrow = __builtin_convertvector(wide, Halves);
  }

  // These two need F16C, which every processor with AVX2 has.
  template <class Vector, class Halves>
  [[gnu::target("avx2")]] static void widen_binary16(Vector& wide, const Halves& narrow) {
    asm("vcvtph2ps %1, %0" : "=x"(wide) : "x"(narrow));
  }

  template <class Halves, class Vector>
  [[gnu::target("avx2")]] static void narrow_binary16(Halves& narrow, const Vector& wide) {
    asm("vcvtps2ph $0, %1, %0" : "=x"(narrow) : "x"(wide));
  }

  template <class Kernel>
  [[gnu::target("avx2"), gnu::flatten, gnu::noinline]] static void run(Kernel& kernel) {
    kernel.template run<Avx2>();
  }
};

/// The instruction set with 512-bit vectors. `Portable` documents the members.
struct Avx512 {
  static constexpr std::size_t vector_bytes = 64;

  template <class Vector>
  [[gnu::target("avx512f")]] static void pin(Vector& vector) {
    asm("" : "+v"(vector));
  }

  template <class T, class Vector>
  [[gnu::target("avx512f")]] static void divide(Vector& a, const Vector& b) {
    if constexpr (std::same_as<T, float>) {
      asm("vdivps %1, %0, %0" : "+v"(a) : "v"(b));
    } else {
      asm("vdivpd %1, %0, %0" : "+v"(a) : "v"(b));
    }
  }

  template <class T, class Vector>
  [[gnu::target("avx512f")]] static void square_root(Vector& a) {
    if constexpr (std::same_as<T, float>) {
      asm("vsqrtps %0, %0" : "+v"(a));
    } else {
      asm("vsqrtpd %0, %0" : "+v"(a));
    }
  }

  template <class Mask, class Vector>
  [[gnu::target("avx512f")]] static void less(Mask& mask, const Vector& a, const Vector& b) {
    mask = a < b;
  }

  template <class Doubles, class Floats>
  [[gnu::target("avx512f")]] static void widen_floats(Doubles& wide, const Floats& narrow) {
    asm("vcvtps2pd %1, %0" : "=v"(wide) : "x"(narrow));
  }

  template <class Words, class Halves>
  [[gnu::target("avx512f")]] static void extend(Words& wide, const Halves& narrow) {
    asm("vpmovzxwd %1, %0" : "=v"(wide) : "x"(narrow));
  }

  template <class Halves, class Words>
  [[gnu::target("avx512f")]] static void truncate(Halves& narrow, const Words& wide) {
    asm("vpmovdw %1, %0" : "=x"(narrow) : "v"(wide));
  }

  template <class Vector, class Halves>
  [[gnu::target("avx512f")]] static void widen_binary16(Vector& wide, const Halves& narrow) {
    asm("vcvtph2ps %1, %0" : "=v"(wide) : "x"(narrow));
  }

  template <class Halves, class Vector>
  [[gnu::target("avx512f")]] static void narrow_binary16(Halves& narrow, const Vector& wide) {
    asm("vcvtps2ph $0, %1, %0" : "=x"(narrow) : "v"(wide));
  }

  template <class Kernel>
  [[gnu::target("avx512f"), gnu::flatten, gnu::noinline]] static void run(Kernel& kernel) {
    kernel.template run<Avx512>();
  }
};

// NOLINTEND(bugprone-branch-clone)
#endif

/// The instruction sets, ordered by width. A processor that has one also has those before it.
enum class SimdPath : std::uint8_t { portable, avx2, avx512 };

inline SimdPath widest_simd_path() {
#if defined(__x86_64__)
  __builtin_cpu_init();
  if (__builtin_cpu_supports("avx512f")) return SimdPath::avx512;
  if (__builtin_cpu_supports("avx2")) return SimdPath::avx2;
#endif
  return SimdPath::portable;
}

/// Returns the path that this process takes. Tests and benchmarks set it to narrower ones.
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

#pragma once

#include <cmath>
#include <cstddef>

#include "ddp/detail/annotations.hpp"
#include "ddp/detail/numeric.hpp"
#include "ddp/half.hpp"

namespace ddp::detail {

/// The instruction set with the 16-byte vectors that x86-64 and AArch64 always have. Its members
/// are the few operations that cannot be written once for all instruction sets.
struct Portable {
  static constexpr std::size_t vector_bytes = 16;

  /// Hides a value from the optimiser. A pinned result cannot be fused, reassociated or folded
  /// into the next operation, whatever the compiler's flags.
  template <class Value>
  DDP_INLINE static void pin(Value& value) {
#if defined(__x86_64__)
    asm("" : "+x"(value));
#else
    asm("" : "+w"(value));
#endif
  }

  // Division and square root go through `double`, where no flag swaps in an approximation. For
  // these two, rounding twice gives the correctly rounded `float`.

  template <class T, class Vector>
  DDP_INLINE static void divide(Vector& a, const Vector& b) {
    for (std::size_t lane = 0; lane < vector_bytes / sizeof(T); ++lane) {
      a[lane] = static_cast<T>(quotient(a[lane], b[lane]));
    }
  }

  template <class T, class Vector>
  DDP_INLINE static void square_root(Vector& a) {
    for (std::size_t lane = 0; lane < vector_bytes / sizeof(T); ++lane) {
      a[lane] = static_cast<T>(opaque(std::sqrt(opaque(a[lane]))));
    }
  }

  /// Sets every bit of the lanes where a < b.
  template <class Mask, class Vector>
  DDP_INLINE static void less(Mask& mask, const Vector& a, const Vector& b) {
    mask = a < b;
  }

  // These convert between lane widths. g++ 12 would convert half of a wide register at a time, so
  // the other instruction sets use inline assembly.
  template <class Doubles, class Floats>
  DDP_INLINE static void widen_floats(Doubles& wide, const Floats& narrow) {
    wide = __builtin_convertvector(narrow, Doubles);
  }

  template <class Words, class Halves>
  DDP_INLINE static void extend(Words& wide, const Halves& narrow) {
    wide = __builtin_convertvector(narrow, Words);
  }

  template <class Halves, class Words>
  DDP_INLINE static void truncate(Halves& narrow, const Words& wide) {
    narrow = __builtin_convertvector(wide, Halves);
  }

  template <class Vector, class Halves>
  DDP_INLINE static void widen_binary16(Vector& wide, const Halves& narrow) {
    for (std::size_t lane = 0; lane < vector_bytes / sizeof(float); ++lane)
      wide[lane] = numbers::Binary16Format::widen(narrow[lane]);
  }

  template <class Halves, class Vector>
  DDP_INLINE static void narrow_binary16(Halves& narrow, const Vector& wide) {
    for (std::size_t lane = 0; lane < vector_bytes / sizeof(float); ++lane)
      narrow[lane] = numbers::Binary16Format::narrow(wide[lane]);
  }

  template <class Kernel>
  [[gnu::flatten, gnu::noinline]] static void run(Kernel& kernel) {
    kernel.template run<Portable>();
  }
};

}  // namespace ddp::detail

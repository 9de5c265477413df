#pragma once

#include <concepts>
#include <cstddef>

namespace ddp::detail {

#if defined(__x86_64__)

/// 512-bit vectors. See `Portable` for the members.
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

#endif

}  // namespace ddp::detail

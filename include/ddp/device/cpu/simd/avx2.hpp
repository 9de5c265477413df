#pragma once

#include <concepts>
#include <cstddef>

namespace ddp::detail {

#if defined(__x86_64__)

/// 256-bit vectors. See `Portable` for the members.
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

  // Every processor with AVX2 has these two.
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

#endif

}  // namespace ddp::detail

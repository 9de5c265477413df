#pragma once

#include <concepts>

#include "ddp/detail/data_type.hpp"

namespace ddp::detail {

// NOLINTBEGIN(bugprone-branch-clone): the check cannot tell `asm` statements apart.

// These apply a PTX instruction to `a`, or to `a` and `b`. They are macros because `asm` takes only
// a string literal.
#define DDP_RETURN_PTX1(instruction)                                    \
  if constexpr (std::same_as<T, float>)                                 \
    asm(instruction ".f32 %0, %1;" : "=f"(a.number_) : "f"(a.number_)); \
  else                                                                  \
    asm(instruction ".f64 %0, %1;" : "=d"(a.number_) : "d"(a.number_)); \
  return a
#define DDP_RETURN_PTX2(instruction)                                                        \
  if constexpr (std::same_as<T, float>)                                                     \
    asm(instruction ".f32 %0, %1, %2;" : "=f"(a.number_) : "f"(a.number_), "f"(b.number_)); \
  else                                                                                      \
    asm(instruction ".f64 %0, %1, %2;" : "=d"(a.number_) : "d"(a.number_), "d"(b.number_)); \
  return a

/// The number type that rules and kernels compute with on a GPU. Each operation is rounded once,
/// as IEEE 754 says. They are written in PTX, since nvcc fuses plain arithmetic, and under
/// `--use_fast_math` flushes subnormals even in `__fadd_rn` and its like.
template <class T>
class Rounded {
 public:
  Rounded() = default;

  /// It is implicit, so that an optimizer can write `2 * x`.
  template <Arithmetic Scalar>  // NOLINTNEXTLINE(google-explicit-constructor)
  __device__ Rounded(Scalar number) : number_{convert(number)} {}

  [[nodiscard]] __device__ T number() const { return number_; }

  __device__ friend Rounded operator+(Rounded a, Rounded b) { DDP_RETURN_PTX2("add.rn"); }
  __device__ friend Rounded operator-(Rounded a, Rounded b) { DDP_RETURN_PTX2("sub.rn"); }
  __device__ friend Rounded operator*(Rounded a, Rounded b) { DDP_RETURN_PTX2("mul.rn"); }
  __device__ friend Rounded operator/(Rounded a, Rounded b) { DDP_RETURN_PTX2("div.rn"); }
  __device__ friend Rounded sqrt(Rounded a) { DDP_RETURN_PTX1("sqrt.rn"); }
  __device__ friend Rounded operator-(Rounded a) { DDP_RETURN_PTX1("neg"); }
  __device__ friend Rounded abs(Rounded a) { DDP_RETURN_PTX1("abs"); }

  __device__ friend bool operator<(Rounded a, Rounded b) {
    if constexpr (std::same_as<T, float>) {
      unsigned mask = 0;  // NOLINT(misc-const-correctness)
      asm("set.lt.u32.f32 %0, %1, %2;" : "=r"(mask) : "f"(a.number_), "f"(b.number_));
      return mask != 0;
    } else {
      return a.number_ < b.number_;
    }
  }

  __device__ Rounded& operator+=(Rounded other) { return *this = *this + other; }
  __device__ Rounded& operator-=(Rounded other) { return *this = *this - other; }
  __device__ Rounded& operator*=(Rounded other) { return *this = *this * other; }
  __device__ Rounded& operator/=(Rounded other) { return *this = *this / other; }
  __device__ friend bool operator>(Rounded a, Rounded b) { return b < a; }

  __device__ friend Rounded select(bool condition, Rounded a, Rounded b) {
    return condition ? a : b;
  }
  __device__ friend Rounded min(Rounded a, Rounded b) { return select(b < a, b, a); }
  __device__ friend Rounded max(Rounded a, Rounded b) { return select(a < b, b, a); }

 private:
  template <class Scalar>
  __device__ static T convert(Scalar number) {
    T result = 0;  // NOLINT(misc-const-correctness)
    if constexpr (std::same_as<Scalar, float> && std::same_as<T, double>) {
      asm("cvt.f64.f32 %0, %1;" : "=d"(result) : "f"(number));
    } else if constexpr (std::same_as<Scalar, double> && std::same_as<T, float>) {
      asm("cvt.rn.f32.f64 %0, %1;" : "=f"(result) : "d"(number));
    } else {
      result = static_cast<T>(number);
    }
    return result;
  }

  T number_ = 0;
};

#undef DDP_RETURN_PTX1
#undef DDP_RETURN_PTX2

// NOLINTEND(bugprone-branch-clone)

}  // namespace ddp::detail

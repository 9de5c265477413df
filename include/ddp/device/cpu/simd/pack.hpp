#pragma once

#include <array>
#include <bit>
#include <concepts>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <limits>
#include <type_traits>

#include "ddp/detail/annotations.hpp"
#include "ddp/detail/data_type.hpp"
#include "ddp/half.hpp"

namespace ddp::detail {

template <class T, std::size_t Lanes>
struct VectorOf {
  using Type [[gnu::vector_size(Lanes * sizeof(T))]] = T;
};

/// One register of `T`s: the number type that rules and kernels compute with on the CPU. Each
/// operation is rounded once, as IEEE 754 says, under any compiler flags.
///
/// Vectors cross function boundaries only by reference, since how they travel by value depends on
/// the instruction set of the function.
template <class T, class Isa>
class alignas(Isa::vector_bytes) Pack {
 public:
  static constexpr std::size_t lanes = Isa::vector_bytes / sizeof(T);

 private:
  using Vector = typename VectorOf<T, lanes>::Type;
  using Lane = std::conditional_t<sizeof(T) == 4, std::int32_t, std::int64_t>;
  using Bits = typename VectorOf<Lane, lanes>::Type;
  using Words = typename VectorOf<std::uint32_t, lanes>::Type;
  using Halves = typename VectorOf<std::uint16_t, lanes>::Type;

 public:
  /// The result of a comparison, for `select`.
  struct alignas(Isa::vector_bytes) Mask {
    Bits bits{};

    Mask() = default;
    DDP_INLINE Mask(const Mask& other) : bits{other.bits} {}  // NOLINT(*-use-equals-default)
    Mask& operator=(const Mask&) = default;
    ~Mask() = default;
  };

  Pack() = default;
  /// This is not defaulted, because a type with its own copy constructor is passed by address.
  DDP_INLINE Pack(const Pack& other) : vector_{other.vector_} {}  // NOLINT(*-use-equals-default)
  Pack& operator=(const Pack&) = default;
  ~Pack() = default;

  /// Puts the number in every lane. It is implicit, so that an optimizer can write `2 * x`.
  template <Arithmetic Scalar>
  DDP_INLINE Pack(Scalar number) {  // NOLINT(google-explicit-constructor)
    set_bits(Bits{} | __builtin_bit_cast(Lane, static_cast<T>(number)));
  }

  /// Reads `count` elements, and sets the other lanes to zero.
  DDP_INLINE static Pack load(const T* from, std::size_t count = lanes) {
    Pack pack;
    std::memcpy(&pack.vector_, from, count * sizeof(T));
    return pack;
  }

  /// Reads `lanes` elements of a type that `T` holds exactly.
  template <std::floating_point Source>
  DDP_INLINE static Pack widen(const Source* from) {
    return convert(from);
  }

  /// Reads `lanes` integers, each rounded to the nearest `T`.
  DDP_INLINE static Pack load(const std::int64_t* from)
    requires std::floating_point<T>
  {
    return convert(from);
  }

  template <class Integers>
  DDP_INLINE void store_bits(Integers& to) const {
    to = Integers(vector_);
  }

  DDP_INLINE void store(T* to, std::size_t count = lanes) const {
    const Vector vector = vector_;
    std::memcpy(to, &vector, count * sizeof(T));
  }

  template <Narrow Half>
  DDP_INLINE static Pack load(const Half* from, std::size_t count = lanes) {
    Halves halves{};
    std::memcpy(&halves, from, count * sizeof(Half));
    Pack pack;
    if constexpr (std::same_as<Half, bfloat16>) {
      Words words{};
      Isa::extend(words, halves);
      pack.vector_ = Vector(words << 16U);
    } else {
      static_assert(std::same_as<Half, float16>);
      Isa::widen_binary16(pack.vector_, halves);
    }
    return pack.pinned();
  }

  /// Rounds to the same bits as `Half`'s own constructor does.
  template <Narrow Half>
  DDP_INLINE void store(Half* to, std::size_t count = lanes) const {
    Halves halves{};
    if constexpr (std::same_as<Half, bfloat16>) {
      const auto bits = Words(vector_);
      Bits is_nan{};
      Isa::less(is_nan, Bits(Words{} + float_infinity), Bits(bits & ~float_sign));
      const Words rounded = bits + 0x7fffU + (bits >> 16U & 1U);
      const Words chosen = (Words(is_nan) & (bits | float_quiet_bit)) | (~Words(is_nan) & rounded);
      Isa::truncate(halves, Words(chosen >> 16U));
    } else {
      static_assert(std::same_as<Half, float16>);
      Isa::narrow_binary16(halves, vector_);
    }
    std::memcpy(static_cast<void*>(to), &halves, count * sizeof(Half));
  }

  /// Returns these master weights after a `Store::reconcile` with their 16-bit values.
  template <Narrow Half>
  DDP_INLINE Pack reconciled_with(const Half* values, std::size_t count = lanes) const {
    std::array<Half, lanes> rounded{};
    store(rounded.data());
    if (std::memcmp(static_cast<const void*>(rounded.data()), values, count * sizeof(Half)) == 0)
      return *this;
    const Pack value = load(values, count);
    Pack moved = *this;
    moved -= load(rounded.data());
    moved += value;
    moved.store(rounded.data());
    const Bits change = Bits(load(rounded.data()).vector_) ^ Bits(value.vector_);
    Mask is_changed;
    is_changed.bits = (change | Bits(Words{} - Words(change))) >> 31;
    return select(is_changed, value, moved);
  }

  DDP_INLINE Pack& operator+=(const Pack& other) {
    vector_ += other.vector_;
    return pinned();
  }
  DDP_INLINE Pack& operator-=(const Pack& other) {
    vector_ -= other.vector_;
    return pinned();
  }
  DDP_INLINE Pack& operator*=(const Pack& other) {
    vector_ *= other.vector_;
    return pinned();
  }
  DDP_INLINE Pack& operator/=(const Pack& other) {
    Isa::template divide<T>(vector_, other.vector_);
    return *this;
  }

  DDP_INLINE friend Pack operator+(Pack a, const Pack& b) { return a += b; }
  DDP_INLINE friend Pack operator-(Pack a, const Pack& b) { return a -= b; }
  DDP_INLINE friend Pack operator*(Pack a, const Pack& b) { return a *= b; }
  DDP_INLINE friend Pack operator/(Pack a, const Pack& b) { return a /= b; }
  DDP_INLINE friend Pack operator-(Pack a) { return a.set_bits(Bits(a.vector_) ^ sign_bit); }
  DDP_INLINE friend Pack abs(Pack a) { return a.set_bits(Bits(a.vector_) & ~sign_bit); }

  DDP_INLINE friend Pack sqrt(Pack a) {
    Isa::template square_root<T>(a.vector_);
    return a;
  }

  DDP_INLINE friend Mask operator<(const Pack& a, const Pack& b) {
    Mask mask;
    Isa::less(mask.bits, a.vector_, b.vector_);
    return mask;
  }
  DDP_INLINE friend Mask operator>(const Pack& a, const Pack& b) { return b < a; }

  /// Returns `a` where the condition holds, and `b` elsewhere.
  DDP_INLINE friend Pack select(const Mask& condition, Pack a, const Pack& b) {
    return a.set_bits((condition.bits & Bits(a.vector_)) | (~condition.bits & Bits(b.vector_)));
  }
  DDP_INLINE friend Pack min(const Pack& a, const Pack& b) { return select(b < a, b, a); }
  DDP_INLINE friend Pack max(const Pack& a, const Pack& b) { return select(a < b, b, a); }

 private:
  static constexpr Lane sign_bit = std::numeric_limits<Lane>::min();

  template <class Source>
  DDP_INLINE static Pack convert(const Source* from) {
    typename VectorOf<Source, lanes>::Type source;
    std::memcpy(&source, from, sizeof source);
    Pack pack;
    if constexpr (std::same_as<Source, float> && std::same_as<T, double>) {
      Isa::widen_floats(pack.vector_, source);
    } else {
      pack.vector_ = __builtin_convertvector(source, Vector);
    }
    return pack.pinned();
  }

  DDP_INLINE Pack& pinned() {
    Isa::pin(vector_);
    return *this;
  }

  DDP_INLINE Pack& set_bits(const Bits& bits) {
    vector_ = Vector(bits);
    return pinned();
  }

  Vector vector_{};
};

/// Returns `Size` elements as `Wide<T>`s. Only 16-bit ones are copied, into `spare`.
template <class Isa, class T, std::size_t Size>
DDP_INLINE const Wide<T>* widen_all(const T* elements, std::array<float, Size>& spare) {
  if constexpr (Narrow<T>) {
    using Floats = Pack<float, Isa>;
    DDP_UNROLL
    for (std::size_t k = 0; k < Size; k += Floats::lanes)
      Floats::load(elements + k).store(&spare[k]);
    return spare.data();
  } else {
    return elements;
  }
}

inline constexpr std::uintptr_t prefetch_distance = 2048;

/// Prefetches for a loop that streams through memory. The hardware prefetcher stops at the end of
/// each page, and a loop that computes much does not run far enough ahead to make up for that.
DDP_INLINE void prefetch_ahead(const void* address) {
  __builtin_prefetch(
      std::bit_cast<const void*>(std::bit_cast<std::uintptr_t>(address) + prefetch_distance));
}

}  // namespace ddp::detail

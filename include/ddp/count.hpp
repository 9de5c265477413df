#pragma once

#include <concepts>
#include <cstdint>
#include <type_traits>
#include <utility>

namespace ddp {
namespace detail {

template <class T>
concept Integer = (std::integral<T> && !std::same_as<T, bool>) ||
                  (std::is_enum_v<T> && std::convertible_to<T, std::int64_t>);

template <class T, class Stored>
concept Countable = Integer<T> || (std::floating_point<T> && std::floating_point<Stored>);

/// This namespace keeps argument-dependent lookup on a number from finding the library's functions.
namespace numbers {

/// A `Stored` that braces can initialise from any integer type without narrowing, so that
/// `{.count = ids.size()}` and `{.samples = matrix.cols()}` both compile.
template <class Stored>
class Quantity {
 public:
  constexpr Quantity() = default;

  // NOLINTBEGIN(google-explicit-constructor): converting is this type's whole purpose.
  template <Countable<Stored> T>
  constexpr Quantity(T value) : value_{static_cast<Stored>(value)} {}

  template <Countable<Stored> T>
  constexpr Quantity(Quantity<T> other) : Quantity{static_cast<T>(other)} {}

  constexpr operator Stored() const { return value_; }
  // NOLINTEND(google-explicit-constructor)

  constexpr Quantity& operator+=(Quantity other) { return *this = value_ + other.value_; }
  constexpr Quantity& operator-=(Quantity other) { return *this = value_ - other.value_; }
  constexpr Quantity& operator*=(Quantity other) { return *this = value_ * other.value_; }
  constexpr Quantity& operator/=(Quantity other) { return *this = value_ / other.value_; }
  constexpr Quantity& operator++() { return *this += 1; }
  constexpr Quantity& operator--() { return *this -= 1; }
  constexpr Quantity operator++(int) { return std::exchange(*this, value_ + 1); }
  constexpr Quantity operator--(int) { return std::exchange(*this, value_ - 1); }

 private:
  Stored value_{};
};

}  // namespace numbers

using numbers::Quantity;

}  // namespace detail

/// A count or a size. It takes any integer type, and reads back as a `std::int64_t`.
using Count = detail::Quantity<std::int64_t>;

/// A count that may be a fraction. It takes any number, and reads back as a `double`.
using FractionalCount = detail::Quantity<double>;

}  // namespace ddp

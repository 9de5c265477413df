#pragma once

#include <bit>
#include <concepts>
#include <cstddef>
#include <type_traits>

#include <doctest/doctest.h>

namespace test {

template <class T>
struct Exactly {
  template <std::same_as<T> U>
  operator U() const;  // NOLINT(*-explicit-constructor)
};

/// Checks an aggregate's first fields, one after the other. Users may initialise them by position,
/// so a new field can only follow them.
template <class T, class... Earlier>
  requires std::is_aggregate_v<T>
struct Fields {
  template <class Field>
  Fields<T, Earlier..., Field> next(std::type_identity_t<Field> T::* field) {
    // The offsets alone would miss a field that has been put into padding.
    static_assert(requires { T{Exactly<Earlier>{}..., Exactly<Field>{}}; });
    const auto offset = std::bit_cast<std::size_t>(field);  // As the Itanium ABI stores it.
    CHECK(offset == (end + alignof(Field) - 1) / alignof(Field) * alignof(Field));
    return {offset + sizeof(Field)};  // NOLINT(bugprone-sizeof-expression): it may be a pointer.
  }

  template <class Field>
  auto next(std::type_identity_t<Field> T::* field, const std::type_identity_t<Field>& initial) {
    const bool has_initial_value = T{}.*field == initial;
    CHECK(has_initial_value);
    return next<Field>(field);
  }

  std::size_t end = 0;
};

template <class T>
Fields<T> fields() {
  return {};
}

}  // namespace test

#pragma once

#include <concepts>
#include <type_traits>

#include <doctest/doctest.h>

namespace test {

template <class T>
struct Exactly {
  template <std::same_as<T> U>
  operator U() const;  // NOLINT(*-explicit-constructor)
};

/// Checks that an aggregate's first fields can be initialised by position, as programs do.
template <class T, class... Earlier>
  requires std::is_aggregate_v<T>
struct Fields {
  template <class Field>
  Fields<T, Earlier..., Field> next(std::type_identity_t<Field> T::* /*field*/) {
    static_assert(requires { T{Exactly<Earlier>{}..., Exactly<Field>{}}; });
    return {};
  }

  template <class Field>
  auto next(std::type_identity_t<Field> T::* field, const std::type_identity_t<Field>& initial) {
    const bool has_initial_value = T{}.*field == initial;
    CHECK(has_initial_value);
    return next<Field>(field);
  }
};

template <class T>
Fields<T> fields() {
  return {};
}

}  // namespace test

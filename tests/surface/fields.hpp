#pragma once

#include <bit>
#include <cstddef>
#include <type_traits>

#include <doctest/doctest.h>

namespace test {

/// Checks an aggregate's first fields, one after the other. Users may initialise them by position,
/// so a new field can only follow them.
template <class T>
  requires std::is_aggregate_v<T>
class Fields {
 public:
  template <class Field>
  Fields& next(std::type_identity_t<Field> T::* field) {
    const auto offset = std::bit_cast<std::size_t>(field);  // As the Itanium ABI stores it.
    CHECK(offset == (end_ + alignof(Field) - 1) / alignof(Field) * alignof(Field));
    end_ = offset + sizeof(Field);  // NOLINT(bugprone-sizeof-expression): a field may be a pointer.
    return *this;
  }

  template <class Field>
  Fields& next(std::type_identity_t<Field> T::* field, const std::type_identity_t<Field>& initial) {
    const bool has_initial_value = T{}.*field == initial;
    CHECK(has_initial_value);
    return next<Field>(field);
  }

 private:
  std::size_t end_ = 0;
};

template <class T>
Fields<T> fields() {
  return {};
}

}  // namespace test

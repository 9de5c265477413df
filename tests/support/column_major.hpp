#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "ddp/model/shape.hpp"
#include "ddp/model/storage.hpp"

namespace test {

/// A view of a matrix in Eigen's default order, on any device.
template <class T>
struct ColumnMajor {
  T* data;
  std::int64_t rows;
  std::int64_t columns;
};

/// The elements of a column-major matrix, row after row.
template <class T>
std::vector<T> by_rows(const std::vector<T>& by_columns, std::size_t rows) {
  const std::size_t columns = by_columns.size() / rows;
  std::vector<T> turned(by_columns.size());
  for (std::size_t i = 0; i < turned.size(); ++i)
    turned[i] = by_columns[i % columns * rows + i / columns];
  return turned;
}

}  // namespace test

template <class T>
struct ddp::detail::StorageTraits<test::ColumnMajor<T>> {
  static constexpr bool is_view = true;

  static Storage<T> describe(const test::ColumnMajor<T>& matrix) {
    return {matrix.data, {matrix.rows, matrix.columns}, Order::column_major};
  }
};

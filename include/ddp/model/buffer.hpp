#pragma once

#include "ddp/detail/meta.hpp"
#include "ddp/model/storage.hpp"

namespace ddp {
namespace detail {

template <class T>
struct Buffer {
  Storage<T> storage;
  bool is_constant = false;
};

template <class T>
inline constexpr bool is_buffer = is_a<T, Buffer>;

}  // namespace detail

/// Marks storage that belongs to the model but is not trained, such as running statistics:
/// `visit("mean", ddp::buffer(mean))`. After each step all ranks have rank 0's, and a step
/// that is skipped takes back what its closures wrote.
template <detail::LastingStorage S>
[[nodiscard]] auto buffer(S&& storage) {  // NOLINT(cppcoreguidelines-missing-std-forward)
  return detail::Buffer<detail::StoredElement<S>>{detail::storage_of(storage)};
}

/// Marks storage that no closure writes, such as frozen weights. Every rank starts with rank 0's,
/// and checkpoints hold it, but a step spends nothing on it.
template <detail::LastingStorage S>
[[nodiscard]] auto constant(S&& storage) {  // NOLINT(cppcoreguidelines-missing-std-forward)
  return detail::Buffer<detail::StoredElement<S>>{detail::storage_of(storage),
                                                  /*is_constant=*/true};
}

}  // namespace ddp

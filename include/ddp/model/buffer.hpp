#pragma once

#include "ddp/detail/meta.hpp"
#include "ddp/model/storage.hpp"

namespace ddp {
namespace detail {

template <class T>
struct Buffer {
  Storage<T> storage;
};

template <class T>
inline constexpr bool is_buffer = is_a<T, Buffer>;

}  // namespace detail

/// Marks storage that belongs to the model but is not trained, such as running statistics:
/// `visit("mean", ddp::buffer(mean))`. Every rank starts with rank 0's.
template <detail::LastingStorage S>
[[nodiscard]] auto buffer(S&& storage) {  // NOLINT(cppcoreguidelines-missing-std-forward)
  return detail::Buffer<detail::StoredElement<S>>{detail::storage_of(storage)};
}

}  // namespace ddp

#pragma once

#include <cstddef>
#include <cstring>
#include <memory>
#include <span>
#include <type_traits>

namespace ddp::detail {

template <class T>
concept Plain = std::is_trivially_copyable_v<T>;

template <Plain T>
std::span<const std::byte> bytes_of(const T& object) {
  return std::as_bytes(std::span{std::addressof(object), 1});
}

template <Plain T>
std::span<std::byte> writable_bytes_of(T& object) {
  return std::as_writable_bytes(std::span{std::addressof(object), 1});
}

/// Reinterprets `bytes`, which must hold `T`s.
template <class T>
std::span<T> view_as(std::span<std::byte> bytes) {
  return {reinterpret_cast<T*>(bytes.data()), bytes.size() / sizeof(T)};
}

/// Copies all of `from`, which may be empty, to `to`.
inline void copy_bytes(std::span<const std::byte> from, void* to) {
  if (!from.empty()) std::memcpy(to, from.data(), from.size());
}

/// Returns the `index`th `T` in `bytes`, which need not be aligned.
template <Plain T>
T read_as(std::span<const std::byte> bytes, std::size_t index = 0) {
  T object{};
  copy_bytes(bytes.subspan(index * sizeof(T), sizeof(T)), std::addressof(object));
  return object;
}

}  // namespace ddp::detail

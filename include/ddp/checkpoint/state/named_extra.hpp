#pragma once

#include <string>
#include <utility>

#include "ddp/detail/meta.hpp"

namespace ddp {

namespace detail {

/// `T` is a reference, or the type of a view that was passed as a temporary.
template <class T>
struct NamedExtra {
  std::string name;
  T state;  // NOLINT(cppcoreguidelines-avoid-const-or-ref-data-members)
};

}  // namespace detail

/// Gives an extra a name, by which a checkpoint knows it in place of its position. A load leaves it
/// as it is if the checkpoint is from before it was added. A name starts with a letter, and has no
/// dot.
template <class T>
[[nodiscard]] detail::NamedExtra<T> named(std::string name, T&& state) {
  return {std::move(name), std::forward<T>(state)};
}

}  // namespace ddp

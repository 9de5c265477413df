#pragma once

#include <utility>

#include "ddp/detail/meta.hpp"

namespace ddp {

namespace detail {

/// `T` is a reference, or the type of a view that was passed as a temporary.
template <class T>
struct PerRank {
  T state;  // NOLINT(cppcoreguidelines-avoid-const-or-ref-data-members)
};

template <class T>
inline constexpr bool is_per_rank = is_a<T, PerRank>;

}  // namespace detail

/// Marks state that differs between the ranks, so that a checkpoint keeps each one's. It can be
/// loaded only on as many ranks as saved it.
template <class T>
[[nodiscard]] detail::PerRank<T> per_rank(T&& state) {
  return {std::forward<T>(state)};
}

}  // namespace ddp

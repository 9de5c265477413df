/// What `save` and `load` take beside the directory.
#pragma once

#include <ranges>
#include <tuple>
#include <type_traits>
#include <utility>

#include "ddp/checkpoint/state/per_rank.hpp"
#include "ddp/checkpoint/state/scope.hpp"
#include "ddp/checkpoint/state/state_visitor.hpp"
#include "ddp/detail/text.hpp"
#include "ddp/model/buffer.hpp"
#include "ddp/model/storage.hpp"

namespace ddp::detail {

/// `T`, as deduced for a forwarding reference, refers to something that outlives the call.
template <class T>
inline constexpr bool is_lasting =
    std::is_lvalue_reference_v<T> || std::is_pointer_v<T> || is_buffer<T> || LastingStorage<T> ||
    std::ranges::borrowed_range<T> || HasMemberState<T> || HasFreeState<T>;
template <class T>
inline constexpr bool is_lasting<PerRank<T>> = is_lasting<T>;

template <class... Extras>
void require_lasting() {
  static_assert(
      (is_lasting<Extras> && ...),
      "ddp: a checkpoint cannot load into a temporary. Pass a variable, or a view of one.");
}

/// A function that emits a trainer, and then its extras under their numbers. It keeps references to
/// those that are named, and copies of temporary views.
template <class... Extras>
auto with_extras(auto& trainer, Extras&&... extras) {
  // NOLINTNEXTLINE(misc-const-correctness): its copy is written through.
  std::tuple<Extras...> kept{std::forward<Extras>(extras)...};
  return [&trainer, kept](const Scope& scope) mutable {
    StateAccess::emit(trainer, scope);
    [[maybe_unused]] int number = 0;
    std::apply([&](auto&... extra) { (visitor_in(scope)(concat(number++), extra), ...); }, kept);
  };
}

}  // namespace ddp::detail

#pragma once

#include <algorithm>
#include <ranges>
#include <string>
#include <tuple>
#include <type_traits>
#include <utility>
#include <vector>

#include "ddp/checkpoint/state/per_rank.hpp"
#include "ddp/checkpoint/state/scope.hpp"
#include "ddp/checkpoint/state/state_visitor.hpp"
#include "ddp/detail/meta.hpp"
#include "ddp/detail/quoted.hpp"
#include "ddp/detail/text.hpp"
#include "ddp/error.hpp"
#include "ddp/model/storage.hpp"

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

/// What `save` and `load` take beside the directory.

namespace ddp::detail {

/// `T`, as deduced for a forwarding reference, refers to something that outlives the call.
template <class T>
inline constexpr bool is_lasting =
    std::is_lvalue_reference_v<T> || std::is_pointer_v<T> || is_buffer<T> || LastingStorage<T> ||
    std::ranges::borrowed_range<T> || HasMemberState<T> || HasFreeState<T>;
template <class T>
inline constexpr bool is_lasting<PerRank<T>> = is_lasting<T>;

template <class T>
inline constexpr bool is_lasting<NamedExtra<T>> = is_lasting<T>;

template <class... Extras>
void require_lasting() {
  static_assert(
      (is_lasting<Extras> && ...),
      "ddp: a checkpoint cannot load into a temporary. Pass a variable, or a view of one.");
}

inline bool is_position(std::string_view name) {
  return name.front() >= '0' && name.front() <= '9';
}

/// The names under which a checkpoint keeps some extras. Those without one are numbered.
class ExtraNames {
 public:
  template <class... Extras>
  static std::vector<std::string> of(const Extras&... extras) {
    ExtraNames all;  // NOLINT(misc-const-correctness): there may be no extras.
    (all.add(extras), ...);
    return all.names_;
  }

 private:
  void add(const auto& /*extra*/) { names_.push_back(concat(unnamed_++)); }

  template <class T>
  void add(const NamedExtra<T>& extra) {
    const std::string& name = extra.name;
    if (name.empty() || is_position(name) || name.find_first_of(".@") != std::string::npos)
      throw_error("an extra cannot be named ", Quoted{name},
                  "; start with a letter, and use no '.' or '@'");
    if (std::find(names_.begin(), names_.end(), name) != names_.end())
      throw_error("two extras are named ", Quoted{name});
    names_.push_back(name);
  }

  std::vector<std::string> names_;
  int unnamed_ = 0;
};

template <class T>
void emit_extra(const Scope& scope, const std::string& name, T& extra) {
  if constexpr (is_a<T, NamedExtra>) {
    if (!scope.lacks_extra(name)) visitor_in(scope)(name, extra.state);
  } else {
    visitor_in(scope)(name, extra);
  }
}

/// A function that emits a trainer, and then its extras under their names. It keeps references to
/// those that are variables, and copies of temporary views.
template <class... Extras>
auto with_extras(auto& trainer, const std::vector<std::string>& names, Extras&&... extras) {
  // NOLINTNEXTLINE(misc-const-correctness): its copy is written through.
  std::tuple<Extras...> kept{std::forward<Extras>(extras)...};
  return [&trainer, names, kept](const Scope& scope) mutable {
    StateAccess::emit(trainer, scope);
    [[maybe_unused]] auto name = names.begin();
    std::apply([&](auto&... extra) { (emit_extra(scope, *name++, extra), ...); }, kept);
  };
}

}  // namespace ddp::detail

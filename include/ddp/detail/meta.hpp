#pragma once

#include <concepts>
#include <string_view>

namespace ddp::detail {

/// Makes a `static_assert` fire only in the branch of an `if constexpr` that is taken.
template <class...>
inline constexpr bool never = false;

template <class T, class... Candidates>
concept OneOf = (std::same_as<T, Candidates> || ...);

template <class T, class... Candidates>
inline constexpr int count_of = (int{std::same_as<T, Candidates>} + ... + 0);

template <class T, template <class> class Template>
inline constexpr bool is_a = false;
template <class T, template <class> class Template>
inline constexpr bool is_a<Template<T>, Template> = true;

template <class...>
struct TypeList {};

/// Returns the name of `T` as the compiler spells it, without run-time type information.
template <class T>
constexpr auto type_name() {
  std::string_view name = static_cast<const char*>(__PRETTY_FUNCTION__);  // "... T = <name>]"
  name.remove_prefix(name.find("T = ") + 4);
  name.remove_suffix(1);
  return name;
}

}  // namespace ddp::detail

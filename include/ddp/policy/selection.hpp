#pragma once

#include <concepts>
#include <type_traits>
#include <utility>

#include "ddp/detail/meta.hpp"
#include "ddp/policy/role.hpp"
#include "ddp/world/world.hpp"

namespace ddp::detail {

template <class Policy>
concept HasKnownRole = requires { Requirements<typename Policy::Role, Policy>::is_met; };

template <class Policy, class Role>
concept Fills = HasRole<Policy, Role> && Requirements<Role, Policy>::is_met;

/// Finds the first of `Policies` that fills `Role`. It skips one that does not meet the role's
/// requirements, so that the rest of the trainer compiles and `assert_policies` gives the only
/// error.
template <class Role, class... Policies>
struct Select;

template <class Role, class First, class... Rest>
struct Select<Role, First, Rest...>
    : std::conditional_t<Fills<First, Role>, std::type_identity<First>, Select<Role, Rest...>> {};

/// Adds to `Found` each of `Policies` that fills `Role`, once.
template <class Role, class Found, class... Policies>
struct SelectAll : std::type_identity<Found> {};

template <class Role, class... Found, class First, class... Rest>
struct SelectAll<Role, TypeList<Found...>, First, Rest...>
    : SelectAll<Role,
                std::conditional_t<Fills<First, Role> && !OneOf<First, Found...>,
                                   TypeList<Found..., First>, TypeList<Found...>>,
                Rest...> {};

template <class Policy, class... Others>
void assert_policy() {
  if constexpr (!HasKnownRole<Policy>) {
    static_assert(never<Policy>,
                  "ddp: this type is not a policy. Pass a shipped one such as ddp::AdamW, or give "
                  "yours a role: `using Role = ddp::role::Optimizer;`.");
  } else if constexpr (HasRole<Policy, role::Observer> && OneOf<Policy, Others...>) {
    static_assert(never<Policy>, "ddp: two observers have the same type. Remove one of them.");
  } else if constexpr (!HasRole<Policy, role::Observer> &&
                       (HasRole<Others, typename Policy::Role> || ...)) {
    static_assert(never<Policy>, "ddp: two policies have the same role. Remove one of them.");
  } else if constexpr (!Fills<Policy, typename Policy::Role>) {
    Requirements<typename Policy::Role, Policy>::explain();
  }
}

inline void assert_policies(TypeList<> /*none*/) {}

template <class First, class... Rest>
void assert_policies(TypeList<First, Rest...> /*policies*/) {
  assert_policy<First, Rest...>();
  assert_policies(TypeList<Rest...>{});
}

/// Checks that each value given to a trainer is for a default or for one of the `Listed` policies.
template <class... Given, class... Chosen, class... Listed>
void check_values(TypeList<Chosen...> /*chosen*/, TypeList<Listed...> /*listed*/) {
  if constexpr (!std::same_as<TypeList<Given...>, TypeList<Listed...>> &&
                ((count_of<Given, Given...> > 1) || ...)) {
    static_assert(never<Given...>, "ddp: the trainer was given two values for one policy.");
  } else if constexpr (!(OneOf<Given, Chosen..., Listed...> && ...)) {
    static_assert(never<Given...>,
                  "ddp: the trainer was given a value for a policy that its type does not list. "
                  "Add that policy to Trainer<Model, ...>, or let the type be deduced.");
  }
}

/// Returns the first argument that is a `Policy`. A `std::tuple` would be far slower to compile.
template <class Policy, class First, class... Rest>
auto& first_of(First& first, Rest&... rest) {
  if constexpr (std::same_as<std::remove_const_t<First>, Policy>) {
    return first;
  } else {
    return first_of<Policy>(rest...);
  }
}

/// Returns the given value of type `Policy`, or else constructs one from the world or by default.
/// `Given` is as deduced for forwarding references, so a temporary is moved and a named value
/// copied.
template <class Policy, class... Given>
Policy take_policy(World& world, Given&... given) {
  if constexpr (count_of<Policy, Given...> == 1) {
    return std::move(first_of<Policy>(given...));
  } else if constexpr (count_of<Policy, std::remove_cvref_t<Given>...> == 1) {
    if constexpr (std::copy_constructible<Policy>) {
      return std::as_const(first_of<Policy>(given...));
    } else {
      static_assert(never<Policy>,
                    "ddp: a trainer owns its policies, and this one cannot be copied. Pass a "
                    "temporary, or use std::move.");
      __builtin_unreachable();
    }
  } else if constexpr (std::constructible_from<Policy, World&>) {
    return Policy(world);
  } else if constexpr (std::default_initializable<Policy>) {
    return Policy{};
  } else {
    static_assert(never<Policy>,
                  "ddp: this policy has no default. Pass a value of it to the trainer.");
    __builtin_unreachable();
  }
}

}  // namespace ddp::detail

#pragma once

#include <array>
#include <concepts>
#include <cstddef>
#include <cstdint>
#include <string_view>
#include <tuple>
#include <utility>

#include "ddp/detail/annotations.hpp"
#include "ddp/detail/meta.hpp"
#include "ddp/device/cpu/simd/pack.hpp"
#include "ddp/device/cpu/simd/portable.hpp"
#include "ddp/device/rule.hpp"
#include "ddp/policy/role.hpp"

namespace ddp {

/// What an optimizer is told of the coming update, for one group of parameters.
struct UpdateContext {
  /// The number of this update, from 1.
  std::int64_t step = 1;
  /// The optimizer's `lr`, times the schedule's factor and the parameters' `lr_scale`.
  double lr = 0;
  /// Whether weight decay applies to these parameters.
  bool weight_decay = true;
};

namespace detail {

template <class P>
using CoefficientsOf = decltype(std::declval<const P&>().coefficients(UpdateContext{}));

template <class P>
using RuleOf = Rule<P, P::state_names.size(), std::tuple_size_v<CoefficientsOf<P>>>;

template <class P>
concept HasRate = requires(const P& optimizer) {
  { optimizer.lr } -> std::convertible_to<double>;
};

template <class P>
concept HasStateNames = requires {
  std::array<char, P::state_names.size()>{};
  { P::state_names[0] } -> std::convertible_to<std::string_view>;
};

template <class P>
concept HasCoefficients =
    std::same_as<CoefficientsOf<P>,
                 std::array<double, std::tuple_size<CoefficientsOf<P>>::value>> &&
    (std::tuple_size_v<CoefficientsOf<P>> > 0);

template <class P>
concept HasRule = requires(typename RuleOf<P>::template ElementOf<Pack<float, Portable>>& element) {
  P::update(element);
};

}  // namespace detail

/// An element-wise rule. Once a step, on the host, `coefficients` turns the hyperparameters into a
/// few numbers; then the library applies `update` to every `Element`.
template <class P>
concept Optimizer = detail::HasRole<P, role::Optimizer> && detail::HasRate<P> &&
                    detail::HasStateNames<P> && detail::HasCoefficients<P> && detail::HasRule<P>;

template <>
struct detail::Requirements<role::Optimizer> {
  template <class P>
  static constexpr bool is_met = Optimizer<P>;

  template <class P>
  static void explain() {
    if constexpr (!HasRate<P>) {
      static_assert(never<P>, "ddp: an optimizer needs a member `double lr`.");
    } else if constexpr (!HasStateNames<P>) {
      static_assert(never<P>,
                    "ddp: an optimizer needs `static constexpr std::array<std::string_view, N> "
                    "state_names`, with a name for each of the N numbers it keeps for an element.");
    } else if constexpr (!HasCoefficients<P>) {
      static_assert(never<P>,
                    "ddp: an optimizer needs `std::array<double, N> coefficients(const "
                    "ddp::UpdateContext&) const`, with N of at least 1.");
    } else {
      static_assert(never<P>,
                    "ddp: an optimizer needs `DDP_RULE static void update(auto& element)`.");
    }
  }
};

}  // namespace ddp

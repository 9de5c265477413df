#pragma once

#include <array>
#include <concepts>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string_view>
#include <type_traits>
#include <utility>

#include "ddp/detail/annotations.hpp"
#include "ddp/detail/meta.hpp"
#include "ddp/detail/numeric.hpp"
#include "ddp/device/cpu/simd/pack.hpp"
#include "ddp/device/cpu/simd/portable.hpp"
#include "ddp/device/rule.hpp"
#include "ddp/error.hpp"
#include "ddp/model/shape.hpp"
#include "ddp/policy/role.hpp"
#include "ddp/policy/stream.hpp"

namespace ddp {

/// What a `TensorOptimizer` reads and writes for one parameter. The arrays are on its device, and
/// all have the same `order`. `T` is `double` under `Fp64`, and `float` otherwise.
template <class T, std::size_t States, std::size_t Coefficients>
struct WholeTensor {
  using Number = T;

  std::string_view name;
  Shape shape;
  Order order = Order::row_major;
  /// For a 16-bit parameter, these are its master weights.
  std::span<T> value;
  /// The clipped mean gradient. The optimizer may overwrite it.
  std::span<T> grad;
  /// The arrays follow the optimizer's `state_names`, and are zero before the first update.
  std::array<std::span<T>, States> state{};
  /// What the optimizer's `coefficients` returned for this step and this parameter.
  std::array<double, Coefficients> coefficients{};
  /// On CUDA, the optimizer enqueues its work on this stream.
  Stream stream{};
};

/// What an optimizer is told about the coming update of one group of parameters.
struct UpdateContext {
  /// The number of this update, from 1. Those in which the parameters were unused do not count.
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

template <class P, class T>
using WholeTensorOf = WholeTensor<T, RuleOf<P>::states, RuleOf<P>::coefficients>;

template <class P, class T>
concept UpdatesTensorsOf =
    requires(P& optimizer, WholeTensorOf<P, T>& tensor) { optimizer.update_tensor(tensor); };

template <class P>
concept HasOptimizerBasics =
    HasRole<P, role::Optimizer> && HasRate<P> && HasStateNames<P> && HasCoefficients<P>;

}  // namespace detail

/// An optimizer with an element-wise rule. Once a step, on the host, `coefficients` turns the
/// hyperparameters into a few numbers. The library then applies `update` to every `Element`.
template <class P>
concept ElementwiseOptimizer = detail::HasOptimizerBasics<P> && detail::HasRule<P>;

/// An optimizer in whose update the elements depend on each other. After `coefficients`, its
/// `update_tensor` is given each `WholeTensor` in the memory of its `Device`. Equal inputs must
/// give equal bits on every rank.
template <class P>
concept TensorOptimizer = detail::HasOptimizerBasics<P> && !detail::HasRule<P> &&
                          requires { typename P::Device; } && detail::UpdatesTensorsOf<P, float>;

/// Updates the values from the mean gradient, element by element or a tensor at a time.
template <class P>
concept Optimizer = ElementwiseOptimizer<P> || TensorOptimizer<P>;

namespace detail {

/// A framework's own optimizer. Its `update_tensor` only collects the gradients, and it then
/// applies them all at once, with its rates multiplied by the schedule's factor.
template <class P>
concept FrameworkOptimizer = TensorOptimizer<P> && requires(P& optimizer, double factor) {
  optimizer.apply_gradients(factor);
};

inline void require_non_negative(std::string_view name, double value) {
  if (!is_non_negative(value)) throw_error(name, " must be finite and at least 0, not ", value);
}

inline void require_fraction(std::string_view name, double value) {
  if (!is_non_negative(value) || value >= 1) {
    throw_error(name, " must be at least 0 and below 1, not ", value);
  }
}

/// Returns the gradient plus `decay` times the value. Without decay, an infinite value adds no NaN.
DDP_RULE auto decayed_grad(const auto& element, const auto& decay) {
  return select(decay > 0, element.grad + decay * element.value, element.grad);
}

/// The rule that the fused kernel runs for a `TensorOptimizer`. It writes out the mean gradient.
struct MeanGradient {
  DDP_RULE static void update(auto& element) { element.value = element.grad; }
};

using MeanGradientRule = Rule<MeanGradient, 0, 1>;

template <Optimizer O>
using KernelRuleOf = std::conditional_t<TensorOptimizer<O>, MeanGradientRule, RuleOf<O>>;

/// Runs a `TensorOptimizer` for a trainer on `Device`. An optimizer that serves a second device
/// specialises it, and may keep what it needs in the trainer's `workspace`.
template <class O, class Device>
struct TensorUpdateOn {
  static constexpr bool is_possible = std::same_as<typename O::Device, Device>;

  static void prepare(std::shared_ptr<void>& /*workspace*/) {}
  static void run(O& optimizer, auto& tensor, void* /*workspace*/) {
    optimizer.update_tensor(tensor);
  }
};

template <Optimizer O, class Device>
void check_same_device() {
  if constexpr (TensorOptimizer<O>) {
    static_assert(TensorUpdateOn<O, Device>::is_possible,
                  "ddp: an optimizer with update_tensor must have the communicator's Device. On "
                  "CUDA, ddp::Muon needs cuBLAS's headers.");
  }
}

}  // namespace detail

template <class P>
struct detail::Requirements<role::Optimizer, P> {
  static constexpr bool is_met = Optimizer<P>;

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
    } else if constexpr (UpdatesTensorsOf<P, float>) {
      static_assert(never<P>,
                    "ddp: an optimizer with update_tensor says where it computes: `using Device = "
                    "ddp::Cpu;`.");
    } else {
      static_assert(never<P>,
                    "ddp: an optimizer needs `DDP_RULE static void update(auto& element)`, or "
                    "`void update_tensor(auto& tensor)`.");
    }
  }
};

}  // namespace ddp

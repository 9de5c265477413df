/// What a summation policy means on the host: for the losses, and for the gradients' unit.
#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <concepts>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "ddp/checkpoint/state_dict.hpp"
#include "ddp/detail/bytes.hpp"
#include "ddp/detail/text.hpp"
#include "ddp/device/fixed_point.hpp"
#include "ddp/error.hpp"
#include "ddp/model/parameter_table.hpp"
#include "ddp/policy/summation.hpp"
#include "ddp/step/loss.hpp"
#include "ddp/world/call.hpp"
#include "ddp/world/collective_error.hpp"
#include "ddp/world/control_plane.hpp"
#include "ddp/world/world.hpp"

namespace ddp::detail {

inline constexpr int default_exponent = -28;

inline constexpr const char* exponent_entry = "fixed_point_exponent";

template <Summation S>
class Summing;

template <>
class Summing<Fastest> {
 public:
  /// What gradients of a precision with this wire travel as.
  template <class Wire>
  using WireFor = Wire;

  explicit Summing(Fastest /*policy*/) {}

  static void validate() {}
  [[nodiscard]] static std::string describe() { return {}; }

  /// The reduced gradient is the true sum times this.
  [[nodiscard]] static double gradient_scale(double loss_scale) { return loss_scale; }

  void add(const Loss& loss) {
    own_.sum += loss.sum;
    own_.count += loss.count;
  }

  /// This rank's part of the step's loss. The next step starts with none.
  Loss take_share(World& /*world*/, const Call& /*call*/) { return std::exchange(own_, {}); }

  /// It passes over the exponent in a checkpoint that `Reproducible` wrote.
  static void emit(const Scope& scope) {
    if (!scope.is_saving()) static_cast<void>(scope.save_or_load_optional(exponent_entry, 0));
  }

 private:
  Loss own_;
};

template <>
class Summing<Reproducible> {
 public:
  template <class Wire>
  using WireFor = Fixed;

  explicit Summing(const Reproducible& policy)
      : exponent_{policy.exponent.value_or(default_exponent)},
        is_chosen_{policy.exponent.has_value()} {}

  void validate() const { validate(exponent_); }
  [[nodiscard]] std::string describe() const {
    return concat("a fixed-point exponent of ", exponent_, is_chosen_ ? "\n" : " by default\n");
  }

  [[nodiscard]] double gradient_scale(double /*loss_scale*/) const {
    return std::ldexp(1.0, -static_cast<int>(exponent_));
  }

  void add(const Loss& loss) { terms_.push_back(std::bit_cast<Term>(loss)); }

  /// Collective. Rank 0 speaks for all the step's closures, which it adds in the order of their
  /// bits.
  Loss take_share(World& world, const Call& call) {
    const auto all = control_plane_of(world).join(call, std::as_bytes(std::span{terms_}));
    terms_.resize(all.size() / sizeof(Term));
    if (std::ssize(terms_) > max_terms) {
      throw CommonError{concat("ddp::Reproducible adds at most ", max_terms,
                               " micro-batches in a step, but this one has ", terms_.size())};
    }
    Loss total;
    if (world.rank() == 0) {
      copy_bytes(all.first(std::span{terms_}.size_bytes()), terms_.data());
      std::sort(terms_.begin(), terms_.end());
      for (const Term& term : terms_) {
        total.sum += std::bit_cast<Loss>(term).sum;
        total.count += std::bit_cast<Loss>(term).count;
      }
    }
    terms_.clear();
    return total;
  }

  /// Collective. `culprit` names a tensor that was out of range on this rank, or is null.
  void require_in_range(World& world, const Call& call, const std::string* culprit) const {
    const double limit = std::ldexp(1.0, static_cast<int>(exponent_ + term_bits));
    agree_on_error(world, call,
                   culprit == nullptr
                       ? std::string{}
                       : concat("a gradient of ", Quoted{*culprit}, " on ",
                                supervisor_of(world).name(), " is beyond ", limit,
                                ", the range of ddp::Reproducible{.exponent = ", exponent_,
                                "}; unless training has diverged, raise the exponent"));
  }

  /// Collective. `nonzero` is as `GradientCheck::nonzero_gradients` gives it.
  void require_resolved(World& world, const Call& call, std::span<const std::uint8_t> nonzero,
                        std::span<const TensorInfo> tensors) const {
    const auto either = [](Bytes& total, int /*rank*/, std::span<const std::byte> part) {
      for (std::size_t i = 0; i < total.size(); ++i) total[i] |= part[i];
    };
    const auto all = control_plane_of(world).combine(call, std::as_bytes(nonzero), either);
    const auto lost = std::find(all.begin(), all.end(), std::byte{1});
    if (lost == all.end()) return;
    throw CommonError{concat("all of the gradient of ",
                             Quoted{tensors[static_cast<std::size_t>(lost - all.begin())].name},
                             " rounds to 0, since ddp::Reproducible{.exponent = ", exponent_,
                             "} resolves only ", std::ldexp(1.0, static_cast<int>(exponent_)),
                             "; lower the exponent, or do not train a tensor whose true gradient "
                             "is 0, such as the bias of attention's keys")};
  }

  void emit(const Scope& scope) {
    const std::int64_t saved = scope.save_or_load_optional(exponent_entry, exponent_);
    validate(saved);
    if (scope.is_loading() && !is_chosen_) exponent_ = saved;
  }

 private:
  using Term = std::array<std::uint64_t, 2>;

  /// Within these, the factor that turns a sum back into a mean is a normal `float`.
  static void validate(std::int64_t exponent) {
    if (exponent < -64 || exponent > 16)
      throw_error("the exponent of ddp::Reproducible must be from -64 to 16, not ", exponent);
  }

  std::int64_t exponent_;
  bool is_chosen_;
  std::vector<Term> terms_;
};

}  // namespace ddp::detail

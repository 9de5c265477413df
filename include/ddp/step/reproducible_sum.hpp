#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "ddp/checkpoint/state_dict.hpp"
#include "ddp/detail/bytes.hpp"
#include "ddp/detail/quoted.hpp"
#include "ddp/detail/text.hpp"
#include "ddp/device/fixed_point.hpp"
#include "ddp/error.hpp"
#include "ddp/model/parameter_table.hpp"
#include "ddp/policy/summation.hpp"
#include "ddp/step/loss.hpp"
#include "ddp/world/collective_error.hpp"
#include "ddp/world/control_plane.hpp"

namespace ddp::detail {

/// The host's part of `Reproducible`: the exponent of the gradients' unit, and a sum of the losses
/// that does not depend on which rank ran which closure.
class ReproducibleSum {
 public:
  static constexpr int default_exponent = -28;
  static constexpr const char* exponent_entry = "fixed_point_exponent";

  explicit ReproducibleSum(const Reproducible& policy)
      : exponent_{policy.exponent.value_or(default_exponent)},
        is_chosen_{policy.exponent.has_value()} {}

  void validate() const { validate(exponent_); }
  [[nodiscard]] std::string describe() const {
    return concat("a fixed-point exponent of ", exponent_, is_chosen_ ? "\n" : " by default\n");
  }

  [[nodiscard]] double gradient_scale() const {
    return std::ldexp(1.0, -static_cast<int>(exponent_));
  }

  void add(const Loss& loss) { terms_.push_back(std::bit_cast<Term>(loss)); }

  /// The terms still count toward the limit, since partial gradients are summed over them too.
  void forget_losses() { std::fill(terms_.begin(), terms_.end(), Term{}); }

  /// Collective. Returns the loss of all the step's closures on rank 0, and none on the other
  /// ranks. The losses are added in the order of their bits.
  Loss take_loss(World& world, const Call& call) {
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

  /// Collective. Throws if any rank names a tensor that was out of range. `tensor` may be null.
  void require_in_range(World& world, const Call& call, const std::string* tensor) const {
    const double limit = std::ldexp(1.0, static_cast<int>(exponent_ + term_bits));
    agree_on_error(world, call,
                   tensor == nullptr
                       ? std::string{}
                       : concat("a gradient of ", Quoted{*tensor}, " on ",
                                supervisor_of(world).name(), " is beyond ", limit,
                                ", the range of ddp::Reproducible{.exponent = ", exponent_,
                                "}; unless training has diverged, raise the exponent"));
  }

  /// Collective. Throws if a gradient has rounded to zero as a whole. `nonzero` is as
  /// `GradientCheck::nonzero_gradients` returns it.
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

  /// Within these limits, the factor that turns a sum back into a mean is a normal `float`.
  static void validate(std::int64_t exponent) {
    if (exponent < -64 || exponent > 16)
      throw_error("the exponent of ddp::Reproducible must be from -64 to 16, not ", exponent);
  }

  std::int64_t exponent_;
  bool is_chosen_;
  std::vector<Term> terms_;
};

}  // namespace ddp::detail

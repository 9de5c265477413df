#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <optional>
#include <string>

#include "ddp/detail/numeric.hpp"
#include "ddp/detail/text.hpp"
#include "ddp/device/decision.hpp"
#include "ddp/error.hpp"
#include "ddp/policy/precision.hpp"

namespace ddp::detail {

/// Follows a precision's `LossScaling`. All ranks have the same decisions, and so the same scale.
class LossScale {
 public:
  explicit LossScale(const std::optional<LossScaling>& rule)
      : rule_{rule.value_or(LossScaling{})},
        is_dynamic_{rule.has_value()},
        scale_{rule_.initial_scale} {}

  void validate() const {
    int exponent = 0;
    if (!is_finite(scale_) || std::frexp(scale_, &exponent) != 0.5 || scale_ < 1 / limit ||
        scale_ > limit) {
      throw_error("the initial loss scale must be a power of two from 2^-64 to 2^64, not ", scale_);
    }
    if (rule_.growth_interval < 0)
      throw_error("the loss scale's growth interval cannot be ", rule_.growth_interval);
  }

  [[nodiscard]] std::string describe() const {
    return concat("a loss scale of ", scale_, " with a growth interval of ", rule_.growth_interval,
                  "\n");
  }

  [[nodiscard]] bool is_dynamic() const { return is_dynamic_; }
  [[nodiscard]] float value() const { return static_cast<float>(scale_); }

  /// Adapts the scale after a step. A step without samples leaves it alone.
  void follow(const Decision& decision) {
    if (!is_dynamic_) return;
    if (!is_finite(decision.grad_norm)) {
      set(scale_ / 2);
    } else if (decision.update && ++clean_steps_ >= rule_.growth_interval &&
               rule_.growth_interval > 0) {
      set(scale_ * 2);
    }
  }

  /// A checkpoint has a scale of 0 if there is none, so that its entries are the same under every
  /// precision.
  void visit_state(auto&& visit) {
    double scale = is_dynamic_ ? scale_ : 0;
    visit("loss_scale", scale);
    visit("clean_steps", clean_steps_);
    if (!visit.is_loading() || !is_dynamic_ || scale == 0) return;
    scale_ = scale;
    validate();
  }

 private:
  static constexpr double limit = 0x1p64;

  void set(double scale) {
    scale_ = std::clamp(scale, 1 / limit, limit);
    clean_steps_ = 0;
  }

  LossScaling rule_;
  bool is_dynamic_;
  double scale_;
  std::int64_t clean_steps_ = 0;
};

}  // namespace ddp::detail

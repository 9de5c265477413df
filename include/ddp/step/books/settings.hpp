#pragma once

#include <array>
#include <cstddef>
#include <optional>
#include <string_view>
#include <type_traits>

#include "ddp/checkpoint/state_dict.hpp"
#include "ddp/detail/text.hpp"

namespace ddp::detail {

/// An optimizer's hyperparameters in a checkpoint, as far as they have PyTorch's names.
///
/// One that the program changed on its way, as on a plateau, comes back with a load. But a trainer
/// that was built with another value than the one that saved keeps its own: someone has asked for
/// it.
class Settings {
 public:
  explicit Settings(auto& optimizer) {
    for_each(optimizer, [&](std::size_t index, auto& field) {
      initial_.at(index) = static_cast<double>(field);
    });
  }

  void emit(const Scope& scope, auto& optimizer) const {
    Values now{};
    for_each(optimizer,
             [&](std::size_t index, auto& field) { now.at(index) = static_cast<double>(field); });
    const Values restored = exchange(scope, now);
    for_each(optimizer, [&]<class T>(std::size_t index, T& field) {
      if constexpr (!std::is_const_v<T>) {
        if (const std::optional<double> value = restored.at(index)) field = static_cast<T>(*value);
      }
    });
  }

 private:
  static constexpr std::array names{"lr",           "beta1",    "beta2",   "eps",
                                    "weight_decay", "momentum", "nesterov"};
  using Values = std::array<std::optional<double>, names.size()>;

  template <class O>
  static void for_each(O& optimizer, const auto& use) {
    const auto use_number = [&]<class T>(std::size_t index, T& field) {
      if constexpr (std::is_convertible_v<T, double> && std::is_constructible_v<T, double>)
        use(index, field);
    };
    use_number(0, optimizer.lr);
    if constexpr (requires { use_number(1, optimizer.beta1); }) use_number(1, optimizer.beta1);
    if constexpr (requires { use_number(2, optimizer.beta2); }) use_number(2, optimizer.beta2);
    if constexpr (requires { use_number(3, optimizer.eps); }) use_number(3, optimizer.eps);
    if constexpr (requires { use_number(4, optimizer.weight_decay); })
      use_number(4, optimizer.weight_decay);
    if constexpr (requires { use_number(5, optimizer.momentum); })
      use_number(5, optimizer.momentum);
    if constexpr (requires { use_number(6, optimizer.nesterov); })
      use_number(6, optimizer.nesterov);
  }

  /// Saves `now`, or returns what a load brings back. A load passes over what the optimizer lacks.
  [[nodiscard]] Values exchange(const Scope& scope, const Values& now) const {
    Values restored{};
    for (std::size_t i = 0; i < names.size(); ++i) {
      if (scope.is_saving() && !now.at(i)) continue;
      const auto initial = scope.save_or_load_optional_real(concat("initial_", names.at(i)),
                                                            initial_.at(i).value_or(0));
      const auto value = scope.save_or_load_optional_real(names.at(i), now.at(i).value_or(0));
      if (scope.is_loading() && initial == initial_.at(i)) restored.at(i) = value;
    }
    return restored;
  }

  Values initial_{};
};

}  // namespace ddp::detail

#pragma once

#include <chrono>
#include <cstdint>
#include <optional>
#include <span>
#include <string_view>
#include <vector>

#include "ddp/detail/function_ref.hpp"
#include "ddp/policy/observer/step_event.hpp"
#include "ddp/step/step_report.hpp"
#include "ddp/world/world.hpp"

namespace ddp {

/// Where one rank's time went, from the end of a step to the end of the next.
struct StepTimes {
  /// Outside the trainer: loading data, logging, evaluating.
  std::chrono::duration<double> outside{};
  /// In closures, and on CUDA until the GPU has caught up with them.
  std::chrono::duration<double> compute{};
  /// For other ranks and the network, in any call. On CUDA the update's kernels count here too.
  std::chrono::duration<double> waiting{};
  /// The norm and the optimizer.
  std::chrono::duration<double> update{};

  [[nodiscard]] std::chrono::duration<double> total() const {
    return outside + compute + waiting + update;
  }
};

/// What an observer may ask for before a step. Each costs a little time, and only when asked for.
struct StepNeeds {
  bool first_gradient = false;
  bool events = false;

  StepNeeds& operator|=(const StepNeeds& other) {
    first_gradient = first_gradient || other.first_gradient;
    events = events || other.events;
    return *this;
  }
};

/// The gradient of one rank's first closure in a step.
struct FirstGradient {
  /// 0 if the rank had no data.
  double count = 0;
  /// Of the mean over that count.
  double norm = 0;
};

struct TensorChecksum {
  std::string_view name;
  std::uint32_t crc32c = 0;
};

namespace detail {
inline constexpr auto call_at_once = [](FunctionRef<void()> function) { function(); };
}  // namespace detail

/// What an observer is told after each step. It is valid during that call.
struct FinishedStep {  // NOLINT(cppcoreguidelines-pro-type-member-init): only a trainer makes one.
  World& world;        // NOLINT(cppcoreguidelines-avoid-const-or-ref-data-members)
  /// The trainer's `steps()`, which counts this one if it updated.
  std::int64_t steps;
  StepReport report;
  /// This rank's.
  StepTimes times;
  /// Reads this rank's copy of every parameter. Under `Zero3` there are no copies, and it gives
  /// none.
  detail::FunctionRef<std::vector<TensorChecksum>()> checksums;
  /// Collective. Runs a function while the values exist, as the trainer's `with_values` does.
  detail::FunctionRef<void(detail::FunctionRef<void()>)> with_values = detail::call_at_once;

  /// These are this rank's, and are empty unless one of its observers has asked for them.
  std::optional<FirstGradient> first_gradient{};
  std::span<const StepEvent> events{};
};

}  // namespace ddp

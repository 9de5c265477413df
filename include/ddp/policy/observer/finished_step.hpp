#pragma once

#include <chrono>
#include <concepts>
#include <cstdint>
#include <optional>
#include <span>
#include <string_view>
#include <type_traits>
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

class FinishedStep;

namespace detail {

/// How an observer reaches the trainer's values.
struct ValueAccess {  // NOLINT(cppcoreguidelines-pro-type-member-init): they have no default.
  FunctionRef<std::vector<TensorChecksum>()> checksums;
  FunctionRef<void(FunctionRef<void()>)> lend;
};

inline FinishedStep finished_step(World& world, ValueAccess values);

}  // namespace detail

/// What an observer is told after each step. Only a trainer makes one, which is valid during that
/// call.
class FinishedStep {
 public:
  World& world;  // NOLINT(cppcoreguidelines-avoid-const-or-ref-data-members)
  /// The trainer's `steps()`, which counts this one if it updated.
  std::int64_t steps = 0;
  StepReport report;
  /// This rank's.
  StepTimes times;
  /// These are this rank's, and are empty unless one of its observers has asked for them.
  std::optional<FirstGradient> first_gradient;
  std::span<const StepEvent> events;

  /// Reads this rank's copy of every parameter. Under `Zero3` there are no copies, and it gives
  /// none.
  [[nodiscard]] std::vector<TensorChecksum> checksums() const { return values_.checksums(); }

  /// Collective. Returns `function()`, during which all values exist even under `Zero3`.
  template <std::invocable Function>
  // NOLINTNEXTLINE(modernize-use-nodiscard): the function may be run for its effect alone.
  std::invoke_result_t<Function&> with_values(Function function) const {
    return detail::result_within(function, values_.lend);
  }

 private:
  friend FinishedStep detail::finished_step(World& world, detail::ValueAccess values);

  FinishedStep(World& of_trainer, detail::ValueAccess values)
      : world{of_trainer}, values_{values} {}

  detail::ValueAccess values_;
};

inline FinishedStep detail::finished_step(World& world, ValueAccess values) {
  return {world, values};
}

}  // namespace ddp

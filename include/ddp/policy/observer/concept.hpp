#pragma once

#include <chrono>
#include <concepts>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string_view>
#include <type_traits>
#include <vector>

#include "ddp/count.hpp"
#include "ddp/detail/function_ref.hpp"
#include "ddp/detail/meta.hpp"
#include "ddp/policy/observer/step_event.hpp"
#include "ddp/policy/role.hpp"
#include "ddp/step/step_report.hpp"
#include "ddp/world/mesh.hpp"
#include "ddp/world/world.hpp"

namespace ddp {

/// Where one rank's time went, from the end of one step to the end of the next.
struct StepTimes {
  /// The time outside the trainer, as for loading data, logging and evaluating.
  std::chrono::duration<double> outside{};
  /// The time in closures. On CUDA it lasts until the GPU has caught up with them.
  std::chrono::duration<double> compute{};
  /// The time in any call that waits for other ranks. On CUDA the update's kernels count here too.
  std::chrono::duration<double> waiting{};
  /// The time for the norm and the optimizer.
  std::chrono::duration<double> update{};

  /// Returns the sum of the four times.
  [[nodiscard]] std::chrono::duration<double> total() const {
    return outside + compute + waiting + update;
  }
};

/// Measurements that an observer may ask for before a step. They are taken only on request.
struct StepNeeds {
  bool first_gradient = false;
  bool events = false;
  bool gradient_norms = false;

  /// Adds the measurements that `other` asks for.
  StepNeeds& operator|=(const StepNeeds& other) {
    first_gradient = first_gradient || other.first_gradient;
    events = events || other.events;
    gradient_norms = gradient_norms || other.gradient_norms;
    return *this;
  }
};

/// The gradient of one rank's first closure in a step.
struct FirstGradient {
  /// This is 0 if the rank had no data.
  double count = 0;
  /// The norm of the mean gradient over `count`.
  double norm = 0;
};

/// The norm of one tensor's mean gradient over all ranks, before clipping.
struct TensorNorm {
  std::string_view name;
  double norm = 0;
};

/// The checksum of one rank's copy of a parameter.
struct TensorChecksum {
  std::string_view name;
  std::uint32_t crc32c = 0;
};

class FinishedStep;

namespace detail {

/// Gives an observer access to the trainer's values. `with_values` runs a function while all of
/// them exist.
struct ValueAccess {  // NOLINT(cppcoreguidelines-pro-type-member-init): FunctionRef has no default.
  FunctionRef<std::vector<TensorChecksum>()> checksums;
  FunctionRef<void(FunctionRef<void()>)> with_values;
};

inline FinishedStep finished_step(World& world, ValueAccess values);

class OutputFile;

/// Owns an `OutputFile` without needing its definition. It is null on all ranks but rank 0.
using OutputFilePointer = std::unique_ptr<OutputFile, void (*)(OutputFile*)>;

}  // namespace detail

/// What an observer is told after each step. Only a trainer makes one, and it is valid only during
/// the call of `after_step`.
class FinishedStep {
 public:
  /// It has all ranks of the trainer.
  World& world;  // NOLINT(cppcoreguidelines-avoid-const-or-ref-data-members)
  /// It is null unless the trainer is on a mesh.
  const Mesh* mesh = nullptr;
  /// The trainer's `steps()`, which counts this one if it updated.
  std::int64_t steps = 0;
  StepReport report;
  /// The times of this rank.
  StepTimes times;
  /// The share of all ranks' time in a pipeline's passes that they spent waiting for other stages.
  double idle_share = 0;
  /// These two describe this rank, and are empty unless one of its observers has asked for them.
  std::optional<FirstGradient> first_gradient;
  std::span<const StepEvent> events;
  /// It is the same on all ranks, and empty unless an observer of some rank has asked for it.
  std::span<const TensorNorm> gradient_norms;

  /// Returns a checksum of this rank's copy of each parameter, or none under `Zero3`.
  [[nodiscard]] std::vector<TensorChecksum> checksums() const { return values_.checksums(); }

  /// Collective. Returns `function()`, during which all values exist even under `Zero3`.
  template <std::invocable Function>
  // NOLINTNEXTLINE(modernize-use-nodiscard): the function may be run for its effect alone.
  std::invoke_result_t<Function&> with_values(Function function) const {
    return detail::result_within(function, values_.with_values);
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

/// Is called after each step, on every rank. It may make collective calls of the world, and if it
/// throws, the job fails. A trainer calls its observers in the order in which they are listed.
///
/// It may also have `StepNeeds needs(std::int64_t steps) const`, which is called before each step.
template <class P>
concept Observer = detail::HasRole<P, role::Observer> && std::move_constructible<P> &&
                   requires(P& policy, const FinishedStep& step) { policy.after_step(step); };

template <class P>
struct detail::Requirements<role::Observer, P> {
  static constexpr bool is_met = Observer<P>;

  static void explain() {
    static_assert(
        never<P>,
        "ddp: an observer needs `void after_step(const ddp::FinishedStep&)`, and must be movable.");
  }
};

/// The options of `JsonLines` and `TensorBoard`.
struct MetricsOptions {
  /// Metrics are written after every this many updates.
  Count every_steps = 1;
  /// Whether the metrics include the norm of each tensor's gradient, as `grad_norm/<name>`.
  bool gradient_norms = false;
};

}  // namespace ddp

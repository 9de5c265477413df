#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "ddp/detail/numeric.hpp"
#include "ddp/detail/quoted.hpp"
#include "ddp/detail/text.hpp"
#include "ddp/detail/warn.hpp"
#include "ddp/device/memory.hpp"
#include "ddp/error.hpp"
#include "ddp/model/framework_hook.hpp"
#include "ddp/model/parameter_table.hpp"
#include "ddp/policy/observer/divergence.hpp"
#include "ddp/policy/sharding.hpp"
#include "ddp/step/books/step_plan.hpp"
#include "ddp/step/books/usage.hpp"
#include "ddp/step/checks/check_level.hpp"
#include "ddp/step/checks/sampler_check.hpp"
#include "ddp/step/replica.hpp"
#include "ddp/step/state/site.hpp"
#include "ddp/step/step_report.hpp"
#include "ddp/step/watch/checksums.hpp"
#include "ddp/world/collective_error.hpp"
#include "ddp/world/world.hpp"

namespace ddp::detail {

/// What a trainer checks across the ranks. A step's one message carries fingerprints, so all ranks
/// learn together that something differs, and only then spend more messages on naming it.
template <Sharding S>
class StepChecks {
 public:
  explicit StepChecks(World& world) : world_{&world}, samplers_{supervisor_of(world).samplers()} {}

  [[nodiscard]] const CheckLevel& level() const { return level_; }
  [[nodiscard]] SamplerCheck& samplers() { return samplers_; }

  void begin_step(Replica<S>& replica) {
    level_.step = begun_++;
    level_.reads_all = level_.step < reads_all_until_;
    replica.gradient_check().begin_step(level_);
  }

  /// After the step's closures.
  StepPlan::Fingerprints take_fingerprints(Replica<S>& replica) {
    samplers_.note_step();
    if (world_->size() == 1) return {};
    return {samplers_.fingerprint(), S::shards_values ? 0 : replica.value_check().sample(level_)};
  }

  /// Collective. Throws on every rank if the plan shows a mistake.
  void verify(const StepPlan& plan, const Usage& usage, Replica<S>& replica,
              std::int64_t steps) const {
    if (plan.do_samplers_differ())
      require_same_text(*world_, replica.site().call("step"), samplers_.describe());
    if (plan.do_values_differ()) throw_divergence(replica, steps);
    if (level_.step == 0) require_equal_constants(replica.site(), steps);
    const auto [sum, count] = plan.total();
    if (count == 0 && sum != 0 && is_finite(sum))
      throw CommonError{
          "a step has a loss but no count; return ddp::Loss{.sum = ..., .count = the number of "
          "samples}"};
    if (count == 0 || plan.unused().size() < usage.trained_tensors()) return;
    for (FrameworkHook* hook : replica.site().layout->hooks()) {
      if (hook->is_frozen()) continue;
      throw_error(
          "no parameter has got a gradient in this step; call backward() inside the closure, and "
          "once for each trainer");
    }
  }

  /// Collective, before the values are written to a file, to which each rank gives a part.
  void require_equal_replicas(Replica<S>& replica, std::int64_t steps) const {
    if (S::shards_values || world_->size() == 1) return;
    if (replica.site().backend->space().gpu() == MemorySpace::host) {
      // A processor takes checksums several times as fast as fingerprints.
      require_equal_checksums(*world_, replica.checksums(), steps);
      return;
    }
    const std::vector<std::uint64_t> all = world_->all_gather(replica.value_check().take_whole());
    if (std::count(all.begin(), all.end(), all.front()) != std::ssize(all))
      throw_divergence(replica, steps);
  }

  /// Collective, after a step that was not finite. Rank 0 says where that came from.
  void report_skip(Replica<S>& replica, std::int64_t steps) {
    std::string cause =
        find_first(replica, replica.gradient_check().find_non_finite(), /*names_rank=*/true);
    if (cause.empty()) {
      // The sample has missed it, and the sum has taken the place of each rank's own gradient.
      reads_all_until_ = begun_ + 100;
      cause = find_first(replica, replica.find_non_finite_sum(), /*names_rank=*/false);
    }
    if (world_->rank() == 0)
      warn(concat("skipping step ", steps + 1, ", since ",
                  cause.empty() ? "the gradient or its norm is not finite" : cause));
  }

  /// After each step. A loss whose gradient is exactly zero from the start has not reached the
  /// model.
  void require_gradient(const StepReport& report, bool are_all_unused) {
    constexpr int patience = 10;
    if (!report.updated || are_all_unused || has_had_gradient_) return;
    has_had_gradient_ = report.grad_norm != 0;
    if (has_had_gradient_ || report.loss == 0 || ++steps_without_gradient_ < patience) return;
    throw CommonError{
        concat("the first ", patience,
               " steps have had a loss, but a gradient of exactly 0; run the backward pass inside "
               "the closure, on the model that the trainer was given")};
  }

 private:
  /// Collective. Constants may be large, so they are compared only once.
  void require_equal_constants(const Site& site, std::int64_t steps) const {
    if (world_->size() == 1) return;
    const std::vector<TensorChecksum> checksums =
        checksums_of_constants(*site.layout, *site.backend);
    if (checksums.empty()) return;
    require_equal_checksums(*world_, checksums, steps);
  }

  [[noreturn]] void throw_divergence(const Replica<S>& replica, std::int64_t steps) const {
    require_equal_checksums(*world_, replica.checksums(), steps);
    throw CommonError{concat("the ranks' values differed before step ", steps, divergence_advice)};
  }

  /// Collective. Describes the finding of the lowest rank that has one.
  [[nodiscard]] std::string find_first(const Replica<S>& replica, std::optional<std::size_t> own,
                                       bool names_rank) const {
    for (int rank = 0; const std::size_t number : world_->all_gather(own ? *own + 1 : 0)) {
      if (number > 0) {
        return concat("the gradient of ", Quoted{replica.site().layout->tensors()[number - 1].name},
                      " is not finite ",
                      names_rank ? "on " + supervisor_of(*world_).topology().describe(rank)
                                 : "when summed over the ranks");
      }
      ++rank;
    }
    return {};
  }

  World* world_;
  SamplerCheck samplers_;
  CheckLevel level_;
  std::int64_t begun_ = 0;
  std::int64_t reads_all_until_ = 0;
  int steps_without_gradient_ = 0;
  bool has_had_gradient_ = false;
};

}  // namespace ddp::detail

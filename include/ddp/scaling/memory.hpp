#pragma once

#include <optional>

#include "ddp/count.hpp"
#include "ddp/scaling/job.hpp"

namespace ddp::scaling {

/// Returns the bytes of a rank's values, gradients and optimizer state, as in ZeRO
/// (arXiv:1910.02054). Micro-batches of 16-bit gradients add a `float` sum. Activations and buckets
/// in flight are left out.
[[nodiscard]] inline double state_bytes(const Job& job, Count ranks) {
  detail::require_plannable(job, ranks);
  const auto share = [&](Stage sharded_from) {
    return job.stage >= sharded_from ? 1 / static_cast<double>(ranks) : 1;
  };
  const double sum = job.micro_batches > 1 && job.bytes.gradient < 4 ? 4 : 0;
  return job.parameters *
         (job.bytes.optimizer * share(Stage::zero1) +
          (job.bytes.gradient + sum) * share(Stage::zero2) + job.bytes.value * share(Stage::zero3));
}

/// Returns the lowest stage whose state fits in `memory` bytes, whatever the job's own stage is.
[[nodiscard]] inline std::optional<Stage> lowest_fitting_stage(Job job, Count ranks,
                                                               double memory) {
  for (const Stage stage : stages) {
    job.stage = stage;
    if (state_bytes(job, ranks) <= memory) return stage;
  }
  return std::nullopt;
}

}  // namespace ddp::scaling

#pragma once

#include <algorithm>
#include <cstdint>

#include "ddp/count.hpp"
#include "ddp/error.hpp"
#include "ddp/policy/pipelining/concept.hpp"
#include "ddp/scaling/job.hpp"
#include "ddp/scaling/pipeline_time.hpp"

namespace ddp::scaling {

/// Returns the most bytes of activations that a rank of the pipeline keeps at one time. No rank
/// keeps more than the first. It needs the job's `layers` and `width`.
[[nodiscard]] inline double activation_bytes(const Job& job, Count pipeline_rank = 0) {
  using Kind = PipelineAction::Kind;
  detail::require_plannable(job, std::max<std::int64_t>(job.tensor * job.pipeline, 1));
  detail::require_transformer(job);
  if (pipeline_rank < 0 || pipeline_rank >= job.pipeline)
    detail::throw_error("a pipeline of ", job.pipeline, " ranks has no rank ", pipeline_rank);

  // A schedule reaches its peak within the first few micro-batches for each rank.
  const std::int64_t micro_batches = std::min<std::int64_t>(job.micro_batches, 4 * job.pipeline);
  const Kind last = detail::puts_off_weights(job) ? Kind::weights : Kind::backward;
  double passes = 0;
  double peak = 0;
  for (const PipelineAction& action : detail::actions_of(job, pipeline_rank, micro_batches)) {
    if (action.kind == Kind::forward) peak = std::max(peak, ++passes);
    if (action.kind == last) --passes;
  }

  // The inputs of a layer's two norms and two halves, and its dropout masks, are not split.
  const double whole = std::min(job.activations, 5.0);
  const double values = whole + (job.activations - whole) / static_cast<double>(job.tensor);
  const double layers = static_cast<double>(job.layers) * detail::stage_share(job);
  return peak * layers * values * detail::layer_output_bytes(job);
}

}  // namespace ddp::scaling

#pragma once

#include <cuda_runtime_api.h>

#include "ddp/device/decision.hpp"
#include "ddp/device/rule.hpp"

namespace ddp::detail {

/// What the host and the GPU tell each other in a step, through pinned memory.
struct StepStatus {
  /// The host sets it once the job has failed, since an aborted collective may leave any numbers.
  int has_failed = 0;
  Decision decision;
};

struct DecideArguments {
  const double* sum_of_squares = nullptr;
  DecisionInputs inputs;
  StepStatus* status = nullptr;
  Decision* decision = nullptr;
  /// Whether the sums are known to be right, so that a failure need not stop the update.
  bool ignores_failures = false;
};

/// `kernels/launch.cuh` defines it, and needs nvcc.
template <class Rule, class Value, class Grad>
void launch_update(const UpdateArguments& arguments, cudaStream_t stream);

}  // namespace ddp::detail

#pragma once

#include <cuda_runtime_api.h>

#include "ddp/device/decision.hpp"
#include "ddp/device/rule.hpp"

namespace ddp::detail {

/// Holds the state that the host and the GPU exchange in a step, in pinned memory.
struct StepStatus {
  /// The host sets it once the job has failed, since an aborted collective may leave garbage.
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

/// Launches an optimizer's kernel. Its definition is in `kernels/launch.cuh`, which needs nvcc.
template <class Rule, class Value, class Grad>
void launch_update(const UpdateArguments& arguments, cudaStream_t stream);

}  // namespace ddp::detail

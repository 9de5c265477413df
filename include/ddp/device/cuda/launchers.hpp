/// The host's side of the kernels. `kernels/launch.cuh` defines these, so only it needs nvcc. All
/// addresses are the device's, unless they are said to be pinned.
#pragma once

#include <cstdint>

#include <cuda_runtime_api.h>

#include "ddp/device/decision.hpp"
#include "ddp/device/fingerprint.hpp"
#include "ddp/device/fixed_point.hpp"
#include "ddp/device/rule.hpp"
#include "ddp/device/segment.hpp"

namespace ddp::detail {

template <class T>
void launch_zero(const Segments& segments, cudaStream_t stream);

template <class To, class From, Store How>
void launch_move(const Segments& segments, cudaStream_t stream);

/// `tiles` has room for a sum of each `norm_tile` offsets.
template <class T>
void launch_measure(const Segments& segments, double* tiles, double* sum, Store how,
                    cudaStream_t stream);

template <class From, Store How>
void launch_encode(const Segments& segments, const Encoding& encoding, cudaStream_t stream);

template <class Word>
void launch_fingerprint(const FingerprintJob& job, cudaStream_t stream);

/// These are templates like the others, since a plain kernel cannot be defined in a header.
template <class = void>
void launch_measure_exactly(const Segments& segments, ExactSum* exact_sum, cudaStream_t stream);

template <class = void>
void launch_close(ExactSum* exact_sum, double* sum, cudaStream_t stream);

/// What the host and the GPU tell each other in a step. It is pinned.
struct StepMail {
  /// Not 0 once the job has failed. Then an aborted collective may have left any numbers.
  int has_failed = 0;
  Decision decision;
};

struct DecideArguments {
  const double* sum_of_squares = nullptr;
  DecisionInputs inputs;
  StepMail* mail = nullptr;
  Decision* decision = nullptr;
  /// Whether the sums are known to be sound, so that a failure need not stop the update.
  bool is_sealed = false;
};

template <class = void>
void launch_decide(const DecideArguments& arguments, cudaStream_t stream);

struct UpdateArguments {
  UpdateJob job;
  /// A `CoefficientTable`, whose numbers are in the type that the update computes in.
  const void* coefficients = nullptr;
  const std::int32_t* groups = nullptr;
  const Decision* decision = nullptr;
};

template <class Rule, class Value, class Grad>
void launch_update(const UpdateArguments& arguments, cudaStream_t stream);

}  // namespace ddp::detail

#pragma once

#include <cstddef>
#include <cstdint>

/// What a `cudaStream_t` points to. Naming it needs none of CUDA's headers.
struct CUstream_st;

namespace ddp::detail {

class Supervisor;

/// What a trainer tells the device that it makes.
struct DeviceContext {
  Supervisor* supervisor = nullptr;
  CUstream_st* compute_stream = nullptr;
  /// Whether the communicator may be called from a thread other than the trainer's.
  bool may_overlap = true;
};

/// The most that a step will ask of the device, which then allocates nothing in one.
struct Workload {
  /// The offsets that one call of `measure` covers.
  std::int64_t offsets = 0;
  /// The sizes of a `CoefficientTable`.
  std::size_t coefficients = 0;
  std::size_t tensors = 1;
};

}  // namespace ddp::detail

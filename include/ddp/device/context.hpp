#pragma once

/// The type that a `cudaStream_t` points to. Naming it needs none of CUDA's headers.
struct CUstream_st;

namespace ddp::detail {

class Supervisor;

/// The arguments from which a `Backend` is built.
struct DeviceContext {
  Supervisor* supervisor = nullptr;
  CUstream_st* compute_stream = nullptr;
  /// Whether the communicator may be called from a thread other than the trainer's.
  bool may_overlap = true;
};

/// Maps a tag such as `Cpu` to that device's code. A specialisation has the constant
/// `has_streams`, and the function pointers `make_backend<Value, Wire>` and
/// `update<Rule, Value, Grad>`.
template <class Tag>
struct DeviceTraits {};

}  // namespace ddp::detail

/// What a test can ask of the model beyond CUDA's and NCCL's own calls. The environment sets it up:
///
/// - `CUDA_MODEL_SCHEDULE`: `eager`, `compute_first`, `communication_first`, or a random seed.
/// - `CUDA_MODEL_GPUS`: how many GPUs there are, 8 by default.
/// - `CUDA_MODEL_FIRST_GPU`: which of the machine's GPUs is this process's GPU 0.
/// - `CUDA_MODEL_NCCL_DETAILS`: the text that NCCL gives with an error.
/// - `CUDA_MODEL_NCCL_VERSION`: the version that NCCL claims at run time.
/// - `NCCL_COMM_BLOCKING` and `NCCL_HOSTID`: as in NCCL.
#pragma once

#include <cstdint>
#include <functional>

#include <cuda_runtime_api.h>

namespace cuda_model {

/// What the calling thread has asked for so far.
struct Counts {
  int launches = 0;
  int allocations = 0;
  /// Polls and blocking calls count as one until the thread enqueues something again.
  int host_waits = 0;
  /// Allocated and not freed, and the most that this has been.
  std::int64_t bytes = 0;
  std::int64_t peak_bytes = 0;
};

Counts& counts();

/// The allocations, streams, events and communicators that exist.
int live_objects();

/// How many communicators were aborted, and not finalized and destroyed.
int aborted_communicators();

/// How often any thread has made a GPU current.
int device_selections();

/// Makes the calling thread's next allocation fail for lack of memory.
void refuse_next_allocation();

/// Holds up the later work of `stream` for as long as `is_stuck()`.
void stall(cudaStream_t stream, std::function<bool()> is_stuck);

enum class NcclFailure : std::uint8_t {
  none,
  /// The call itself returns an error.
  refusal,
  /// It never ends, and NCCL says nothing.
  silence,
  /// It never ends, and NCCL reports an asynchronous error.
  broken_link,
  /// The same, with the error that NCCL gives for the network or a peer.
  remote_failure,
  /// It ends with wrong numbers, and NCCL then reports an asynchronous error.
  corruption,
};

/// Befalls `rank`'s next collective, or its next initialisation.
void inject(NcclFailure failure, int rank);

}  // namespace cuda_model

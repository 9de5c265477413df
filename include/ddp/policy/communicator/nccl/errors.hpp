/// Turns NCCL's errors into messages that name a cause and a cure.
#pragma once

#include <string>
#include <string_view>

#include <nccl.h>

#include "ddp/detail/text.hpp"

namespace ddp::detail {

/// Call it at once: NCCL keeps one last message for the whole process.
inline std::string describe_nccl_error(ncclResult_t result) {
  const std::string details = ncclGetLastError(nullptr);
  return concat("NCCL: ", ncclGetErrorString(result), details.empty() ? "" : ": ", details);
}

/// Describes the job's failure after NCCL has given `rank` an error. Call it at once.
inline std::string describe_nccl_failure(std::string_view rank, ncclResult_t result) {
  const std::string error = describe_nccl_error(result);
  const auto mentions = [&](std::string_view part) {
    return error.find(part) != std::string::npos;
  };
  // The rank that gets this error is usually healthy.
  if (result == ncclRemoteError)
    return concat("the network or a peer has failed, as seen from ", rank, ": ", error);

  std::string_view advice;
  if (mentions("invalid device ordinal")) {
    advice =
        ". This happens when the ranks of a machine cannot reach each other's GPUs, as under srun "
        "--gpus-per-task; use --gpus-per-node instead";
  } else if (mentions("/dev/shm")) {
    advice = ". /dev/shm may be too small; in Docker, pass --shm-size=1g or more";
  }
  return concat(rank, " failed: ", error, advice);
}

}  // namespace ddp::detail

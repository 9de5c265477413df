#pragma once

#include <array>
#include <bit>
#include <string>
#include <string_view>

#include <nccl.h>

#include "ddp/detail/text.hpp"
#include "ddp/error.hpp"
#include "ddp/world/collective_error.hpp"
#include "ddp/world/world.hpp"

namespace ddp::detail {

/// Must be called right after the error, because NCCL keeps one last message for the process.
inline std::string describe_nccl_error(ncclResult_t result) {
  const std::string details = ncclGetLastError(nullptr);
  return concat("NCCL: ", ncclGetErrorString(result), details.empty() ? "" : ": ", details);
}

/// Describes the job's failure after NCCL has given `rank` an error, with advice if there is any.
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

/// Older versions keep a non-blocking call's state in the calling thread's storage, which breaks
/// when a thread has two communicators, or ends before its communicator does.
inline constexpr int oldest_nccl = NCCL_VERSION(2, 27, 0);
static_assert(NCCL_VERSION_CODE >= oldest_nccl, "ddp: Nccl needs NCCL 2.27 or newer.");

/// Collective. Returns a new id for a communicator. Throws unless all ranks run one NCCL version.
inline ncclUniqueId agree_on_nccl_id(World& world) {
  const Call call{.name = "Nccl"};
  const auto check = [](ncclResult_t result) {
    if (result != ncclSuccess) throw_error(describe_nccl_error(result));
  };
  int version = 0;
  // The id is kept as bytes, since nvcc 13.0 crashes on a `std::optional` of an unnamed struct.
  using Id = std::array<char, sizeof(ncclUniqueId)>;
  const Id id = run_on_all_ranks(world, call, [&] {
    check(ncclGetVersion(&version));
    if (version < oldest_nccl) {
      throw_error("ddp needs NCCL 2.27 or newer, but the program has loaded version ", version);
    }
    ncclUniqueId made{};
    if (world.rank() == 0) check(ncclGetUniqueId(&made));
    return std::bit_cast<Id>(made);
  });
  require_same_text(world, call, concat("NCCL version ", version));
  return std::bit_cast<ncclUniqueId>(world.broadcast(id));
}

}  // namespace ddp::detail

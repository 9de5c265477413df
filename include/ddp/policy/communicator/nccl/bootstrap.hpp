#pragma once

#include <array>
#include <bit>

#include <nccl.h>

#include "ddp/detail/text.hpp"
#include "ddp/error.hpp"
#include "ddp/policy/communicator/nccl/errors.hpp"
#include "ddp/world/collective_error.hpp"
#include "ddp/world/world.hpp"

namespace ddp::detail {

/// Older versions keep a non-blocking call's state in the calling thread's storage, which breaks
/// when a thread has two communicators, or ends before its communicator does.
inline constexpr int oldest_nccl = NCCL_VERSION(2, 27, 0);
static_assert(NCCL_VERSION_CODE >= oldest_nccl, "ddp: Nccl needs NCCL 2.27 or newer.");

/// Collective. A fresh id for one communicator, once all ranks are found to run one version.
inline ncclUniqueId agree_on_nccl_id(World& world) {
  const Call call{.name = "Nccl"};
  const auto check = [](ncclResult_t result) {
    if (result != ncclSuccess) throw_error(describe_nccl_error(result));
  };
  int version = 0;
  // As bytes, since nvcc 13.0 crashes on a `std::optional` of an unnamed struct.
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

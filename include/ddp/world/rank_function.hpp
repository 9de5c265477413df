#pragma once

#include <array>
#include <atomic>
#include <concepts>
#include <cstdlib>
#include <string>
#include <string_view>
#include <type_traits>

#include "ddp/detail/function_ref.hpp"
#include "ddp/detail/meta.hpp"
#include "ddp/detail/text.hpp"
#include "ddp/detail/warn.hpp"
#include "ddp/world/abort_state.hpp"
#include "ddp/world/heartbeat.hpp"
#include "ddp/world/supervisor.hpp"
#include "ddp/world/world.hpp"

namespace ddp::detail {

/// What a rank runs. It fails by throwing, or by returning an exit status other than 0.
template <class Function>
concept RankFunction =
    std::invocable<Function&, World&> && OneOf<std::invoke_result_t<Function&, World&>, void, int>;

template <RankFunction Function>
int exit_status_of(Function& function, World& world) {
  if constexpr (std::is_void_v<std::invoke_result_t<Function&, World&>>) {
    function(world);
    return 0;
  } else {
    return function(world);
  }
}

inline std::string describe_exit_status(int rank, int status) {
  return concat("rank ", rank, " ended with status ", status);
}

/// The system keeps only the low byte of a status.
inline int as_exit_status(int status) {
  return status != 0 && static_cast<unsigned char>(status) == 0 ? EXIT_FAILURE : status;
}

/// For a job on one machine, where NCCL would listen on a public interface. Requires that this is
/// the process's only thread.
inline void keep_nccl_on_loopback() {
  ::setenv("NCCL_SOCKET_IFNAME", "lo", /*overwrite=*/0);  // NOLINT(concurrency-mt-unsafe)
}

/// What a rank leaves for the launcher, in memory that they share. All zero if it left nothing.
struct RankRecord {
  bool completed;
  int status;
  /// The job's first failure, as soon as this rank knows of one, even if it then returns 0.
  std::array<char, max_failure_bytes + 1> failure;
  std::atomic<bool> has_failure;

  void set_failure(std::string_view reason) {
    reason.copy(failure.data(), max_failure_bytes);
    has_failure = true;
  }
};

inline void run_rank_as_process(World& world, FunctionRef<int(World&)> body, RankRecord& record) {
  Supervisor& supervisor = supervisor_of(world);
  const AbortState::Subscription telling{
      supervisor.abort_state(), [&](std::string_view reason) { record.set_failure(reason); }};
  try {
    record.status = body(world);
    if (record.status != 0) supervisor.report(describe_exit_status(world.rank(), record.status));
  } catch (...) {
    record.status = EXIT_FAILURE;
    supervisor.report(describe_current_exception(supervisor.name()));
  }
}

/// Says why a job has failed, if it has, and returns the status for `main`.
inline int announce_end(int status, std::string_view cause) {
  if (status != 0) tell(cause);
  return as_exit_status(status);
}

}  // namespace ddp::detail

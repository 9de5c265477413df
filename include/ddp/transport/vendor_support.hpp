/// The threads, waits and exit handlers that the MPI and NCCL transports need from the system.
#pragma once

#include <functional>
#include <memory>

#include "ddp/detail/annotations.hpp"
#include "ddp/detail/clock.hpp"
#include "ddp/detail/function_ref.hpp"

namespace ddp::detail {

class Supervisor;

DDP_DECL void pause_thread(Seconds time);

/// Polls `is_done` until it is true, or throws when the job fails. The wait never counts as a
/// stall, since the library may be moving data unseen.
DDP_DECL void wait_for_library(Supervisor& supervisor, FunctionRef<bool()> is_done);

/// Arranges for `function` to be called if the process exits with status 0.
DDP_DECL void call_at_clean_exit(void (*function)());

/// Runs `task` on a new thread, and waits up to `limit` for it. After that the task goes on in the
/// background, and `exit` waits for it. Returns false if no thread could be started.
DDP_DECL bool run_with_time_limit(const char* thread_name, Seconds limit,
                                  const std::function<void()>& task);

/// A thread that calls `check` at once, after each `period`, and when the job fails. If `check`
/// throws, the thread fails the job, calls `on_failure` and ends. The destructor stops it.
class MonitorThread {
 public:
  DDP_DECL MonitorThread(const char* name, Supervisor& supervisor, Seconds period,
                         std::function<void()> check, std::function<void()> on_failure);
  MonitorThread(const MonitorThread&) = delete;
  MonitorThread& operator=(const MonitorThread&) = delete;
  DDP_DECL ~MonitorThread();

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace ddp::detail

#if !defined(DDP_SEPARATE_COMPILATION)
#include "ddp/transport/impl/vendor_support.ipp"
#endif

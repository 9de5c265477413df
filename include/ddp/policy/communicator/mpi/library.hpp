#pragma once

#include <atomic>
#include <cstdlib>
#include <mutex>

#include "ddp/error.hpp"
#include "ddp/policy/communicator/mpi/api.hpp"

namespace ddp::detail {

/// The process's one MPI. Whoever starts it ends it: the program, or else this class, at exit.
class MpiLibrary {
 public:
  /// Starts it if nobody has. That waits for every process of `mpirun`.
  static void require() {
    static std::mutex mutex;
    const std::lock_guard lock{mutex};
    if (ask_mpi(MPI_Finalized) != 0) throw_error("ddp::Mpi cannot be used after MPI_Finalize");
    if (ask_mpi(MPI_Initialized) != 0) return;
    int provided = 0;
    check_mpi(MPI_Init_thread(nullptr, nullptr, MPI_THREAD_MULTIPLE, &provided));
    // A process that fails must not wait for the others.
    const auto finalize = [](int status, void* /*argument*/) {
      if (status == 0 && is_usable()) MPI_Finalize();
    };
    ::on_exit(finalize, nullptr);
  }

  /// After a failure, calls may be left that will never end, and `MPI_Finalize` would wait for
  /// them.
  static void abandon() { is_abandoned = true; }

  static bool is_usable() {
    int is_over = 0;
    return !is_abandoned && MPI_Finalized(&is_over) == MPI_SUCCESS && is_over == 0;
  }

  static bool allows_concurrent_calls() { return ask_mpi(MPI_Query_thread) == MPI_THREAD_MULTIPLE; }

  static bool allows_this_thread() {
    return ask_mpi(MPI_Query_thread) >= MPI_THREAD_SERIALIZED || ask_mpi(MPI_Is_thread_main) != 0;
  }

 private:
  static inline std::atomic<bool> is_abandoned = false;
};

}  // namespace ddp::detail

#pragma once

// The standard has dropped MPI's C++ bindings, and they would need another library.
#if !defined(OMPI_SKIP_MPICXX)
#define OMPI_SKIP_MPICXX 1  // NOLINT(cppcoreguidelines-macro-usage)
#endif
#if !defined(MPICH_SKIP_MPICXX)
#define MPICH_SKIP_MPICXX 1  // NOLINT(cppcoreguidelines-macro-usage)
#endif

#include <array>
#include <atomic>
#include <mutex>
#include <span>
#include <string_view>
#include <vector>

#include <mpi.h>

#include "ddp/detail/function_ref.hpp"
#include "ddp/detail/text.hpp"
#include "ddp/detail/warn.hpp"
#include "ddp/error.hpp"
#include "ddp/transport/vendor_support.hpp"
#include "ddp/world/abort_state.hpp"
#include "ddp/world/collective_error.hpp"
#include "ddp/world/supervisor.hpp"
#include "ddp/world/world.hpp"

static_assert(MPI_VERSION >= 3, "ddp: Mpi needs the non-blocking collectives of MPI 3.");

namespace ddp::detail {

inline void check_mpi(int result) {
  if (result == MPI_SUCCESS) return;
  std::array<char, MPI_MAX_ERROR_STRING + 1> text{};
  int length = 0;
  MPI_Error_string(result, text.data(), &length);
  throw_error("MPI: ", std::string_view{text.data()});
}

/// Returns the answer of `query`, which is a function such as `MPI_Initialized`.
inline int ask_mpi(int (*query)(int*)) {
  int answer = 0;
  check_mpi(query(&answer));
  return answer;
}

/// The process's MPI library. If this class has to initialize it, it also finalizes it at exit.
class MpiLibrary {
 public:
  /// Initializes MPI unless that has been done. Initializing waits for every process of `mpirun`.
  static void require() {
    static std::mutex mutex;
    const std::lock_guard lock{mutex};
    if (ask_mpi(MPI_Finalized) != 0) throw_error("ddp::Mpi cannot be used after MPI_Finalize");
    if (ask_mpi(MPI_Initialized) != 0) return;
    int provided = 0;
    check_mpi(MPI_Init_thread(nullptr, nullptr, MPI_THREAD_MULTIPLE, &provided));
    // A process that fails skips this, since it must not wait for the others.
    call_at_clean_exit([] {
      if (is_usable()) MPI_Finalize();
    });
  }

  /// Prevents `MPI_Finalize` after a failure, since it would wait for calls that will never end.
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

/// Owns an `MPI_Comm` of a world's ranks, which is separate from any that the program uses.
class MpiSession {
 public:
  using Start = FunctionRef<int(MPI_Comm, MPI_Request*)>;

  /// Collective.
  explicit MpiSession(World& world)
      : supervisor_{&supervisor_of(world)},
        failure_{supervisor_->abort_state(),
                 [](std::string_view /*reason*/) { MpiLibrary::abandon(); }} {
    const std::vector<int> ranks =
        world.all_gather(run_on_all_ranks(world, {.name = "Mpi"}, [&] { return join_mpi_world(); }));
    connect(ranks);
    check_mpi(MPI_Comm_set_errhandler(communicator_, MPI_ERRORS_RETURN));
    if (!MpiLibrary::allows_concurrent_calls() && world.rank() == 0) warn_once();
  }

  MpiSession(const MpiSession&) = delete;
  MpiSession& operator=(const MpiSession&) = delete;

  ~MpiSession() {
    if (MpiLibrary::is_usable()) MPI_Comm_free(&communicator_);
  }

  /// Starts a non-blocking call, and polls it to its end. MPI moves data only while it is polled,
  /// and a blocking call could not be left when a peer dies.
  void complete(Start start) {
    supervisor_->guard([&] {
      if (!MpiLibrary::is_usable())
        throw_error("ddp::Mpi cannot be used after MPI_Finalize or a failure");
      require_allowed_thread();
      MPI_Request request = MPI_REQUEST_NULL;
      check_mpi(start(communicator_, &request));
      poll_library(*supervisor_, [&] { return is_done(request); });
    });
  }

  static constexpr int tag = 0x6464;

 private:
  static bool is_done(MPI_Request& request) {
    int done = 0;
    check_mpi(MPI_Test(&request, &done, MPI_STATUS_IGNORE));
    return done != 0;
  }

  static void require_allowed_thread() {
    if (!MpiLibrary::allows_this_thread())
      throw_error(
          "MPI was started for one thread, and this is another; ask MPI_Init_thread for "
          "MPI_THREAD_MULTIPLE");
  }

  static void warn_once() {
    static std::atomic_flag has_warned;
    if (has_warned.test_and_set()) return;
    warn(
        "MPI was started without MPI_THREAD_MULTIPLE, so gradients travel only after the backward "
        "pass");
  }

  /// Checks that the job can use MPI, and returns this process's rank in `MPI_COMM_WORLD`.
  [[nodiscard]] int join_mpi_world() const {
    const Supervisor& job = supervisor_->job();
    const auto refuse = [&](int processes) {
      throw CommonError{
          concat("ddp::Mpi needs a job from the mpirun or srun of its own MPI library, but that "
                 "library sees ",
                 processes, " of the job's ", job.size(), " ranks")};
    };
    if (job.elastic() != nullptr)
      throw CommonError{"ddp::Mpi cannot outlive a rank; with 'min_ranks', use ddp::Host"};
    if (job.size() > 1 && job.topology().hosts.empty()) refuse(0);
    MpiLibrary::require();
    require_allowed_thread();
    int rank = 0;
    int size = 0;
    check_mpi(MPI_Comm_rank(MPI_COMM_WORLD, &rank));
    check_mpi(MPI_Comm_size(MPI_COMM_WORLD, &size));
    if (size < job.size()) refuse(size);
    return rank;
  }

  /// Uses `MPI_Comm_create_group` only if some processes take no part, because in Open MPI 4 a
  /// program's pending receive from any source can take its messages.
  void connect(std::span<const int> ranks) {
    int processes = 0;
    check_mpi(MPI_Comm_size(MPI_COMM_WORLD, &processes));
    if (processes == supervisor_->size())
      return check_mpi(MPI_Comm_split(MPI_COMM_WORLD, 0, supervisor_->rank(), &communicator_));
    MPI_Group all = MPI_GROUP_NULL;
    MPI_Group own = MPI_GROUP_NULL;
    check_mpi(MPI_Comm_group(MPI_COMM_WORLD, &all));
    check_mpi(MPI_Group_incl(all, supervisor_->size(), ranks.data(), &own));
    check_mpi(MPI_Comm_create_group(MPI_COMM_WORLD, own, tag, &communicator_));
    MPI_Group_free(&own);
    MPI_Group_free(&all);
  }

  Supervisor* supervisor_;
  AbortState::Subscription failure_;
  MPI_Comm communicator_ = MPI_COMM_NULL;
};

}  // namespace ddp::detail

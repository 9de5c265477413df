#pragma once

#include <algorithm>
#include <atomic>
#include <chrono>
#include <span>
#include <string_view>
#include <thread>
#include <vector>

#include "ddp/detail/clock.hpp"
#include "ddp/detail/function_ref.hpp"
#include "ddp/detail/text.hpp"
#include "ddp/detail/warn.hpp"
#include "ddp/error.hpp"
#include "ddp/policy/communicator/mpi/api.hpp"
#include "ddp/policy/communicator/mpi/library.hpp"
#include "ddp/world/abort_state.hpp"
#include "ddp/world/collective_error.hpp"
#include "ddp/world/supervisor.hpp"
#include "ddp/world/wait.hpp"
#include "ddp/world/world.hpp"

namespace ddp::detail {

/// An `MPI_Comm` of a world's ranks, apart from any that the program uses.
class MpiSession {
 public:
  using Start = FunctionRef<int(MPI_Comm, MPI_Request*)>;

  /// Collective.
  explicit MpiSession(World& world)
      : supervisor_{&supervisor_of(world)},
        failure_{supervisor_->abort_state(),
                 [](std::string_view /*reason*/) { MpiLibrary::abandon(); }} {
    const std::vector<int> ranks =
        world.all_gather(run_on_all_ranks(world, {.name = "Mpi"}, [&] { return enrol(); }));
    connect(ranks);
    check_mpi(MPI_Comm_set_errhandler(communicator_, MPI_ERRORS_RETURN));
    if (!MpiLibrary::allows_concurrent_calls() && world.rank() == 0) warn_once();
  }

  MpiSession(const MpiSession&) = delete;
  MpiSession& operator=(const MpiSession&) = delete;

  ~MpiSession() {
    if (MpiLibrary::is_usable()) MPI_Comm_free(&communicator_);
  }

  /// Starts a non-blocking call, and drives it to its end. MPI moves data only while it is asked,
  /// and a blocking call could not be left when a peer dies.
  void complete(Start start) {
    supervisor_->guard([&] {
      if (!MpiLibrary::is_usable())
        throw_error("ddp::Mpi cannot be used after MPI_Finalize or a failure");
      require_fit_thread();
      MPI_Request request = MPI_REQUEST_NULL;
      check_mpi(start(communicator_, &request));
      const Stopwatch watch;
      for (Wait wait = Wait::for_library(*supervisor_); !is_done(request);) {
        if (wait.should_sleep()) std::this_thread::sleep_for(pause_after(watch.elapsed()));
      }
    });
  }

  static constexpr int tag = 0x6464;

 private:
  /// Short while data may be moving, and longer when a peer is plainly busy.
  static Seconds pause_after(Seconds waited) {
    return std::min<Seconds>(waited / 10'000, std::chrono::milliseconds{1});
  }

  static bool is_done(MPI_Request& request) {
    int done = 0;
    check_mpi(MPI_Test(&request, &done, MPI_STATUS_IGNORE));
    return done != 0;
  }

  static void require_fit_thread() {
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

  /// Returns this process's rank in `MPI_COMM_WORLD`.
  [[nodiscard]] int enrol() const {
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
    require_fit_thread();
    int rank = 0;
    int size = 0;
    check_mpi(MPI_Comm_rank(MPI_COMM_WORLD, &rank));
    check_mpi(MPI_Comm_size(MPI_COMM_WORLD, &size));
    if (size < job.size()) refuse(size);
    return rank;
  }

  /// In Open MPI 4, a program's pending receive from any source can take the messages of
  /// `MPI_Comm_create_group`. So that is used only where some processes take no part.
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

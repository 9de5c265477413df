#pragma once

// The standard has dropped MPI's C++ bindings, and they would need another library.
#if !defined(OMPI_SKIP_MPICXX)
#define OMPI_SKIP_MPICXX 1  // NOLINT(cppcoreguidelines-macro-usage)
#endif
#if !defined(MPICH_SKIP_MPICXX)
#define MPICH_SKIP_MPICXX 1  // NOLINT(cppcoreguidelines-macro-usage)
#endif

#include <algorithm>
#include <array>
#include <atomic>
#include <cstddef>
#include <cstring>
#include <limits>
#include <mutex>
#include <span>
#include <string_view>
#include <vector>

#include <mpi.h>

#include "ddp/detail/data_type.hpp"
#include "ddp/detail/function_ref.hpp"
#include "ddp/detail/text.hpp"
#include "ddp/detail/warn.hpp"
#include "ddp/device/cpu/sum.hpp"
#include "ddp/error.hpp"
#include "ddp/half.hpp"
#include "ddp/transport/transport.hpp"
#include "ddp/transport/vendor_support.hpp"
#include "ddp/world/abort_state.hpp"
#include "ddp/world/call_log.hpp"
#include "ddp/world/collective_error.hpp"
#include "ddp/world/control_plane.hpp"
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
inline int query_mpi(int (*query)(int*)) {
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
    if (query_mpi(MPI_Finalized) != 0) throw_error("ddp::Mpi cannot be used after MPI_Finalize");
    if (query_mpi(MPI_Initialized) != 0) return;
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

  static bool allows_concurrent_calls() {
    return query_mpi(MPI_Query_thread) == MPI_THREAD_MULTIPLE;
  }

  static bool allows_this_thread() {
    return query_mpi(MPI_Query_thread) >= MPI_THREAD_SERIALIZED ||
           query_mpi(MPI_Is_thread_main) != 0;
  }

 private:
  static inline std::atomic<bool> is_abandoned = false;
};

/// Owns an `MPI_Comm` of a world's ranks, which is separate from any that the program uses.
class MpiSession {
 public:
  using Start = FunctionRef<int(MPI_Comm, MPI_Request*)>;

  /// Collective. Initializes MPI if necessary, and creates the communicator.
  explicit MpiSession(World& world)
      : supervisor_{&supervisor_of(world)},
        failure_{supervisor_->abort_state(),
                 [](std::string_view /*reason*/) { MpiLibrary::abandon(); }} {
    const std::vector<int> ranks = world.all_gather(
        run_on_all_ranks(world, {.name = "Mpi"}, [&] { return join_mpi_world(); }));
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
  /// and a blocking call could not be interrupted when a peer dies.
  void complete(Start start) {
    supervisor_->guard([&] {
      if (!MpiLibrary::is_usable())
        throw_error("ddp::Mpi cannot be used after MPI_Finalize or a failure");
      require_allowed_thread();
      MPI_Request request = MPI_REQUEST_NULL;
      check_mpi(start(communicator_, &request));
      wait_for_library(*supervisor_, [&] { return is_done(request); });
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
        "MPI was started without MPI_THREAD_MULTIPLE, so gradients are reduced only after the "
        "backward pass");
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

/// The datatype and the operation with which MPI adds numbers of one type.
struct MpiSum {
  MPI_Datatype type;
  MPI_Op operation;

  /// Requires a `Summable` type. Integers are added as unsigned ones, so that they wrap around.
  static MpiSum of(DataType type) {
    if (type == data_type_of<bfloat16>()) return of_narrow<bfloat16>();
    if (type == data_type_of<float16>()) return of_narrow<float16>();
    if (type.bytes < 4) throw_error("ddp::Mpi cannot sum ", type);
    const bool is_wide = type.bytes == 8;
    if (type.kind == DataType::Kind::floating_point)
      return {is_wide ? MPI_DOUBLE : MPI_FLOAT, MPI_SUM};
    return {is_wide ? MPI_UINT64_T : MPI_UINT32_T, MPI_SUM};
  }

 private:
  /// MPI has no 16-bit floats, so this defines their sum. Each addition is rounded, as in NCCL.
  template <Narrow T>
  static MpiSum of_narrow() {
    static const MpiSum sum = [] {
      MpiSum made{MPI_UINT16_T, MPI_OP_NULL};
      check_mpi(MPI_Op_create(add<T>, /*commute=*/1, &made.operation));
      return made;
    }();
    return sum;
  }

  template <Narrow T>
  static void add(void* term, void* total, int* count,
                  MPI_Datatype* /*type*/) {  // NOLINT(*-non-const-parameter): MPI's signature.
    const std::array arrays{static_cast<std::byte*>(term), static_cast<std::byte*>(total)};
    sum_kernels<T>().sum({arrays, std::span{arrays}.last(1), static_cast<std::size_t>(*count)});
  }
};

/// Runs collectives as MPI's non-blocking ones. MPI counts in `int`s and makes a working copy of
/// what it reduces, so an array goes in pieces of at most `PieceBytes`.
template <std::size_t PieceBytes = std::size_t{256} << 20U>
class MpiTransport final : public Transport {
 public:
  explicit MpiTransport(World& world)
      : world_{&world},
        session_{world},
        counts_(static_cast<std::size_t>(world.size())),
        offsets_(counts_.size()) {}

  void run(const Operation& operation) override {
    // MPI hangs or crashes on calls that differ. A trainer has compared its own beforehand.
    if (!UnloggedCalls::active()) {
      const UnloggedCalls logged_already;
      control_plane_of(*world_).barrier(operation.call);
    }
    if (operation.data.empty()) return;
    if (operation.is_broadcast()) return broadcast(operation.data, operation.root);
    if (operation.reduces() && operation.gathers) return all_reduce(operation);
    if (operation.data.size() <= PieceBytes)
      return operation.gathers ? all_gather(operation) : reduce_scatter(operation);
    for (int rank = 0; rank < world_->size(); ++rank) {
      operation.gathers ? broadcast(operation.shard(rank, world_->size()), rank)
                        : reduce_shard(operation, rank);
    }
  }

  [[nodiscard]] bool has_point_to_point() const override { return true; }

  void send(std::span<const std::byte> bytes, int to) override {
    in_pieces(bytes, [&](const std::byte* piece, int size, MPI_Comm ranks, MPI_Request* request) {
      return MPI_Isend(piece, size, MPI_BYTE, to, MpiSession::tag, ranks, request);
    });
  }

  void receive(std::span<std::byte> bytes, int from) override {
    in_pieces(bytes, [&](std::byte* piece, int size, MPI_Comm ranks, MPI_Request* request) {
      return MPI_Irecv(piece, size, MPI_BYTE, from, MpiSession::tag, ranks, request);
    });
  }

 private:
  static_assert(PieceBytes % sizeof(double) == 0 && PieceBytes <= std::numeric_limits<int>::max());

  template <class Byte>
  void in_pieces(std::span<Byte> bytes, const auto& start) {
    for (std::size_t done = 0; done < bytes.size(); done += PieceBytes) {
      const auto size = static_cast<int>(std::min(PieceBytes, bytes.size() - done));
      session_.complete([&](MPI_Comm ranks, MPI_Request* request) {
        return start(&bytes[done], size, ranks, request);
      });
    }
  }

  void broadcast(std::span<std::byte> bytes, int root) {
    in_pieces(bytes, [&](std::byte* piece, int size, MPI_Comm ranks, MPI_Request* request) {
      return MPI_Ibcast(piece, size, MPI_BYTE, root, ranks, request);
    });
  }

  void all_reduce(const Operation& operation) {
    in_pieces(operation.data,
              [&](std::byte* piece, int size, MPI_Comm ranks, MPI_Request* request) {
                const MpiSum sum = MpiSum::of(operation.call.type);
                return MPI_Iallreduce(MPI_IN_PLACE, piece, size / operation.call.type.bytes,
                                      sum.type, sum.operation, ranks, request);
              });
  }

  void reduce_shard(const Operation& operation, int owner) {
    const bool is_own = owner == world_->rank();
    in_pieces(operation.shard(owner, world_->size()),
              [&](std::byte* piece, int size, MPI_Comm ranks, MPI_Request* request) {
                const MpiSum sum = MpiSum::of(operation.call.type);
                return MPI_Ireduce(is_own ? MPI_IN_PLACE : piece, is_own ? piece : nullptr,
                                   size / operation.call.type.bytes, sum.type, sum.operation, owner,
                                   ranks, request);
              });
  }

  /// MPI leaves a rank's sums at the start of the array, so they are then moved to its shard.
  void reduce_scatter(const Operation& operation) {
    compute_counts(operation, operation.element_bytes);
    session_.complete([&](MPI_Comm ranks, MPI_Request* request) {
      const MpiSum sum = MpiSum::of(operation.call.type);
      return MPI_Ireduce_scatter(MPI_IN_PLACE, operation.data.data(), counts_.data(), sum.type,
                                 sum.operation, ranks, request);
    });
    const std::span<std::byte> own = operation.shard(world_->rank(), world_->size());
    std::memmove(own.data(), operation.data.data(), own.size());
  }

  void all_gather(const Operation& operation) {
    compute_counts(operation, 1);
    session_.complete([&](MPI_Comm ranks, MPI_Request* request) {
      return MPI_Iallgatherv(MPI_IN_PLACE, 0, MPI_BYTE, operation.data.data(), counts_.data(),
                             offsets_.data(), MPI_BYTE, ranks, request);
    });
  }

  void compute_counts(const Operation& operation, std::size_t unit_bytes) {
    for (std::size_t rank = 0; rank < counts_.size(); ++rank) {
      const std::span<std::byte> shard = operation.shard(static_cast<int>(rank), world_->size());
      counts_[rank] = static_cast<int>(shard.size() / unit_bytes);
      offsets_[rank] = static_cast<int>(operation.offset_of(shard) / unit_bytes);
    }
  }

  World* world_;
  MpiSession session_;
  std::vector<int> counts_;  // Both vectors are indexed by rank.
  std::vector<int> offsets_;
};

}  // namespace ddp::detail

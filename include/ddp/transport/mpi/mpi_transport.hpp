#pragma once

#include <array>
#include <cstddef>
#include <span>
#include "ddp/world/control_plane.hpp"
#include "ddp/detail/data_type.hpp"
#include "ddp/device/cpu/sum.hpp"
#include "ddp/half.hpp"
#include "ddp/transport/mpi/session.hpp"
#include <algorithm>
#include <cstring>
#include <limits>
#include <vector>
#include "ddp/transport/transport.hpp"
#include "ddp/world/call_log.hpp"
#include "ddp/world/world.hpp"

namespace ddp::detail {

/// The datatype and the operation with which MPI adds numbers of one type.
struct MpiSum {
  MPI_Datatype type;
  MPI_Op operation;

  /// Requires a `Summable` type. Integers are added as unsigned ones, so that they wrap around.
  static MpiSum of(DataType type) {
    if (type == data_type_of<bfloat16>()) return of_narrow<bfloat16>();
    if (type == data_type_of<float16>()) return of_narrow<float16>();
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

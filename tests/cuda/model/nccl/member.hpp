#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string>

#include <nccl.h>

#include "tests/cuda/model/control.hpp"
#include "tests/cuda/model/memory.hpp"
#include "tests/cuda/model/nccl/collective.hpp"
#include "tests/cuda/model/streams.hpp"

namespace cuda_model {

/// One rank of a communicator. The ranks meet in shared memory, so they may be threads or
/// processes. A collective is two tasks: one posts this rank's input, and one makes its output.
class Member : public std::enable_shared_from_this<Member> {
 public:
  /// Makes the place where a communicator's ranks meet. It lasts until rank 0's member is gone.
  static ncclUniqueId make_id();

  /// Ranks with the same `gpu` are refused.
  Member(const ncclUniqueId& id, int rank, int ranks, std::size_t gpu);
  Member(const Member&) = delete;
  Member& operator=(const Member&) = delete;
  ~Member();

  [[nodiscard]] int rank() const { return rank_; }
  [[nodiscard]] int ranks() const { return ranks_; }

  void arrive();
  /// In progress until all ranks have arrived.
  [[nodiscard]] ncclResult_t connection() const;

  [[nodiscard]] std::array<Task, 2> tasks_for(const Collective& collective, NcclFailure failure,
                                              AddressSpace& memory);

  /// The asynchronous error, if any.
  [[nodiscard]] ncclResult_t error() const;

  /// Whether its collectives are done.
  [[nodiscard]] bool finalize();
  [[nodiscard]] bool are_all_leaving() const;

  /// Its collectives then end at once, and leave numbers that are finite but wrong.
  void abort();

 private:
  struct Seat;

  [[nodiscard]] std::span<Seat> seats() const;
  [[nodiscard]] Seat& own() const;
  [[nodiscard]] bool is_aborted() const;
  [[nodiscard]] std::array<Task, 2> tasks_for_send(const Collective& send, AddressSpace& memory);
  [[nodiscard]] std::array<Task, 2> tasks_for_receive(const Collective& receive,
                                                      AddressSpace& memory);
  void stage_input(const Collective& collective, AddressSpace& memory, const Actor& actor);
  void post(const Collective& collective, AddressSpace& memory, const Actor& actor);
  void finish(const Collective& collective, bool is_corrupt, AddressSpace& memory,
              const Actor& actor);

  std::string path_;
  std::shared_ptr<std::byte> table_;
  int rank_;
  int ranks_;
  std::uint64_t issued_ = 0;
  ncclResult_t error_ = ncclSuccess;
};

}  // namespace cuda_model

#pragma once

#include <concepts>
#include <cstddef>
#include <memory>
#include <span>
#include <vector>

#include "ddp/count.hpp"
#include "ddp/detail/annotations.hpp"
#include "ddp/detail/bytes.hpp"
#include "ddp/detail/function_ref.hpp"
#include "ddp/detail/numeric.hpp"
#include "ddp/error.hpp"
#include "ddp/world/call.hpp"
#include "ddp/world/options.hpp"
#include "ddp/world/payload.hpp"

namespace ddp {

class World;

namespace detail {

class ConnectionPool;
class ControlPlane;
class Supervisor;
struct Membership;
struct WorldAccess;

DDP_DECL World make_world(Membership member, const LaunchOptions& options);
DDP_DECL Supervisor& supervisor_of(const World& world);
DDP_DECL ControlPlane& control_plane_of(World& world);
/// The first call is collective, because the ranks then start to listen and exchange addresses.
DDP_DECL ConnectionPool& connection_pool_of(World& world);
/// Collective. Replaces `numbers` by their sums over the ranks, in a call that errors know as
/// `name`.
DDP_DECL void sum_in_place(World& world, CallName name, std::span<double> numbers);

}  // namespace detail

/// One rank's view of a job. It must outlive the trainers, communicators and samplers made on it.
///
/// All ranks must make the same collective calls in the same order. The collectives of this class
/// are meant for metrics and settings. Each takes a value or a contiguous array, and does not
/// change it. The result has the same bits on every rank. It has the argument's type, or is a
/// `std::vector` if the argument is a view.
class World {
 public:
  /// Requires that no trainer, communicator or sampler has been made on `other` yet.
  DDP_DECL World(World&& other) noexcept;
  World(const World&) = delete;
  World& operator=(World&&) = delete;
  World& operator=(const World&) = delete;
  DDP_DECL ~World();

  /// Joins the job of torchrun, mpirun or srun, or the one that RANK and WORLD_SIZE describe, for a
  /// program that does not use `launch`. Outside a job, it returns a world of one rank. It uses
  /// only the timeouts of `options`.
  [[nodiscard]] DDP_DECL static World from_environment(const LaunchOptions& options = {});

  /// Returns this rank's number, from 0 to `size() - 1`.
  [[nodiscard]] int rank() const { return rank_; }
  /// Returns the number of ranks.
  [[nodiscard]] int size() const { return size_; }
  /// Returns this rank's number among the ranks on its machine.
  [[nodiscard]] DDP_DECL int local_rank() const;
  /// Returns the number of ranks on this machine.
  [[nodiscard]] DDP_DECL int local_size() const;
  /// Returns how often the job has been restarted after a failure.
  [[nodiscard]] int restarts() const { return restarts_; }
  /// Returns how many ranks a job with `min_ranks` has lost and gained before this world.
  [[nodiscard]] int generation() const { return generation_; }

  /// Returns when every rank has called it.
  DDP_DECL void barrier();

  /// Returns the element-wise sum over all ranks, added in rank order.
  template <detail::NumericPayload T>
    requires(!std::same_as<detail::ElementOf<T>, bool>)
  [[nodiscard]] detail::Received<T> sum(const T& x) {
    return reduce("sum", x, [](auto a, auto b) { return static_cast<decltype(a)>(a + b); });
  }

  /// Returns the element-wise maximum over all ranks. A NaN on any rank gives NaN.
  template <detail::NumericPayload T>
  [[nodiscard]] detail::Received<T> max(const T& x) {
    return reduce("max", x, [](auto a, auto b) {
      if (detail::is_nan(static_cast<double>(a))) return a;
      return detail::is_nan(static_cast<double>(b)) || a < b ? b : a;
    });
  }

  /// Returns the sum of a `Count` or a `FractionalCount` as a plain number.
  template <class Stored>
  [[nodiscard]] Stored sum(detail::Quantity<Stored> count) {
    return sum(Stored{count});
  }

  /// Returns the maximum of a `Count` or a `FractionalCount` as a plain number.
  template <class Stored>
  [[nodiscard]] Stored max(detail::Quantity<Stored> count) {
    return max(Stored{count});
  }

  /// Returns the `x` of rank `root`. A vector or a string may have any length on the other ranks.
  template <detail::Payload T>
  [[nodiscard]] detail::Received<T> broadcast(const T& x, Count root = 0) {
    return detail::decode<T>(broadcast_bytes(detail::call_on_any_length("broadcast", x),
                                             std::as_bytes(detail::elements_of(x)), root));
  }

  /// Returns every rank's `x`, in rank order. Vectors and strings may differ in length.
  template <detail::Payload T>
  [[nodiscard]] std::vector<detail::Received<T>> all_gather(const T& x) {
    std::vector<detail::Received<T>> gathered;
    gather_bytes(detail::call_on_any_length("all_gather", x), std::as_bytes(detail::elements_of(x)),
                 [&](ByteSpan part) { gathered.push_back(detail::decode<T>(part)); });
    return gathered;
  }

  /// Returns the sum of a libtorch tensor, on that tensor's device.
  template <detail::FrameworkTensor T>
  [[nodiscard]] T sum(const T& x) {
    return detail::TensorAdapter<T>::sum(*this, x);
  }

  /// Returns the element-wise maximum of a libtorch tensor, on that tensor's device.
  template <detail::FrameworkTensor T>
  [[nodiscard]] T max(const T& x) {
    return detail::TensorAdapter<T>::max(*this, x);
  }

  /// Returns the libtorch tensor of rank `root`. On the other ranks, `x` gives only the device.
  template <detail::FrameworkTensor T>
  [[nodiscard]] T broadcast(const T& x, Count root = 0) {
    return detail::TensorAdapter<T>::broadcast(*this, x, root);
  }

  /// Returns every rank's libtorch tensor, on the device of `x`. They may differ in shape.
  template <detail::FrameworkTensor T>
  [[nodiscard]] std::vector<T> all_gather(const T& x) {
    return detail::TensorAdapter<T>::all_gather(*this, x);
  }

  /// Returns a world of the ranks that give the same `color`, ordered by `key` and then by their
  /// ranks in this world. A failure in any group ends the whole job.
  [[nodiscard]] DDP_DECL World split(Count color, Count key = 0);

  /// Splits the ranks in two by a condition.
  [[nodiscard]] World split(std::same_as<bool> auto color, Count key = 0) {
    return split(int{color}, key);
  }

  /// Throws the job's failure, if there is one. Collective calls do so by themselves; this is for
  /// long computations, and for the waiting loops of a communicator. Any thread may call it.
  DDP_DECL void throw_if_failed() const;

 private:
  friend detail::WorldAccess;
  struct State;
  using ByteSpan = std::span<const std::byte>;
  using Accumulate = detail::FunctionRef<void(std::span<std::byte> total, ByteSpan part)>;

  /// `outer` is null unless this world is a group that was split from another.
  DDP_DECL World(detail::Membership member, const LaunchOptions& options, const World* outer);

  // The bytes that these three produce are valid until the next collective call.
  DDP_DECL ByteSpan reduce_bytes(const detail::Call& call, ByteSpan own, Accumulate accumulate);
  DDP_DECL ByteSpan broadcast_bytes(detail::Call call, ByteSpan own, Count root);
  DDP_DECL void gather_bytes(const detail::Call& call, ByteSpan own,
                             detail::FunctionRef<void(ByteSpan part)> take);

  template <class T, class Operation>
  detail::Received<T> reduce(detail::CallName name, const T& x, Operation operation) {
    using Element = detail::ElementOf<T>;
    const ByteSpan own = std::as_bytes(detail::elements_of(x));
    const auto add = [&](std::span<std::byte> total, ByteSpan part) {
      for (std::size_t i = 0; i < total.size() / sizeof(Element); ++i) {
        const Element result =
            operation(detail::read_as<Element>(total, i), detail::read_as<Element>(part, i));
        detail::copy_bytes(detail::bytes_of(result), &total[i * sizeof(Element)]);
      }
    };
    return detail::decode<T>(reduce_bytes(detail::call_on<Element>(name, own.size()), own, add));
  }

  int rank_;
  int size_;
  int restarts_;
  int generation_;
  std::unique_ptr<State> state_;
};

}  // namespace ddp

#if !defined(DDP_SEPARATE_COMPILATION)
#include "ddp/world/impl/world.ipp"
#endif

#pragma once

#include <concepts>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <utility>
#include <vector>

#include "ddp/count.hpp"
#include "ddp/detail/bytes.hpp"
#include "ddp/detail/numeric.hpp"
#include "ddp/error.hpp"
#include "ddp/world/call.hpp"
#include "ddp/world/cluster/join.hpp"
#include "ddp/world/connection_pool.hpp"
#include "ddp/world/control_plane.hpp"
#include "ddp/world/membership.hpp"
#include "ddp/world/options.hpp"
#include "ddp/world/payload.hpp"
#include "ddp/world/split.hpp"
#include "ddp/world/supervisor.hpp"

namespace ddp {

class World;

namespace detail {

inline World make_world(Membership member, const LaunchOptions& options);
inline Supervisor& supervisor_of(const World& world);
inline ControlPlane& control_plane_of(World& world);
/// Collective the first time, since a world listens only once it may be called.
inline ConnectionPool& connection_pool_of(World& world);

inline int checked_root(Count root, int size) {
  if (root < 0 || root >= size) {
    throw_error("cannot broadcast from rank ", root, ": the ranks are 0 to ", size - 1);
  }
  return static_cast<int>(root);
}

}  // namespace detail

/// One rank's view of a job. It must outlive the trainers, communicators and samplers made on it.
///
/// All ranks make the same collective calls in the same order. These here are for metrics and
/// settings. Each takes a value or a contiguous array, leaves it alone, and returns a result that
/// has the same bits on every rank: of the same type, or a `std::vector` for a view.
class World {
 public:
  /// Requires that nothing has been made on it yet.
  World(World&&) = default;
  World(const World&) = delete;
  World& operator=(World&&) = delete;
  World& operator=(const World&) = delete;
  ~World() = default;

  /// For a program with its own `main`: joins the job of torchrun, mpirun or srun, or the one that
  /// RANK and WORLD_SIZE describe. Outside any it is a world of one rank. Only the timeouts count.
  [[nodiscard]] static World from_environment(const LaunchOptions& options = {}) {
    detail::validate(options);
    if (options.min_ranks > 0)
      detail::throw_error(
          "'min_ranks' needs ddp::launch, which can call the rank's function again");
    std::optional<detail::Membership> member =
        detail::join_from_environment(1, detail::start_timeout_of(options));
    return {member ? std::move(*member) : std::move(detail::connect_locally(1).front()), options};
  }

  [[nodiscard]] int rank() const { return supervisor_->rank(); }
  [[nodiscard]] int size() const { return supervisor_->size(); }
  /// This rank's number among those on its machine.
  [[nodiscard]] int local_rank() const { return supervisor_->local_rank(); }
  [[nodiscard]] int local_size() const { return supervisor_->local_size(); }
  /// How often this job has been started anew after a failure.
  [[nodiscard]] int restarts() const { return restarts_; }
  /// How many ranks a job with `min_ranks` has lost and gained before this world.
  [[nodiscard]] int generation() const { return generation_; }

  /// Returns when every rank has called it.
  void barrier() { control_plane_->barrier({.name = "barrier"}); }

  /// The element-wise sum, added in rank order.
  template <detail::NumericPayload T>
    requires(!std::same_as<detail::ElementOf<T>, bool>)
  [[nodiscard]] detail::Received<T> sum(const T& x) {
    return reduce("sum", x, [](auto a, auto b) { return static_cast<decltype(a)>(a + b); });
  }

  /// The element-wise maximum. A NaN on any rank gives NaN.
  template <detail::NumericPayload T>
  [[nodiscard]] detail::Received<T> max(const T& x) {
    return reduce("max", x, [](auto a, auto b) {
      if (detail::is_nan(static_cast<double>(a))) return a;
      return detail::is_nan(static_cast<double>(b)) || a < b ? b : a;
    });
  }

  template <class Stored>
  [[nodiscard]] Stored sum(detail::Quantity<Stored> count) {
    return sum(Stored{count});
  }

  template <class Stored>
  [[nodiscard]] Stored max(detail::Quantity<Stored> count) {
    return max(Stored{count});
  }

  /// The root's `x`. A vector or a string may have any length on the other ranks.
  template <detail::Payload T>
  [[nodiscard]] detail::Received<T> broadcast(const T& x, Count root = 0) {
    detail::Call call = detail::call_on_any_length("broadcast", x);
    call.root = detail::checked_root(root, size());
    const ByteSpan own = rank() == call.root ? std::as_bytes(detail::elements_of(x)) : ByteSpan{};
    return detail::decode<T>(
        control_plane_->combine(call, own, [&](detail::Bytes& result, int from, ByteSpan part) {
          if (from == call.root) result.assign(part.begin(), part.end());
        }));
  }

  /// Every rank's `x`, by rank. Vectors and strings may differ in length.
  template <detail::Payload T>
  [[nodiscard]] std::vector<detail::Received<T>> all_gather(const T& x) {
    std::vector<detail::Received<T>> gathered;
    for (const ByteSpan part : control_plane_->gather(detail::call_on_any_length("all_gather", x),
                                                      std::as_bytes(detail::elements_of(x)))) {
      gathered.push_back(detail::decode<T>(part));
    }
    return gathered;
  }

  /// A world of the ranks that give the same `color`, numbered by `key` and then by their ranks
  /// here. It shares this world's fate: a failure in any group ends the whole job.
  [[nodiscard]] World split(Count color, Count key = 0) {
    const detail::Group group = detail::find_group(*control_plane_, rank(), color, key);
    return supervisor_->guard([&] {
      detail::Membership member =
          detail::connect_group(supervisor_->topology(), detail::connection_pool_of(*this), group);
      member.restarts = restarts_;
      member.generation = generation_;
      return World{std::move(member), supervisor_->options(), supervisor_};
    });
  }

  [[nodiscard]] World split(std::same_as<bool> auto color, Count key = 0) {
    return split(int{color}, key);
  }

  /// Throws the job's failure, if there is one. Collective calls do so by themselves; this is for
  /// long computations, and for the waiting loops of a communicator. Any thread may call it.
  void throw_if_failed() const { supervisor_->throw_if_failed(); }

 private:
  using ByteSpan = std::span<const std::byte>;

  World(detail::Membership member, const LaunchOptions& options,
        std::shared_ptr<detail::Supervisor> outer = {})
      : supervisor_{std::make_shared<detail::Supervisor>(member, options, std::move(outer))},
        control_plane_{
            std::make_unique<detail::ControlPlane>(*supervisor_, std::move(member.data_links))},
        restarts_{member.restarts},
        generation_{member.generation} {}

  friend World detail::make_world(detail::Membership member, const LaunchOptions& options);
  friend detail::Supervisor& detail::supervisor_of(const World& world);
  friend detail::ControlPlane& detail::control_plane_of(World& world);
  friend detail::ConnectionPool& detail::connection_pool_of(World& world);

  template <class T, class Operation>
  detail::Received<T> reduce(detail::CallName name, const T& x, Operation operation) {
    using Element = detail::ElementOf<T>;
    const ByteSpan own = std::as_bytes(detail::elements_of(x));
    const auto fold = [&](detail::Bytes& result, int /*rank*/, ByteSpan part) {
      for (std::size_t i = 0; i < own.size() / sizeof(Element); ++i) {
        const Element folded =
            operation(detail::read_as<Element>(result, i), detail::read_as<Element>(part, i));
        detail::copy_bytes(detail::bytes_of(folded), &result[i * sizeof(Element)]);
      }
    };
    return detail::decode<T>(
        control_plane_->combine(detail::call_on<Element>(name, own.size()), own, fold));
  }

  std::shared_ptr<detail::Supervisor> supervisor_;  // Its groups keep it alive.
  std::unique_ptr<detail::ControlPlane> control_plane_;
  std::unique_ptr<detail::ConnectionPool> connections_;
  int restarts_;
  int generation_;
};

namespace detail {

inline World make_world(Membership member, const LaunchOptions& options) {
  return {std::move(member), options};
}

inline Supervisor& supervisor_of(const World& world) { return *world.supervisor_; }
inline ControlPlane& control_plane_of(World& world) { return *world.control_plane_; }

inline ConnectionPool& connection_pool_of(World& world) {
  if (!world.connections_)
    world.connections_ =
        std::make_unique<ConnectionPool>(*world.supervisor_, *world.control_plane_);
  return *world.connections_;
}

}  // namespace detail
}  // namespace ddp

#pragma once

#include <algorithm>
#include <atomic>
#include <concepts>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <type_traits>

#include "ddp/count.hpp"
#include "ddp/detail/annotations.hpp"
#include "ddp/detail/function_ref.hpp"
#include "ddp/detail/numeric.hpp"
#include "ddp/device/memory.hpp"
#include "ddp/half.hpp"
#include "ddp/world/call.hpp"
#include "ddp/world/world.hpp"

namespace ddp::detail {

class Supervisor;
struct Link;
struct Segments;
struct SumJob;

/// Returns up to `limit` bytes from `offset` on, or nothing if `bytes` ends before `offset`.
inline std::span<std::byte> window(std::span<std::byte> bytes, std::size_t offset,
                                   std::size_t limit) {
  offset = std::min(offset, bytes.size());
  return bytes.subspan(offset, std::min(limit, bytes.size() - offset));
}

/// The kernels that add arrays of one element type.
struct SumKernels {
  void (*sum)(const SumJob&) = nullptr;
  /// These are set only for 16-bit types, whose partial sums travel round a ring as `float`s.
  void (*widen)(const Segments&) = nullptr;
  void (*add_widened)(const Segments&) = nullptr;
  void (*narrow)(const Segments&) = nullptr;
};

/// The type whose kernels add `T`s. Signed and unsigned sums have the same bits.
template <class T>
using SumType = std::conditional_t<std::integral<T>,
                                   std::conditional_t<sizeof(T) == 8, std::uint64_t, std::uint32_t>,
                                   CounterpartOf<T>>;

/// Returns the kernels for a `SumType`. The compiled core has those of all six types, whereas a
/// header-only program compiles only those that it uses.
template <class T>
const SumKernels& sum_kernels();

/// Hears that this rank has summed its shard up to so many bytes from the array's start, while
/// those sums are still in its cache. Only some routes call it.
using SumProgress = FunctionRef<void(std::size_t bytes)>;

/// One collective on host memory, with its element type erased. An all-reduce both reduces and
/// gathers, a reduce-scatter and an all-gather do one of the two, and a broadcast does neither.
struct Operation {
  Call call;
  std::span<std::byte> data;
  std::size_t element_bytes = 1;
  /// If this is set, each rank's shard becomes the sum over all ranks.
  const SumKernels* kernels = nullptr;
  /// If this is set, each rank's shard is then copied to all ranks.
  bool gathers = false;
  /// The source of a broadcast, as an index into the group that runs it.
  int root = 0;
  const SumProgress* on_progress = nullptr;

  [[nodiscard]] bool reduces() const { return kernels != nullptr; }
  [[nodiscard]] bool is_broadcast() const { return !reduces() && !gathers; }

  /// Returns a broadcast of `part` that is one stage of this call.
  [[nodiscard]] Operation broadcast_of(std::span<std::byte> part, int from) const {
    return {.call = call, .data = part, .root = from};
  }

  /// Returns the bytes of the shard that `shard_of` gives to `rank`.
  [[nodiscard]] std::span<std::byte> shard(int rank, int ranks) const {
    const auto start_of = [&](int index) {
      return shard_start(data.size() / element_bytes, index, ranks) * element_bytes;
    };
    return data.subspan(start_of(rank), start_of(rank + 1) - start_of(rank));
  }

  [[nodiscard]] std::size_t offset_of(std::span<const std::byte> part) const {
    return static_cast<std::size_t>(part.data() - data.data());
  }
};

/// Moves the bytes of a host communicator. Constructing one is collective.
class Transport {
 public:
  Transport() = default;
  Transport(const Transport&) = delete;
  Transport& operator=(const Transport&) = delete;
  virtual ~Transport() = default;

  /// Collective. Returns when this rank's result is complete.
  virtual void run(const Operation& operation) = 0;

  /// Collective. Returns zeroed memory on which `run` is fastest.
  virtual Memory allocate(std::size_t bytes) { return allocate_on_host(bytes); }

  /// Returns whether sends within a machine should go through shared memory.
  [[nodiscard]] virtual bool shares_memory() const { return false; }

  /// Returns whether `send` and `receive` are implemented. If not, `PointToPoint` moves such data.
  [[nodiscard]] virtual bool has_point_to_point() const { return false; }
  virtual void send(std::span<const std::byte> /*bytes*/, int /*to*/) {}
  virtual void receive(std::span<std::byte> /*bytes*/, int /*from*/) {}
};

template <class T>
std::unique_ptr<Transport> make_transport(World& world) {
  return std::make_unique<T>(world);
}

/// Marks a communicator as in use for one call. The constructor fails the job if another thread is
/// using it, since the two calls would mix their data.
class ExclusiveUse {
 public:
  DDP_DECL ExclusiveUse(std::atomic<bool>& is_in_use, Supervisor& supervisor, const Call& call);
  ExclusiveUse(const ExclusiveUse&) = delete;
  ExclusiveUse& operator=(const ExclusiveUse&) = delete;
  ~ExclusiveUse() { is_in_use_->store(false, std::memory_order_release); }

 private:
  std::atomic<bool>* is_in_use_;
};

/// Matches one communicator's sends with its receives. Each direction between two ranks has a TCP
/// connection, and the `Call` goes ahead of the data. A `receive` fails the job, before any data
/// moves, if the matching send has another type or size.
class PointToPoint {
 public:
  /// Moves the data, over that connection or by another route.
  using MoveData = FunctionRef<void(const Link& connection)>;

  /// Collective. With `shares_memory`, host arrays go through shared memory within a machine.
  DDP_DECL explicit PointToPoint(World& world, bool shares_memory = false);
  PointToPoint(const PointToPoint&) = delete;
  PointToPoint& operator=(const PointToPoint&) = delete;
  DDP_DECL ~PointToPoint();

  /// These two move a host array.
  DDP_DECL void send(Call call, Count to, std::span<const std::byte> bytes);
  DDP_DECL void receive(Call call, Count from, std::span<std::byte> bytes);

  /// These two leave the data to the caller. A communicator must use only one of the two pairs.
  DDP_DECL void send(Call call, Count to, MoveData move_data);
  DDP_DECL void receive(Call call, Count from, MoveData move_data);

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace ddp::detail

#if !defined(DDP_SEPARATE_COMPILATION)
#include "ddp/transport/impl/transport.ipp"
#endif

#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>

#include "ddp/count.hpp"
#include "ddp/detail/annotations.hpp"
#include "ddp/detail/data_type.hpp"
#include "ddp/device/cpu/cpu.hpp"
#include "ddp/device/memory.hpp"
#include "ddp/policy/communicator/concept.hpp"
#include "ddp/policy/role.hpp"
#include "ddp/transport/transport.hpp"
#include "ddp/world/payload.hpp"
#include "ddp/world/world.hpp"

namespace ddp {
namespace detail {

/// A vector, an array, a span or the like, whose elements can be written.
template <class R>
concept WritableArray = PlainArray<R> && std::ranges::borrowed_range<R> &&
                        std::ranges::output_range<R, std::ranges::range_value_t<R>>;

template <class R>
concept SummableArray = WritableArray<R> && Summable<std::ranges::range_value_t<R>>;

/// The calls that all host communicators share. They differ only in their `Transport`.
///
/// All calls but `send` and `receive` are collective. They work in place, on arrays of one size on
/// all ranks, and return when this rank's result is complete. Only one thread at a time may call.
class HostCollectives {
 public:
  using Role = role::Communicator;
  using Device = Cpu;

  HostCollectives(const HostCollectives&) = delete;
  HostCollectives& operator=(const HostCollectives&) = delete;
  DDP_DECL HostCollectives(HostCollectives&& other) noexcept;
  DDP_DECL HostCollectives& operator=(HostCollectives&& other) noexcept;
  DDP_DECL ~HostCollectives();

  // NOLINTBEGIN(cppcoreguidelines-missing-std-forward): arrays are written, never consumed.

  /// Replaces `data` by its sum over all ranks.
  template <SummableArray Array>
  void all_reduce(Array&& data) {
    run(describe("all_reduce", data, &kernels_for<Array>(), /*gathers=*/true));
  }

  /// Sums this rank's shard (see `shard_of`) and returns it. The rest becomes unspecified.
  template <SummableArray Array>
  auto reduce_scatter(Array&& data) {
    run(describe("reduce_scatter", data, &kernels_for<Array>()));
    return shard_of(data, rank_, ranks_);
  }

  /// Copies each rank's shard of `data` to the same place on all ranks.
  template <WritableArray Array>
  void all_gather(Array&& data) {
    run(describe("all_gather", data, nullptr, /*gathers=*/true));
  }

  /// Copies the `data` of rank `root` to all ranks.
  template <WritableArray Array>
  void broadcast(Array&& data, Count root = 0) {
    run_broadcast(describe("broadcast", data), root);
  }

  /// Fills `data` from the next `send` of rank `from`, which must have the same type and size.
  template <WritableArray Array>
  void receive(Array&& data, Count from) {
    run_receive(describe("receive", data), from);
  }

  // NOLINTEND(cppcoreguidelines-missing-std-forward)

  /// Sends `data` to rank `to`. Returns when `data` may change, which may be only once it has
  /// arrived.
  template <PlainArray Array>
  void send(const Array& data, Count to) {
    const std::span<const std::byte> bytes = std::as_bytes(elements_of(data));
    run_send(call_on<ElementOf<Array>>(send_name, bytes.size()), bytes, to);
  }

  /// Sums a libtorch tensor.
  template <FrameworkTensor T>
  void all_reduce(const T& tensor) {
    TensorAdapter<T>::template add<Device>(tensor,
                                           [&](auto data, Stream /*stream*/) { all_reduce(data); });
  }

  /// Sums this rank's shard of a flattened libtorch tensor, and returns it.
  template <FrameworkTensor T>
  T reduce_scatter(const T& tensor) {
    TensorAdapter<T>::template add<Device>(
        tensor, [&](auto data, Stream /*stream*/) { reduce_scatter(data); });
    return TensorAdapter<T>::shard(tensor, rank_, ranks_);
  }

  /// Gathers the shards of a flattened libtorch tensor.
  template <FrameworkTensor T>
  void all_gather(const T& tensor) {
    TensorAdapter<T>::template write<Device>(
        tensor, [&](auto data, Stream /*stream*/) { all_gather(data); });
  }

  /// Copies the libtorch tensor of rank `root` to all ranks.
  template <FrameworkTensor T>
  void broadcast(const T& tensor, Count root = 0) {
    TensorAdapter<T>::template write<Device>(
        tensor, [&](auto data, Stream /*stream*/) { broadcast(data, root); });
  }

  /// Sends a libtorch tensor.
  template <FrameworkTensor T>
  void send(const T& tensor, Count to) {
    TensorAdapter<T>::template read<Device>(tensor,
                                            [&](auto data, Stream /*stream*/) { send(data, to); });
  }

  /// Fills a libtorch tensor.
  template <FrameworkTensor T>
  void receive(const T& tensor, Count from) {
    TensorAdapter<T>::template write<Device>(
        tensor, [&](auto data, Stream /*stream*/) { receive(data, from); });
  }

  /// Returns zeroed memory on which the collectives are fastest. A forked child gets a copy of it.
  [[nodiscard]] DDP_DECL Memory allocate(Count bytes);

 protected:
  using MakeTransport = std::unique_ptr<Transport> (*)(World&);

  DDP_DECL HostCollectives(World& world, CallName name, MakeTransport make);

  [[nodiscard]] DDP_DECL const Transport& transport() const;

 private:
  struct State;

  /// All-reduces a trainer's bucket, or reduce-scatters it if `gathers` is false. It may call
  /// `on_progress` as the pieces are summed.
  template <class T>
  friend void reduce_with_progress(HostCollectives& self, std::span<T> data, bool gathers,
                                   const SumProgress* on_progress) {
    Operation operation = describe(gathers ? CallName{"all_reduce"} : CallName{"reduce_scatter"},
                                   data, &kernels_for<std::span<T>>(), gathers);
    operation.on_progress = on_progress;
    self.run(operation);
  }

  template <class Array>
  static const SumKernels& kernels_for() {
    return sum_kernels<SumType<std::ranges::range_value_t<Array>>>();
  }

  template <class Array>
  static Operation describe(CallName name, Array& array, const SumKernels* kernels = nullptr,
                            bool gathers = false) {
    using T = std::ranges::range_value_t<Array>;
    const std::span<std::byte> bytes = std::as_writable_bytes(std::span<T>{array});
    return {call_on<T>(name, bytes.size()), bytes, sizeof(T), kernels, gathers};
  }

  DDP_DECL void run(Operation operation);
  DDP_DECL void run_broadcast(Operation operation, Count root);
  DDP_DECL void run_receive(Operation operation, Count from);
  DDP_DECL void run_send(Call call, std::span<const std::byte> bytes, Count to);

  int rank_;
  int ranks_;
  std::unique_ptr<State> state_;
};

}  // namespace detail

/// The default communicator. It uses shared memory within a machine, and TCP between machines.
class Host : public detail::HostCollectives {
 public:
  /// Collective.
  DDP_DECL explicit Host(World& world);
};

/// A communicator for ranks on one machine. It reduces memory from its own `allocate` in place. It
/// adds in rank order, so its sums do not depend on how the data is cut into calls.
class SharedMemory : public detail::HostCollectives {
 public:
  /// Collective. Throws if the ranks are on several machines.
  DDP_DECL explicit SharedMemory(World& world);
};

/// A communicator over a ring of TCP connections. In an all-reduce each of W ranks sends 2(W - 1)/W
/// of the data, which is the least that any algorithm can.
class TcpRing : public detail::HostCollectives {
 public:
  /// Collective.
  DDP_DECL explicit TcpRing(World& world);

  /// Returns the bytes that this rank has sent round the ring, including each call's short header.
  [[nodiscard]] DDP_DECL std::int64_t bytes_sent() const;
};

}  // namespace ddp

#if !defined(DDP_SEPARATE_COMPILATION)
#include "ddp/policy/communicator/impl/host.ipp"
#endif

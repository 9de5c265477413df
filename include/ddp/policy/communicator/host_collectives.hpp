#pragma once

#include <cstddef>
#include <cstdint>
#include <ranges>
#include <span>

#include "ddp/count.hpp"
#include "ddp/detail/data_type.hpp"
#include "ddp/detail/scoped_timer.hpp"
#include "ddp/device/cpu/cpu.hpp"
#include "ddp/device/memory.hpp"
#include "ddp/error.hpp"
#include "ddp/half.hpp"
#include "ddp/policy/communicator/shard.hpp"
#include "ddp/policy/role.hpp"
#include "ddp/transport/exclusive_use.hpp"
#include "ddp/transport/operation.hpp"
#include "ddp/transport/point_to_point.hpp"
#include "ddp/world/call.hpp"
#include "ddp/world/link.hpp"
#include "ddp/world/payload.hpp"
#include "ddp/world/supervisor.hpp"
#include "ddp/world/transfer.hpp"
#include "ddp/world/world.hpp"

namespace ddp::detail {

/// A vector, an array, a span or the like, whose elements can be written.
template <class R>
concept WritableArray = PlainArray<R> && std::ranges::borrowed_range<R> &&
                        std::ranges::output_range<R, std::ranges::range_value_t<R>>;

template <class R>
concept SummableArray = WritableArray<R> && Summable<std::ranges::range_value_t<R>>;

/// A transport with a route of its own between two ranks. The others leave that to TCP.
template <class Transport>
concept CarriesParcels =
    requires(Transport& transport, std::span<std::byte> bytes) { transport.receive(bytes, 0); };

/// The calls of every host communicator, over a `Transport` that moves bytes.
///
/// Building one is collective, and so are most calls. Those work in place, on arrays of one
/// size on all ranks, and return when this rank's result is complete. One thread at a time.
template <class Transport>
class HostCollectives {
 public:
  using Role = role::Communicator;
  using Device = Cpu;

  // NOLINTBEGIN(cppcoreguidelines-missing-std-forward): arrays are written, never consumed.

  /// Replaces `data` by its sum over all ranks.
  template <SummableArray Array>
  void all_reduce(Array&& data) {
    Operation operation = describe("all_reduce", data);
    operation.sum_as<CounterpartOf<std::ranges::range_value_t<Array>>>();
    operation.gathers = true;
    run(operation);
  }

  /// Sums only this rank's shard (see `shard_of`), and returns it. The rest becomes unspecified.
  template <SummableArray Array>
  auto reduce_scatter(Array&& data) {
    Operation operation = describe("reduce_scatter", data);
    operation.sum_as<CounterpartOf<std::ranges::range_value_t<Array>>>();
    run(operation);
    return shard_of(data, supervisor_->rank(), supervisor_->size());
  }

  /// Copies each rank's shard of `data` to the same place on all ranks.
  template <WritableArray Array>
  void all_gather(Array&& data) {
    Operation operation = describe("all_gather", data);
    operation.gathers = true;
    run(operation);
  }

  template <WritableArray Array>
  void broadcast(Array&& data, Count root = 0) {
    Operation operation = describe("broadcast", data);
    operation.root = operation.call.root = checked_root(root, supervisor_->size());
    run(operation);
  }

  /// Not collective. Fills `data` from the next `send` of rank `from`, which must have its size.
  template <WritableArray Array>
  void receive(Array&& data, Count from) {
    const Operation operation = describe("receive", data);
    use_.run(*supervisor_, operation.call, [&] {
      point_to_point_.receive(operation.call, from, [&](const Link& link) {
        if constexpr (CarriesParcels<Transport>) {
          if (operation.data.size() > unannounced_bytes)
            send_all(*supervisor_, link, bytes_of('!'));
          transport_.receive(operation.data, link.peer);
        } else {
          receive_all(*supervisor_, link, operation.data);
        }
      });
    });
  }

  // NOLINTEND(cppcoreguidelines-missing-std-forward)

  /// Not collective. Returns when `data` may change, which may be only once rank `to` receives it.
  template <PlainArray Array>
  void send(const Array& data, Count to) {
    const std::span<const std::byte> bytes = std::as_bytes(elements_of(data));
    const Call call = call_for(send_name, data);
    use_.run(*supervisor_, call, [&] {
      point_to_point_.send(call, to, [&](const Link& link) {
        if constexpr (CarriesParcels<Transport>) {
          char answer = 0;
          if (bytes.size() > unannounced_bytes)
            receive_all(*supervisor_, link, writable_bytes_of(answer));
          transport_.send(bytes, link.peer);
        } else {
          send_all(*supervisor_, link, bytes);
        }
      });
    });
  }

  /// Zeroed memory on which the collectives are fastest.
  [[nodiscard]] Memory allocate(Count bytes) {
    if (bytes < 0) throw_error("cannot allocate ", bytes, " bytes");
    if (supervisor_->size() == 1) return allocate_on_host(static_cast<std::size_t>(bytes));
    return transport_.allocate(static_cast<std::size_t>(bytes));
  }

 protected:
  HostCollectives(World& world, CallName name)
      : supervisor_{&supervisor_of(world)},
        object_{supervisor_->next_object()},
        transport_{connect(world, name)},
        point_to_point_{supervisor_->guard([&] { return PointToPoint{world}; })} {}

  [[nodiscard]] const Transport& transport() const { return transport_; }

 private:
  /// A larger array goes into a transport's own route only once the receiver has answered. A wait
  /// in there could not be told from a deadlock.
  static constexpr std::size_t unannounced_bytes = 2048;

  static Transport connect(World& world, CallName name) {
    control_plane_of(world).barrier({.name = name});
    return supervisor_of(world).guard([&] { return Transport{world}; });
  }

  template <PlainArray Array>
  [[nodiscard]] Call call_for(CallName name, const Array& data) const {
    Call call = call_on<ElementOf<Array>>(name, elements_of(data).size_bytes());
    // A trainer's bucket must never be summed with an array of the program's own.
    call.object = UnloggedCalls::active() ? object_ + (1 << 30) : object_;
    return call;
  }

  template <class Array>
  [[nodiscard]] Operation describe(CallName name, Array& array) const {
    const std::span<std::ranges::range_value_t<Array>> data{array};
    return {.call = call_for(name, data),
            .data = std::as_writable_bytes(data),
            .element_bytes = sizeof(data.front())};
  }

  void run(const Operation& operation) {
    const ScopedTimer spell{Activity::waiting};
    use_.run(*supervisor_, operation.call, [&] {
      supervisor_->enter(operation.call);
      if (supervisor_->size() > 1) transport_.run(operation);
    });
  }

  Supervisor* supervisor_;
  std::int32_t object_;
  Transport transport_;
  PointToPoint point_to_point_;
  ExclusiveUse use_;
};

}  // namespace ddp::detail

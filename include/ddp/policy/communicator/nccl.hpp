#pragma once

#include <atomic>
#include <chrono>
#include <concepts>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <type_traits>
#include <utility>

#include <nccl.h>

#include "ddp/count.hpp"
#include "ddp/detail/bytes.hpp"
#include "ddp/detail/data_type.hpp"
#include "ddp/detail/meta.hpp"
#include "ddp/detail/text.hpp"
#include "ddp/device/cuda/cuda.hpp"
#include "ddp/device/cuda/memory.hpp"
#include "ddp/device/memory.hpp"
#include "ddp/error.hpp"
#include "ddp/half.hpp"
#include "ddp/model/device_span.hpp"
#include "ddp/policy/communicator/concept.hpp"
#include "ddp/policy/role.hpp"
#include "ddp/policy/stream.hpp"
#include "ddp/transport/nccl/session.hpp"
#include "ddp/transport/transport.hpp"
#include "ddp/world/call.hpp"
#include "ddp/world/call_log.hpp"
#include "ddp/world/collective_order.hpp"
#include "ddp/world/control_plane.hpp"
#include "ddp/world/payload.hpp"
#include "ddp/world/world.hpp"

namespace ddp {
namespace detail {

template <class Array>
using ElementIn = std::remove_pointer_t<decltype(std::declval<Array&>().data())>;

/// A `DeviceSpan`, or a `std::span` such as the one that a `Parameter` gives.
template <class Array>
concept ReadableDeviceArray =
    OneOf<Array, DeviceSpan<ElementIn<Array>>, std::span<ElementIn<Array>>> &&
    Plain<std::remove_const_t<ElementIn<Array>>>;

template <class Array>
concept DeviceArray = ReadableDeviceArray<Array> && !std::is_const_v<ElementIn<Array>>;

template <class Array>
concept SummableDeviceArray = DeviceArray<Array> && Summable<ElementIn<Array>>;

template <SummableDeviceArray Array>
constexpr ncclDataType_t nccl_type() {
  using T = ElementIn<Array>;
  constexpr bool is_wide = sizeof(T) == 8;
  if constexpr (Narrow<T>) {
    static_assert(OneOf<CounterpartOf<T>, bfloat16, float16>);
    return std::same_as<CounterpartOf<T>, bfloat16> ? ncclBfloat16 : ncclFloat16;
  } else if constexpr (std::floating_point<T>) {
    return is_wide ? ncclFloat64 : ncclFloat32;
  } else {  // A signed sum has the same bits as the unsigned one.
    return is_wide ? ncclUint64 : ncclUint32;
  }
}

}  // namespace detail

/// The options of `Nccl`.
struct NcclOptions {
  /// How long NCCL may take to connect the ranks, counted from when they have all arrived.
  std::chrono::duration<double> init_timeout = std::chrono::minutes{5};
};

/// A communicator for the ranks' GPUs, which uses the routes that NCCL finds best.
///
/// Every call that moves data, except `send` and `receive`, is collective, and works in place on
/// device memory of one size on all ranks. Like a kernel, a call is ordered on the stream that it
/// is given, and returns before it is done. Only one thread at a time may use the object.
class Nccl {
 public:
  using Role = role::Communicator;
  using Device = Cuda;

  /// Collective. Calls `select_gpu`, and connects the ranks.
  explicit Nccl(World& world, const NcclOptions& options = {})
      : world_{&world},
        object_{detail::supervisor_of(world).next_object()},
        session_{std::make_unique<detail::NcclSession>(world, options.init_timeout)},
        point_to_point_{std::make_unique<detail::PointToPoint>(world)} {}

  /// Replaces `data` by its sum over all ranks.
  template <detail::SummableDeviceArray Array>
  void all_reduce(Array data, Stream stream = {}) {
    run("all_reduce", data, stream, [&](ncclComm_t communicator) {
      return ncclAllReduce(data.data(), data.data(), data.size(), detail::nccl_type<Array>(),
                           ncclSum, communicator, stream.handle);
    });
  }

  /// Sums this rank's shard (see `shard_of`) and returns it. The rest becomes unspecified.
  template <detail::SummableDeviceArray Array>
  Array reduce_scatter(Array data, Stream stream = {}) {
    const auto own = shard(data, world_->rank());
    run("reduce_scatter", data, stream, [&](ncclComm_t communicator) {
      if (has_equal_shards(data)) {
        return ncclReduceScatter(data.data(), own.data(), own.size(), detail::nccl_type<Array>(),
                                 ncclSum, communicator, stream.handle);
      }
      return for_each_shard(data, [&](auto part, int owner) {
        return ncclReduce(part.data(), part.data(), part.size(), detail::nccl_type<Array>(),
                          ncclSum, owner, communicator, stream.handle);
      });
    });
    return {own.data(), own.size()};
  }

  /// Copies each rank's shard of `data` to the same place on all ranks.
  template <detail::DeviceArray Array>
  void all_gather(Array data, Stream stream = {}) {
    run("all_gather", data, stream, [&](ncclComm_t communicator) {
      if (has_equal_shards(data)) {
        const auto own = shard(data, world_->rank());
        return ncclAllGather(own.data(), data.data(), own.size_bytes(), ncclUint8, communicator,
                             stream.handle);
      }
      return for_each_shard(data, [&](auto part, int owner) {
        return ncclBroadcast(part.data(), part.data(), part.size_bytes(), ncclUint8, owner,
                             communicator, stream.handle);
      });
    });
  }

  /// Copies the `data` of rank `root` to all ranks.
  template <detail::DeviceArray Array>
  void broadcast(Array data, Count root = 0, Stream stream = {}) {
    const int from = detail::checked_root(root, world_->size());
    run(
        "broadcast", data, stream,
        [&](ncclComm_t communicator) {
          return ncclBroadcast(data.data(), data.data(), data.size_bytes(), ncclUint8, from,
                               communicator, stream.handle);
        },
        from);
  }

  /// Sends `data` to rank `to`. The stream waits until that rank receives it.
  template <detail::ReadableDeviceArray Array>
  void send(Array data, Count to, Stream stream = {}) {
    point_to_point_->send(describe(detail::send_name, data), to, [&](const detail::Link& /*link*/) {
      enqueue(data, stream, [&](ncclComm_t communicator) {
        return ncclSend(data.data(), data.size_bytes(), ncclUint8, static_cast<int>(to),
                        communicator, stream.handle);
      });
    });
  }

  /// Enqueues a receive. Returns once rank `from` has called `send` with an array of this size.
  template <detail::DeviceArray Array>
  void receive(Array data, Count from, Stream stream = {}) {
    point_to_point_->receive(describe("receive", data), from, [&](const detail::Link& /*link*/) {
      enqueue(data, stream, [&](ncclComm_t communicator) {
        return ncclRecv(data.data(), data.size_bytes(), ncclUint8, static_cast<int>(from),
                        communicator, stream.handle);
      });
    });
  }

  /// Sums a libtorch tensor. Its work goes on libtorch's current stream.
  template <detail::FrameworkTensor T>
  void all_reduce(const T& tensor) {
    detail::TensorAdapter<T>::template add<Device>(
        tensor, [&](auto data, Stream stream) { all_reduce(data, stream); });
  }

  /// Sums this rank's shard of a flattened libtorch tensor, and returns it.
  template <detail::FrameworkTensor T>
  T reduce_scatter(const T& tensor) {
    detail::TensorAdapter<T>::template add<Device>(
        tensor, [&](auto data, Stream stream) { reduce_scatter(data, stream); });
    return detail::TensorAdapter<T>::shard(tensor, world_->rank(), world_->size());
  }

  /// Gathers the shards of a flattened libtorch tensor.
  template <detail::FrameworkTensor T>
  void all_gather(const T& tensor) {
    detail::TensorAdapter<T>::template write<Device>(
        tensor, [&](auto data, Stream stream) { all_gather(data, stream); });
  }

  /// Copies the libtorch tensor of rank `root` to all ranks.
  template <detail::FrameworkTensor T>
  void broadcast(const T& tensor, Count root = 0) {
    detail::TensorAdapter<T>::template write<Device>(
        tensor, [&](auto data, Stream stream) { broadcast(data, root, stream); });
  }

  /// Sends a libtorch tensor.
  template <detail::FrameworkTensor T>
  void send(const T& tensor, Count to) {
    detail::TensorAdapter<T>::template read<Device>(
        tensor, [&](auto data, Stream stream) { send(data, to, stream); });
  }

  /// Fills a libtorch tensor.
  template <detail::FrameworkTensor T>
  void receive(const T& tensor, Count from) {
    detail::TensorAdapter<T>::template write<Device>(
        tensor, [&](auto data, Stream stream) { receive(data, from, stream); });
  }

  /// Returns zeroed memory on this rank's GPU.
  [[nodiscard]] Memory allocate(Count bytes) const {
    if (bytes < 0) detail::throw_error("cannot allocate ", bytes, " bytes");
    return detail::gpu_space(session_->gpu()).allocate(static_cast<std::size_t>(bytes));
  }

  /// Returns when the calls so far are done, and their results can be trusted.
  void wait() { session_->wait(); }

  /// Throws if the job has failed. Call it after waiting for a stream yourself, because a failure
  /// ends the running calls and leaves their arrays with unspecified values.
  void throw_if_failed() {
    session_->note_progress();
    session_->throw_if_failed();
  }

  /// Fails the job, unless it has failed already, and stops the calls that are running.
  void abort() { session_->abort(); }

 private:
  template <class Array>
  [[nodiscard]] std::span<detail::ElementIn<Array>> shard(const Array& data, int rank) const {
    return shard_of(std::span{data.data(), data.size()}, rank, world_->size());
  }

  [[nodiscard]] bool has_equal_shards(const auto& data) const {
    return data.size() % static_cast<std::size_t>(world_->size()) == 0;
  }

  /// NCCL scatters and gathers only equal shards, so unequal shards need a group with one call for
  /// each shard.
  [[nodiscard]] ncclResult_t for_each_shard(const auto& data, const auto& call) const {
    ncclResult_t result = ncclGroupStart();
    if (result != ncclSuccess) return result;
    for (int rank = 0; rank < world_->size() && (result == ncclSuccess || result == ncclInProgress);
         ++rank) {
      result = call(shard(data, rank), rank);
    }
    const ncclResult_t closed = ncclGroupEnd();
    return result == ncclSuccess || result == ncclInProgress ? closed : result;
  }

  /// Throws unless `data` is on this rank's GPU. A trainer has checked its own memory beforehand.
  template <class Array>
  [[nodiscard]] detail::Call describe(detail::CallName name, const Array& data) const {
    detail::Call call =
        detail::call_on<std::remove_const_t<detail::ElementIn<Array>>>(name, data.size_bytes());
    call.object = object_;
    if (!detail::UnloggedCalls::active() && data.size() > 0 &&
        detail::gpu_holding(data.data(), session_->gpu()) != session_->gpu()) {
      detail::throw_error(call, " needs memory on this rank's GPU");
    }
    return call;
  }

  template <class Array>
  void run(detail::CallName name, const Array& data, Stream stream,
           detail::NcclSession::Collective collective, int root = detail::Call::unstated) {
    detail::Call call = describe(name, data);
    call.root = root;
    const detail::ExclusiveUse use{*is_in_use_, detail::supervisor_of(*world_), call};
    // NCCL hangs or crashes on calls that differ. A trainer has compared its own beforehand.
    if (!detail::UnloggedCalls::active()) require_same_call(call);
    session_->throw_if_failed();
    if (data.size() == 0) return;
    detail::supervisor_of(*world_).run_recorded(
        call, stream.handle, [&] { session_->enqueue_in_order(stream.handle, collective); });
  }

  /// Collective. The call must also have one place among the buckets that the ranks share.
  void require_same_call(const detail::Call& call) const {
    using Position = detail::CollectiveOrder::Position;
    detail::Supervisor& supervisor = detail::supervisor_of(*world_);
    const Position own = supervisor.collective_order().position();
    const auto compare = [&](detail::Bytes& /*result*/, int rank, std::span<const std::byte> part) {
      const auto theirs = detail::read_as<Position>(part);
      if (theirs.group != own.group || theirs.started == own.started) return;
      supervisor.fail(
          detail::concat("NCCL needs one order of collectives, but ", call, " follows ",
                         own.started, " of the trainer's on ", supervisor.name(), " and ",
                         theirs.started, " on ", supervisor.topology().describe(rank),
                         "; make gradients ready at the same points of the closure on all ranks"));
    };
    detail::control_plane_of(*world_).combine(call, detail::bytes_of(own), compare);
  }

  void enqueue(const auto& data, Stream stream, detail::NcclSession::Collective collective) {
    session_->throw_if_failed();
    if (data.size() > 0) session_->enqueue(stream.handle, collective);
  }

  World* world_;
  std::int32_t object_;
  std::unique_ptr<detail::NcclSession> session_;
  std::unique_ptr<detail::PointToPoint> point_to_point_;
  std::unique_ptr<std::atomic<bool>> is_in_use_ = std::make_unique<std::atomic<bool>>();
};

}  // namespace ddp

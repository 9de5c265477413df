#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <span>
#include <utility>

#include "ddp/detail/bytes.hpp"
#include "ddp/detail/posix/file_descriptor.hpp"
#include "ddp/detail/posix/poll.hpp"
#include "ddp/detail/posix/tcp.hpp"
#include "ddp/device/memory.hpp"
#include "ddp/device/segment.hpp"
#include "ddp/policy/communicator/transport/operation.hpp"
#include "ddp/world/call.hpp"
#include "ddp/world/link.hpp"
#include "ddp/world/supervisor.hpp"
#include "ddp/world/transfer.hpp"
#include "ddp/world/wait.hpp"
#include "ddp/world/world.hpp"

namespace ddp::detail {

/// Collectives around a ring of TCP connections. Each rank sends to the next and receives from
/// the one before. A reduce-scatter or an all-gather takes W - 1 hops of one shard each.
class RingTransport {
 public:
  /// The listener exists only during this call, and only on the loopback interface. The world
  /// tells each rank where its neighbour calls from, so a stranger's connection is dropped.
  explicit RingTransport(World& world)
      : supervisor_{&supervisor_of(world)}, next_{neighbour(1)}, previous_{neighbour(-1)} {
    if (world.size() == 1) return;
    const FileDescriptor listener = listen_on_loopback();
    const auto listeners = world.all_gather(SocketAddress::of(listener));
    next_.socket = connect_to(listeners[static_cast<std::size_t>(next_.peer)]);
    const auto callers = world.all_gather(SocketAddress::of(next_.socket));
    const SocketAddress& caller = callers[static_cast<std::size_t>(previous_.peer)];
    previous_.socket = accept_from(listener, caller);
    for (Wait wait{*supervisor_}; !previous_.socket.is_open();) {
      wait.for_sockets(readable(listener));
      previous_.socket = accept_from(listener, caller);
    }
  }

  static Memory allocate(std::size_t bytes) { return allocate_on_host(bytes); }

  void run(const Operation& operation) {
    Call theirs;
    pass_on(bytes_of(operation.call), writable_bytes_of(theirs));
    supervisor_->expect_same(operation.call, previous_.peer, theirs);

    if (operation.is_broadcast()) broadcast(operation);
    if (operation.widening != nullptr) {
      reduce_scatter_widened(operation);
    } else if (operation.reduces()) {
      reduce_scatter(operation);
    }
    if (operation.gathers) all_gather(operation);
  }

  [[nodiscard]] std::int64_t bytes_sent() const { return bytes_sent_; }

 private:
  /// Received data is added while it is still in cache.
  static constexpr std::size_t piece_bytes = std::size_t{256} << 10U;

  [[nodiscard]] int neighbour(int distance) const {
    return (supervisor_->rank() + distance + supervisor_->size()) % supervisor_->size();
  }

  [[nodiscard]] std::span<std::byte> shard(const Operation& operation, int distance) const {
    return operation.shard(neighbour(distance), supervisor_->size());
  }

  Transfer start_sending(std::span<const std::byte> bytes) {
    bytes_sent_ += static_cast<std::int64_t>(bytes.size());
    return {*supervisor_, next_, bytes};
  }

  void pass_on(std::span<const std::byte> outgoing, std::span<std::byte> incoming) {
    Transfer transfer = start_sending(outgoing);
    transfer.receive(previous_, incoming);
    transfer.finish();
  }

  /// Shard s sets out from rank s + 1, gains each rank's part on its way, and ends at rank s.
  void reduce_scatter(const Operation& operation) {
    const std::span<std::byte> scratch = scratch_.as<std::byte>();
    for (int hop = 1; hop < supervisor_->size(); ++hop) {
      Transfer transfer = start_sending(shard(operation, -hop));
      const std::span<std::byte> arriving = shard(operation, -hop - 1);
      for (std::size_t done = 0; done < arriving.size(); done += piece_bytes) {
        const std::span<std::byte> piece = window(arriving, done, piece_bytes);
        transfer.receive(previous_, scratch.first(piece.size()));
        const std::array<std::byte*, 2> terms{scratch.data(), piece.data()};
        operation.sum({terms, std::span{terms}.last(1), piece.size() / operation.element_bytes});
      }
      transfer.finish();
    }
  }

  /// The same for 16-bit numbers. After the first hop the partial sums travel as `float`s, so that
  /// each sum is rounded once. They need room of their own, so a piece goes round at a time.
  void reduce_scatter_widened(const Operation& operation) {
    constexpr std::size_t narrow_bytes = piece_bytes / 2;
    const Widening& widening = *operation.widening;
    std::span<std::byte> sums = scratch_.as<std::byte>().first(piece_bytes);
    std::span<std::byte> spare = scratch_.as<std::byte>().last(piece_bytes);
    for (std::size_t done = 0; done < operation.shard(0, supervisor_->size()).size();
         done += narrow_bytes) {
      const auto piece = [&](int distance) {
        return window(shard(operation, distance), done, narrow_bytes);
      };
      const auto pair = [](void* to, const void* from, std::span<std::byte> narrow) {
        return Segments::of(to, from, std::ssize(narrow) / 2);
      };
      for (int hop = 1; hop < supervisor_->size(); ++hop) {
        const std::span<std::byte> own = piece(-hop - 1);
        if (hop == 1) {
          pass_on(piece(-1), spare.first(own.size()));
          widening.widen(pair(sums.data(), spare.data(), own));
        } else {
          pass_on(sums.first(2 * piece(-hop).size()), spare.first(2 * own.size()));
          std::swap(sums, spare);
        }
        widening.add(pair(sums.data(), own.data(), own));
      }
      widening.narrow(pair(piece(0).data(), sums.data(), piece(0)));
    }
  }

  void all_gather(const Operation& operation) {
    for (int hop = 1; hop < supervisor_->size(); ++hop) {
      pass_on(shard(operation, 1 - hop), shard(operation, -hop));
    }
  }

  /// Pieces follow each other round the ring, so that all links are busy at once.
  void broadcast(const Operation& operation) {
    for (std::size_t done = 0; done < operation.data.size(); done += piece_bytes) {
      const std::span<std::byte> piece = window(operation.data, done, piece_bytes);
      if (supervisor_->rank() != operation.call.root) receive_all(*supervisor_, previous_, piece);
      if (next_.peer != operation.call.root) start_sending(piece).finish();
    }
  }

  Supervisor* supervisor_;
  Link next_;
  Link previous_;
  Memory scratch_ = allocate_on_host(2 * piece_bytes);
  std::int64_t bytes_sent_ = 0;
};

}  // namespace ddp::detail

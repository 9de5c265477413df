/// Carries the sends of one rank to another of its machine.
///
/// A message travels in pieces, each with the message's `Call`, so that both ranks copy at once. A
/// piece goes through a small queue in shared memory, or else through the ranks' socket. The socket
/// serves until the receiver has mapped the queue, and whenever the queue stays full. So a send
/// blocks no sooner than on a socket alone, and needs nothing of the sender once it has returned.
#pragma once

#include <poll.h>
#include <sys/stat.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <utility>

#include "ddp/detail/bytes.hpp"
#include "ddp/detail/numeric.hpp"
#include "ddp/detail/posix/mapping.hpp"
#include "ddp/detail/posix/poll.hpp"
#include "ddp/device/cpu/streaming.hpp"
#include "ddp/error.hpp"
#include "ddp/transport/shared_buffer.hpp"
#include "ddp/world/call.hpp"
#include "ddp/world/link.hpp"
#include "ddp/world/supervisor.hpp"
#include "ddp/world/transfer.hpp"
#include "ddp/world/wait.hpp"

namespace ddp::detail {

/// Fails the job unless `sent` has the type and the size of `receive`, whose `root` is the sender.
inline void expect_matching_send(Supervisor& supervisor, const Call& receive, const Call& sent) {
  if (sent.type != receive.type || sent.count != receive.count)
    supervisor.fail_on_mismatch(receive, receive.root, sent);
}

/// The memory that a sender and a receiver share. Its pieces are numbered from 1.
struct SharedQueue {
  static constexpr std::size_t min_piece_bytes = std::size_t{8} << 10U;
  static constexpr std::size_t max_piece_bytes = std::size_t{128} << 10U;
  static constexpr std::uint32_t capacity = 8;
  /// On either route, this call stands in for a piece, and says that the next ones take the other.
  /// Piece 1 counts as such a call, which the receiver takes by mapping the queue.
  static constexpr Call change_of_route{};

  using Buffer = SharedBuffer<max_piece_bytes>;

  /// The number of the last piece that the receiver has finished with.
  std::atomic<std::uint32_t> taken;
  std::array<Buffer, capacity> buffers;

  static bool is_change_of_route(const Call& call) { return call.count == Call::unstated; }

  Buffer& buffer_of(std::uint32_t piece) { return buffers[piece % capacity]; }

  /// Maps the queue that `file` holds.
  static std::shared_ptr<SharedQueue> in(const MemoryFile& file) {
    return std::reinterpret_pointer_cast<SharedQueue>(file.map());
  }

  /// Calls `action` with each piece of `message`. There are four, unless that would make them too
  /// small or too large. An empty message has one piece.
  template <class Byte>
  static void for_each_piece(std::span<Byte> message, const auto& action) {
    const std::size_t limit =
        std::clamp(round_up(message.size() / 4, min_piece_bytes), min_piece_bytes, max_piece_bytes);
    for (; message.size() > limit; message = message.subspan(limit)) action(message.first(limit));
    action(message);
  }
};

/// Tells the receiver where the queue is. The sender may have closed the file by then, and the path
/// may lead to another, so the address also identifies the file.
struct QueueAddress {
  std::array<char, 64> path{};
  std::array<std::uint64_t, 2> device_and_inode{};

  /// Returns the identity of the file that is at `path` now, or zeros if there is none.
  [[nodiscard]] std::array<std::uint64_t, 2> look_up() const {
    struct stat status{};
    if (::stat(path.data(), &status) != 0) return {};
    return {status.st_dev, status.st_ino};
  }

  [[nodiscard]] bool is_valid() const {
    return device_and_inode.back() != 0 && look_up() == device_and_inode;
  }
};

/// The sender's end of a `SharedQueue` and of its socket.
class QueueSender {
 public:
  /// Makes the queue, and sends its address. Without memory for it, all pieces take the socket.
  QueueSender(Supervisor& supervisor, Link link)
      : supervisor_{&supervisor}, link_{std::move(link)} {
    QueueAddress address;
    try {
      const MemoryFile& file = file_.emplace(MemoryFile::create(sizeof(SharedQueue)));
      file.reserve(0, sizeof(SharedQueue));
      file.path().copy(address.path.data(), address.path.size() - 1);
      queue_ = SharedQueue::in(file);
      address.device_and_inode = address.look_up();
    } catch (const Error&) {
      file_.reset();
    }
    send_all(supervisor, link_, bytes_of(address));
  }

  /// Returns true only if a `send` of so many bytes would not wait.
  [[nodiscard]] bool is_ready_for(std::size_t bytes) const {
    return !uses_socket_ && bytes <= SharedQueue::min_piece_bytes && !seems_full();
  }

  /// Returns when `message` may change.
  void send(const Call& call, std::span<const std::byte> message) {
    SharedQueue::for_each_piece(message, [&](std::span<const std::byte> piece) {
      if (uses_socket_ ? is_queue_empty() : !await_room()) change_route();
      put(call, piece);
    });
    if (uses_socket_) return;
    // This is work for the next send, whose receiver may be waiting by then.
    if (seems_full()) look_at_receiver();
    queue_->buffer_of(sent_ + 1).prepare_to_write(message.size());
  }

 private:
  void look_at_receiver() { taken_ = queue_->taken.load(std::memory_order_acquire); }

  /// The last buffer is kept for the change of route.
  [[nodiscard]] bool seems_full() const { return sent_ - taken_ >= SharedQueue::capacity - 1; }

  bool is_queue_empty() {
    if (queue_) look_at_receiver();
    return taken_ == sent_;
  }

  /// Returns false if the queue stays full for as long as a wait goes without sleeping.
  bool await_room() {
    for (Wait wait{*supervisor_, shared_memory_spins}; seems_full(); look_at_receiver()) {
      if (wait.should_sleep()) return false;
    }
    return true;
  }

  void change_route() {
    put(SharedQueue::change_of_route, {});
    uses_socket_ = !uses_socket_;
    file_.reset();  // The receiver has mapped it.
  }

  void put(const Call& call, std::span<const std::byte> piece) {
    if (uses_socket_) {
      send_all(*supervisor_, link_, bytes_of(call));
      send_all(*supervisor_, link_, piece);
    } else {
      SharedQueue::Buffer& buffer = queue_->buffer_of(++sent_);
      buffer.write(call, piece);
      buffer.publish(sent_);
    }
  }

  Supervisor* supervisor_;
  Link link_;
  std::optional<MemoryFile> file_;
  std::shared_ptr<SharedQueue> queue_;
  bool uses_socket_ = true;
  std::uint32_t sent_ = 1;
  std::uint32_t taken_ = 0;  // This copy spares most sends a read of the receiver's cache line.
};

/// The receiver's end of a `SharedQueue` and of its socket.
class QueueReceiver {
 public:
  /// Waits for the queue's address. If the queue cannot be mapped, all pieces take the socket.
  QueueReceiver(Supervisor& supervisor, Link link)
      : supervisor_{&supervisor}, link_{std::move(link)} {
    QueueAddress address;
    receive_all(supervisor, link_, writable_bytes_of(address));
    if (!address.is_valid()) return;
    try {
      const MemoryFile file = MemoryFile::open(address.path.data());
      // The path may have changed files since the first look.
      if (address.is_valid()) queue_ = SharedQueue::in(file);
    } catch (const Error&) {
      return;
    }
    if (queue_) release_buffer();
  }

  /// Returns true only if a `receive` of so many bytes would not wait. It spins briefly for that.
  [[nodiscard]] bool is_ready_for(std::size_t bytes) const {
    if (uses_socket_ || bytes > SharedQueue::min_piece_bytes) return false;
    const SharedQueue::Buffer& next = next_buffer();
    Wait wait{*supervisor_, shared_memory_spins};
    for (int spin = 0; spin < shared_memory_spins; ++spin) {
      if (next.poll(bytes) == taken_ + 1) return !SharedQueue::is_change_of_route(next.call);
      static_cast<void>(wait.should_sleep());
    }
    return false;
  }

  /// Fails the job, before it writes to `message`, if the next send has another type or size.
  void receive(const Call& call, std::span<std::byte> message) {
    const bool streams = message.size() > cached_bytes;
    SharedQueue::for_each_piece(message, [&](std::span<std::byte> piece) {
      expect_matching_send(*supervisor_, call, await_piece(piece.size()));
      if (uses_socket_) return receive_all(*supervisor_, link_, piece);
      const std::span from{next_buffer().storage_for(piece.size()), piece.size()};
      streams ? copy_by_streaming(from, piece.data()) : copy_bytes(from, piece.data());
      release_buffer();
    });
    if (streams) finish_streaming();
  }

 private:
  [[nodiscard]] SharedQueue::Buffer& next_buffer() const { return queue_->buffer_of(taken_ + 1); }

  void release_buffer() { queue_->taken.store(++taken_, std::memory_order_release); }

  /// Follows the changes of route, and returns the call of the next piece.
  Call await_piece(std::size_t bytes) {
    for (Call sent;; uses_socket_ = !uses_socket_) {
      if (uses_socket_) {
        receive_all(*supervisor_, link_, writable_bytes_of(sent));
      } else {
        next_buffer().await(taken_ + 1, bytes, *supervisor_, [&] { require_sender(); });
        sent = next_buffer().call;
      }
      if (!SharedQueue::is_change_of_route(sent)) return sent;
      if (!uses_socket_) release_buffer();
    }
  }

  /// The sender writes to the socket only after it has put a change of route in the queue. So if
  /// the socket is readable and the queue is empty after that, the sender has closed its end.
  void require_sender() const {
    std::array conditions{readable(link_.socket)};
    sleep_until_any(conditions, {});
    if (conditions.front().revents != 0 && next_buffer().number != taken_ + 1)
      supervisor_->fail_on_lost_link(link_.peer);
  }

  Supervisor* supervisor_;
  Link link_;
  std::shared_ptr<SharedQueue> queue_;
  bool uses_socket_ = true;
  std::uint32_t taken_ = 0;
};

}  // namespace ddp::detail

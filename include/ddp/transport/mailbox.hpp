#pragma once

#include <poll.h>

#include <array>
#include <compare>
#include <condition_variable>
#include <cstddef>
#include <cstdint>
#include <deque>
#include <map>
#include <memory>
#include <mutex>
#include <new>
#include <optional>
#include <set>
#include <span>
#include <thread>
#include <utility>
#include <vector>

#include "ddp/detail/bytes.hpp"
#include "ddp/detail/clock.hpp"
#include "ddp/detail/data_type.hpp"
#include "ddp/detail/function_ref.hpp"
#include "ddp/detail/posix/poll.hpp"
#include "ddp/detail/posix/socket.hpp"
#include "ddp/detail/posix/thread.hpp"
#include "ddp/detail/scoped_timer.hpp"
#include "ddp/device/memory.hpp"
#include "ddp/error.hpp"
#include "ddp/model/shape.hpp"
#include "ddp/transport/shared_slots.hpp"
#include "ddp/world/connection_pool.hpp"
#include "ddp/world/supervisor.hpp"
#include "ddp/world/wait.hpp"
#include "ddp/world/world.hpp"

namespace ddp::detail {

/// Describes a message of a `Mailbox`. Only `tag`, `type` and `shape` mean anything to that.
struct Envelope {
  /// Messages with one tag are taken in the order in which they were sent.
  using Tag = std::array<std::int64_t, 4>;

  Tag tag{};
  DataType type{};
  Shape shape{0};
  Order order = Order::row_major;
  bool is_end = false;
  std::array<double, 2> numbers{};

  [[nodiscard]] std::size_t bytes() const { return type.size_of(shape.size()); }
};

/// Carries messages between ranks so that a sender never waits. A thread moves them over TCP in
/// both directions, whatever the program is doing. Within a machine only the envelope of a large
/// message goes that way, and its data lies in shared memory. One thread at a time may call it.
class Mailbox {
 public:
  struct Message {
    Envelope envelope;
    std::shared_ptr<std::byte> data{};
  };

  /// Makes a mailbox in which rank 0 sends to itself.
  Mailbox() = default;

  /// Collective. Each of `peers` must name this rank too.
  Mailbox(World& world, std::int32_t object, const std::set<int>& peers)
      : supervisor_{&supervisor_of(world)}, object_{object}, rank_{world.rank()} {
    ConnectionPool& pool = connection_pool_of(world);
    const ConnectionPool::Tag tag = pool.next_tag();
    const Topology& topology = supervisor_->topology();
    for (const int peer : peers) {
      if (peer == rank_) continue;
      peers_[peer].link = peer < rank_ ? pool.connect(peer, tag) : pool.accept(peer, tag);
      peers_[peer].is_near = topology.machine_of(peer) == topology.machine_of(rank_);
    }
    wake_.emplace();
    thread_ = start_helper_thread("ddp-pipeline", [this, &wake = *wake_] { run(wake); });
  }
  Mailbox(const Mailbox&) = delete;
  Mailbox& operator=(const Mailbox&) = delete;
  ~Mailbox() {
    if (!wake_) return;
    std::unique_lock lock{mutex_};
    is_stopping_ = true;
    lock.unlock();
    wake_->set();
    thread_.join();
  }

  /// Returns once `fill` has written the message's data, which is not called if there is none.
  void send(int to, const Envelope& envelope, FunctionRef<void(std::byte*)> fill) {
    Packet packet{{envelope}};
    Peer* peer = to != rank_ ? &peers_.at(to) : nullptr;
    if (peer != nullptr && peer->is_near && envelope.bytes() > most_bytes_in_socket) {
      packet.header.slot = peer->writer.write(envelope.bytes(), fill);
    } else if (packet.allocate()) {
      fill(packet.data.get());
    }
    const std::lock_guard lock{mutex_};
    if (peer == nullptr) return deliver(std::move(packet));
    peer->outgoing.push_back(std::move(packet));
    if (peer->outgoing.size() == 1) write(*peer);
    if (!peer->outgoing.empty() && wake_) wake_->set();
  }

  [[nodiscard]] bool has(const Envelope::Tag& tag) {
    const std::lock_guard lock{mutex_};
    return arrived_.contains(tag);
  }

  /// Waits for the next message with this tag, and leaves it where it is.
  Envelope peek(int from, const Envelope::Tag& tag) {
    std::unique_lock lock{mutex_};
    if (!arrived_.contains(tag)) await(lock, peers_.at(from), tag);
    return arrived_.at(tag).front().header.envelope;
  }

  /// Waits for the next message with this tag.
  Message take(int from, const Envelope::Tag& tag) {
    peek(from, tag);
    std::unique_lock lock{mutex_};
    std::deque<Packet>& queue = arrived_.at(tag);
    const Packet packet = std::move(queue.front());
    queue.pop_front();
    if (queue.empty()) arrived_.erase(tag);
    lock.unlock();
    if (!packet.is_in_slot()) return {packet.header.envelope, packet.data};
    try {
      return {packet.header.envelope, peers_.at(from).reader.open(packet.header.slot)};
    } catch (const Error&) {  // The memory is gone if the sender has died.
      supervisor_->await_cause(std::chrono::seconds{1});
      supervisor_->throw_if_failed();
      throw;
    }
  }

  /// Returns how long this rank has waited for messages so far.
  [[nodiscard]] Seconds waited() const { return waited_; }

  /// Returns the shared memory that this rank keeps for its messages.
  [[nodiscard]] std::int64_t bytes() const {
    std::size_t total = 0;
    for (const auto& peer : peers_) total += peer.second.writer.bytes();
    return static_cast<std::int64_t>(total);
  }

 private:
  static constexpr std::size_t most_bytes_in_socket = 4096;

  struct Header {
    Envelope envelope{};
    SlotAddress slot{};
  };

  /// A message on its way through a socket, where its data follows its header.
  struct Packet {
    Header header{};
    std::shared_ptr<std::byte> data{};
    std::size_t moved = 0;

    [[nodiscard]] bool is_in_slot() const { return header.slot.file.front() != '\0'; }
    [[nodiscard]] std::size_t data_bytes() const {
      return is_in_slot() ? 0 : header.envelope.bytes();
    }

    /// Returns false if the packet has no data.
    bool allocate() {
      static constexpr std::align_val_t alignment{Memory::alignment};
      if (data_bytes() == 0) return false;
      data = {static_cast<std::byte*>(::operator new(data_bytes(), alignment)),
              [](std::byte* start) { ::operator delete(start, alignment); }};
      return true;
    }

    /// Returns the next bytes to move, which are none once the packet is complete.
    std::span<std::byte> rest() {
      if (moved < sizeof header) return writable_bytes_of(header).subspan(moved);
      return std::span{data.get(), data_bytes()}.subspan(moved - sizeof header);
    }
  };

  struct Peer {
    Link link;
    bool is_near = false;
    SlotWriter writer;
    SlotReader reader;
    Packet incoming;  // Only the thread uses it.
    // The mutex guards these.
    std::deque<Packet> outgoing;
    std::uint64_t reads = 0;
    bool is_closed = false;
  };

  void deliver(Packet packet) {
    arrived_[packet.header.envelope.tag].push_back(std::move(packet));
    changed_.notify_one();
  }

  void await(std::unique_lock<std::mutex>& lock, const Peer& peer, const Envelope::Tag& tag) {
    const ScopedTimer timer{Activity::waiting};
    const Stopwatch watch;
    const auto is_over = [&] { return arrived_.contains(tag) || peer.is_closed; };
    const Call call{.name = "receive", .root = peer.link.peer, .object = object_};
    lock.unlock();
    supervisor_->between_two(call, [&] {
      std::uint64_t reads = 0;
      for (Wait wait{*supervisor_};;) {
        const bool sleeps = wait.should_sleep();
        std::unique_lock waiting{mutex_};
        if (changed_.wait_for(waiting, sleeps ? Wait::nap : Seconds{}, is_over)) return;
        // A long transfer is progress, and so no deadlock.
        if (std::exchange(reads, peer.reads) != peer.reads) wait = Wait{*supervisor_};
      }
    });
    waited_ += watch.elapsed();
    lock.lock();
    if (arrived_.contains(tag)) return;
    lock.unlock();
    supervisor_->fail_on_lost_link(peer.link.peer);
  }

  /// Writes what the socket takes. The mutex must be locked. A broken link shows in `read`.
  static void write(Peer& peer) {
    while (!peer.outgoing.empty()) {
      Packet& packet = peer.outgoing.front();
      const Moved sent = send_some(peer.link.socket, packet.rest());
      if (sent == 0) return;
      packet.moved += sent.value_or(0);
      if (!sent || packet.rest().empty()) peer.outgoing.pop_front();
    }
  }

  /// Reads what has arrived.
  void read(Peer& peer) {
    for (Packet& packet = peer.incoming;;) {
      const Moved received = receive_some(peer.link.socket, packet.rest());
      if (received == 0) return;
      packet.moved += received.value_or(0);
      if (packet.moved == sizeof packet.header) packet.allocate();
      const std::lock_guard lock{mutex_};
      ++peer.reads;
      peer.is_closed = !received;
      if (peer.is_closed) return changed_.notify_one();
      if (packet.rest().empty()) deliver(std::exchange(packet, {}));
    }
  }

  void run(const Event& wake) {
    try {
      for (std::vector<pollfd> conditions;;) {
        std::unique_lock lock{mutex_};
        if (is_stopping_) return;
        conditions.assign({wake.is_set()});
        for (auto& [rank, peer] : peers_) {
          write(peer);
          if (peer.is_closed) continue;
          conditions.push_back(readable(peer.link.socket));
          if (!peer.outgoing.empty()) conditions.push_back(writable(peer.link.socket));
        }
        lock.unlock();
        sleep_until_any(conditions, std::chrono::hours{1});
        if (conditions.front().revents != 0) wake.clear();
        for (auto& peer : peers_) read(peer.second);
      }
    } catch (...) {
      supervisor_->report(describe_current_exception(supervisor_->name()));
    }
  }

  Supervisor* supervisor_ = nullptr;
  std::int32_t object_ = 0;
  int rank_ = 0;
  Seconds waited_{};
  std::map<int, Peer> peers_;
  std::mutex mutex_;
  std::condition_variable changed_;
  std::map<Envelope::Tag, std::deque<Packet>> arrived_;
  bool is_stopping_ = false;
  std::optional<Event> wake_;
  std::thread thread_;
};

}  // namespace ddp::detail

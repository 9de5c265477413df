/// Messages between processes that have no world yet, and so no supervisor to wait with.
#pragma once

#include <poll.h>

#include <array>
#include <chrono>
#include <cstddef>
#include <span>
#include <type_traits>
#include <vector>

#include "ddp/detail/bytes.hpp"
#include "ddp/detail/clock.hpp"
#include "ddp/detail/posix/file_descriptor.hpp"
#include "ddp/detail/posix/poll.hpp"
#include "ddp/detail/posix/socket.hpp"

namespace ddp::detail {

/// A message of a fixed size, as it arrives.
template <Plain Message>
class Incoming {
 public:
  /// Reads what is there, and returns whether the message is whole. It closes a socket that has
  /// ended.
  bool read(FileDescriptor& socket) {
    const Moved moved = receive_some(socket, writable_bytes_of(message_).subspan(received_));
    if (!moved) socket = {};
    received_ += moved.value_or(0);
    return received_ == sizeof message_;
  }

  [[nodiscard]] const Message& message() const { return message_; }

 private:
  Message message_{};
  std::size_t received_ = 0;
};

/// A new socket has room for the whole handshake. If not, it is closed.
inline void send_at_once(FileDescriptor& socket, std::span<const std::byte> bytes) {
  if (send_some(socket, bytes) != bytes.size()) socket = {};
}

/// Sends or receives all of `bytes`. Returns false if the connection or the time ends first.
template <class Byte>
bool move_within(Seconds limit, const FileDescriptor& socket, std::span<Byte> bytes) {
  for (const Stopwatch watch; !bytes.empty();) {
    Moved moved;
    if constexpr (std::is_const_v<Byte>) {
      moved = send_some(socket, bytes);
    } else {
      moved = receive_some(socket, bytes);
    }
    if (!moved || (*moved == 0 && watch.elapsed() > limit)) return false;
    bytes = bytes.subspan(*moved);
    std::array condition{std::is_const_v<Byte> ? writable(socket) : readable(socket)};
    if (*moved == 0) sleep_until_any(condition, limit - watch.elapsed());
  }
  return true;
}

/// Sleeps until one of the gates and callers has something to do, but only briefly.
void nap_on(const auto&... parties) {
  std::vector<pollfd> conditions;
  (parties.add_conditions(conditions), ...);
  sleep_until_any(conditions, std::chrono::milliseconds{10});
}

}  // namespace ddp::detail

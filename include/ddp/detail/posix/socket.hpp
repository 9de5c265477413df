#pragma once

#include <sys/socket.h>
#include <sys/types.h>

#include <array>
#include <cerrno>
#include <cstddef>
#include <optional>
#include <span>
#include <utility>

#include "ddp/detail/posix/file_descriptor.hpp"

namespace ddp::detail {

/// Returns two connected sockets that have no address, so nothing else can reach them.
inline std::pair<FileDescriptor, FileDescriptor> socket_pair() {
  std::array<int, 2> ends{-1, -1};
  ::socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends.data());
  return {FileDescriptor{ends[0], "create a socket"}, FileDescriptor{ends[1], "create a socket"}};
}

/// The number of bytes sent or received, which may be 0. It is empty if the connection has closed.
using Moved = std::optional<std::size_t>;

inline Moved bytes_moved(ssize_t result) {
  if (result > 0) return static_cast<std::size_t>(result);
  if (result < 0 && (errno == EAGAIN || errno == EINTR)) return 0;
  return std::nullopt;
}

/// Sends what the socket will take. It never blocks, and never raises SIGPIPE.
inline Moved send_some(const FileDescriptor& socket, std::span<const std::byte> bytes) {
  if (bytes.empty()) return 0;
  return bytes_moved(
      ::send(socket.number(), bytes.data(), bytes.size(), MSG_DONTWAIT | MSG_NOSIGNAL));
}

/// Receives what has arrived. It never blocks.
inline Moved receive_some(const FileDescriptor& socket, std::span<std::byte> bytes) {
  if (bytes.empty()) return 0;
  return bytes_moved(::recv(socket.number(), bytes.data(), bytes.size(), MSG_DONTWAIT));
}

}  // namespace ddp::detail

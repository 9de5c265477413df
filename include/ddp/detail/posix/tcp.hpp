#pragma once

#include <linux/sockios.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/ioctl.h>
#include <sys/socket.h>

#include <algorithm>
#include <cerrno>
#include <utility>
#include <vector>

#include "ddp/detail/posix/directory.hpp"
#include "ddp/detail/posix/file_descriptor.hpp"
#include "ddp/detail/posix/socket_address.hpp"
#include "ddp/detail/text.hpp"

namespace ddp::detail {

inline void set_option(const FileDescriptor& socket, int level, int option, int value) {
  ::setsockopt(socket.number(), level, option, &value, sizeof value);
}

/// Returns no socket if the machine lacks the address's family. Accepted sockets inherit options.
inline FileDescriptor tcp_socket(const SocketAddress& address) {
  const int result = ::socket(address.is_ipv6() ? AF_INET6 : AF_INET,
                              SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
  if (result < 0 && errno == EAFNOSUPPORT) return {};
  FileDescriptor socket{result, "create a TCP socket"};
  set_option(socket, IPPROTO_TCP, TCP_NODELAY, 1);
  return socket;
}

/// Returns no socket if the port is taken or the address is not local. Port 0 picks a free port.
inline FileDescriptor try_to_listen(const SocketAddress& address) {
  FileDescriptor socket = tcp_socket(address);
  if (!socket.is_open()) return {};
  set_option(socket, SOL_SOCKET, SO_REUSEADDR, 1);  // The last job's connections may linger.
  if (address.is_ipv6()) set_option(socket, IPPROTO_IPV6, IPV6_V6ONLY, 0);
  if (address.pass_to(::bind, socket) == 0 && ::listen(socket.number(), SOMAXCONN) == 0)
    return socket;
  if (const int code = errno; code != EADDRINUSE && code != EADDRNOTAVAIL)
    throw_system_error(concat("listen on ", address), code);
  return {};
}

/// Starts to connect, without blocking. Returns no socket if that fails at once.
inline FileDescriptor connect_to(const SocketAddress& address) {
  FileDescriptor socket = tcp_socket(address);
  const bool has_begun =
      socket.is_open() && (address.pass_to(::connect, socket) == 0 || errno == EINPROGRESS);
  return has_begun ? std::move(socket) : FileDescriptor{};
}

/// Accepts a pending connection, if there is one. Only a lack of local resources is an error.
inline FileDescriptor accept_next(const FileDescriptor& listener) {
  const int result = ::accept4(listener.number(), nullptr, nullptr, SOCK_CLOEXEC);
  if (result < 0 && errno != EMFILE && errno != ENFILE && errno != ENOMEM) return {};
  return {result, "accept a connection"};
}

/// Returns whether the peer's kernel has yet to acknowledge some data. Closing a TCP socket with
/// unread input resets the connection, which would drop that data.
inline bool is_delivering(const FileDescriptor& socket) {
  tcp_info info{};
  socklen_t length = sizeof info;
  int bytes = 0;
  return ::getsockopt(socket.number(), IPPROTO_TCP, TCP_INFO, &info, &length) == 0 &&
         info.tcpi_state == TCP_ESTABLISHED && ::ioctl(socket.number(), SIOCOUTQ, &bytes) == 0 &&
         bytes > 0;
}

/// Returns whether any connection of this process is retransmitting or probing its peer.
inline bool is_any_retransmitting() {
  const std::vector<int> descriptors = open_descriptors();
  return std::any_of(descriptors.begin(), descriptors.end(), [](int descriptor) {
    tcp_info info{};
    socklen_t length = sizeof info;
    return ::getsockopt(descriptor, IPPROTO_TCP, TCP_INFO, &info, &length) == 0 &&
           (info.tcpi_retransmits > 0 || info.tcpi_probes > 0);
  });
}

}  // namespace ddp::detail

#pragma once

#include <arpa/inet.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/socket.h>

#include <cerrno>
#include <cstdint>
#include <utility>

#include "ddp/detail/posix/file_descriptor.hpp"

namespace ddp::detail {

using Port = std::uint16_t;

/// An IPv4 address in the form that the socket calls take.
class SocketAddress {
 public:
  static SocketAddress loopback(Port port) {
    SocketAddress result;
    result.address_.sin_family = AF_INET;
    result.address_.sin_addr.s_addr = htonl(INADDR_LOOPBACK);
    result.address_.sin_port = htons(port);
    return result;
  }

  static SocketAddress of(const FileDescriptor& socket) {
    SocketAddress result;
    socklen_t length = size;
    if (::getsockname(socket.number(), result.get(), &length) != 0) {
      throw_system_error("read a socket's address");
    }
    return result;
  }

  [[nodiscard]] Port port() const { return ntohs(address_.sin_port); }
  sockaddr* get() { return reinterpret_cast<sockaddr*>(&address_); }
  static constexpr socklen_t size = sizeof(sockaddr_in);

  friend bool operator==(const SocketAddress& a, const SocketAddress& b) {
    return a.address_.sin_addr.s_addr == b.address_.sin_addr.s_addr && a.port() == b.port();
  }

 private:
  sockaddr_in address_{};
};

inline FileDescriptor tcp_socket() {
  return {::socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0), "create a TCP socket"};
}

/// Listens on a free port of the loopback interface.
inline FileDescriptor listen_on_loopback() {
  FileDescriptor socket = tcp_socket();
  if (::bind(socket.number(), SocketAddress::loopback(0).get(), SocketAddress::size) != 0 ||
      ::listen(socket.number(), SOMAXCONN) != 0) {
    throw_system_error("listen on the loopback interface");
  }
  return socket;
}

/// Starts to connect, and returns at once. What is sent meanwhile waits for the connection.
inline FileDescriptor connect_to(SocketAddress address) {
  FileDescriptor socket = tcp_socket();
  const int enabled = 1;
  if (::setsockopt(socket.number(), IPPROTO_TCP, TCP_NODELAY, &enabled, sizeof enabled) != 0 ||
      (::connect(socket.number(), address.get(), SocketAddress::size) != 0 &&
       errno != EINPROGRESS)) {
    throw_system_error("connect to a peer");
  }
  return socket;
}

/// The next waiting connection, or none. One that is not from `expected` is dropped.
inline FileDescriptor accept_from(const FileDescriptor& listener, const SocketAddress& expected) {
  SocketAddress caller;
  socklen_t length = SocketAddress::size;
  const int result = ::accept4(listener.number(), caller.get(), &length, SOCK_CLOEXEC);
  if (result < 0 && (errno == EAGAIN || errno == EINTR || errno == ECONNABORTED)) return {};
  FileDescriptor socket{result, "accept a connection"};
  return caller == expected ? std::move(socket) : FileDescriptor{};
}

}  // namespace ddp::detail

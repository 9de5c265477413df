#pragma once

#include <arpa/inet.h>
#include <ifaddrs.h>
#include <netdb.h>
#include <netinet/in.h>
#include <sys/socket.h>

#include <array>
#include <cstdint>
#include <cstring>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "ddp/detail/posix/file_descriptor.hpp"
#include "ddp/detail/quoted.hpp"
#include "ddp/detail/text.hpp"
#include "ddp/error.hpp"

namespace ddp::detail {

using Port = std::uint16_t;

/// An IPv6 or IPv4 address and a port, by default IPv4's loopback. Its bytes are its wire format.
struct SocketAddress {
  /// An IPv4 address is mapped: ten bytes of 0, two of 255, and its own four.
  std::array<std::uint8_t, 16> ip{0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 255, 255, 127, 0, 0, 1};
  Port port = 0;

  /// Returns the wildcard address, which listens on every interface.
  static SocketAddress any(bool is_ipv6) {
    SocketAddress address{.ip = {}};
    if (!is_ipv6) address.ip[10] = address.ip[11] = 255;
    return address;
  }

  /// Returns nothing if the address is neither IPv4 nor IPv6.
  static std::optional<SocketAddress> from(const sockaddr* system) {
    SocketAddress address;
    if (system != nullptr && system->sa_family == AF_INET6) {
      const auto* six = reinterpret_cast<const sockaddr_in6*>(system);
      std::memcpy(address.ip.data(), &six->sin6_addr, 16);
      return address.at(ntohs(six->sin6_port));
    }
    if (system == nullptr || system->sa_family != AF_INET) return std::nullopt;
    const auto* four = reinterpret_cast<const sockaddr_in*>(system);
    std::memcpy(&address.ip[12], &four->sin_addr, 4);
    return address.at(ntohs(four->sin_port));
  }

  /// `query` is `getsockname` or `getpeername`. Returns nothing if the connection has closed.
  static std::optional<SocketAddress> of(const FileDescriptor& socket,
                                         decltype(::getsockname)* query = ::getsockname) {
    sockaddr_storage storage{};
    socklen_t length = sizeof storage;
    auto* system = reinterpret_cast<sockaddr*>(&storage);
    return query(socket.number(), system, &length) == 0 ? from(system) : std::nullopt;
  }

  [[nodiscard]] SocketAddress at(Port other_port) const { return {ip, other_port}; }
  [[nodiscard]] bool is_ipv6() const {
    return std::memcmp(ip.data(), SocketAddress{}.ip.data(), 12) != 0;
  }
  [[nodiscard]] bool is_loopback() const {
    return is_ipv6() ? std::memcmp(ip.data(), &in6addr_loopback, 16) == 0 : ip[12] == 127;
  }
  /// A link-local address means nothing without its interface, so it cannot be given to a peer.
  [[nodiscard]] bool is_link_local() const { return ip[0] == 0xfe && ip[1] >> 6U == 2; }

  /// Returns the result of `call`, which is `bind` or `connect`, for this address.
  [[nodiscard]] int pass_to(decltype(::connect)* call, const FileDescriptor& socket) const {
    if (is_ipv6()) {
      sockaddr_in6 six{AF_INET6, htons(port), 0, {}, 0};
      std::memcpy(&six.sin6_addr, ip.data(), 16);
      return call(socket.number(), reinterpret_cast<sockaddr*>(&six), sizeof six);
    }
    sockaddr_in four{AF_INET, htons(port), {}, {}};
    std::memcpy(&four.sin_addr, &ip[12], 4);
    return call(socket.number(), reinterpret_cast<sockaddr*>(&four), sizeof four);
  }

  friend bool operator==(const SocketAddress&, const SocketAddress&) = default;
};

inline void append(std::string& text, const SocketAddress& address) {
  std::array<char, INET6_ADDRSTRLEN> digits{};
  const bool is_ipv6 = address.is_ipv6();
  ::inet_ntop(is_ipv6 ? AF_INET6 : AF_INET, &address.ip[is_ipv6 ? 0 : 12], digits.data(),
              digits.size());
  text += concat(is_ipv6 ? "[" : "", digits.data(), is_ipv6 ? "]:" : ":", address.port);
}

/// Resolves a name or a literal, which may be in brackets. Returns no address if the lookup fails.
inline std::vector<SocketAddress> resolve(std::string host) {
  if (host.starts_with('[') && host.ends_with(']')) host = host.substr(1, host.size() - 2);
  addrinfo hints{};
  hints.ai_socktype = SOCK_STREAM;
  addrinfo* first = nullptr;
  if (::getaddrinfo(host.c_str(), nullptr, &hints, &first) != 0) return {};
  const std::unique_ptr<addrinfo, void (*)(addrinfo*)> owner{first, ::freeaddrinfo};
  std::vector<SocketAddress> addresses;
  for (const addrinfo* entry = first; entry != nullptr; entry = entry->ai_next) {
    if (const auto address = SocketAddress::from(entry->ai_addr)) addresses.push_back(*address);
  }
  return addresses;
}

/// Returns the IPv4 address of a network interface, or else its IPv6 one. Throws if it has neither.
inline SocketAddress address_of_interface(std::string_view name) {
  ifaddrs* first = nullptr;
  if (::getifaddrs(&first) != 0) throw_system_error("list the network interfaces");
  const std::unique_ptr<ifaddrs, void (*)(ifaddrs*)> owner{first, ::freeifaddrs};
  std::optional<SocketAddress> found;
  std::string others;
  for (const ifaddrs* entry = first; entry != nullptr; entry = entry->ifa_next) {
    const std::optional<SocketAddress> address = SocketAddress::from(entry->ifa_addr);
    if (!address || address->is_link_local()) continue;
    if (entry->ifa_name == name && (!found || (found->is_ipv6() && !address->is_ipv6())))
      found = address;
    if (const std::string quoted = concat(" ", Quoted{entry->ifa_name});
        others.find(quoted) == std::string::npos)
      others += quoted;
  }
  if (!found)
    throw_error("no network interface ", Quoted{name}, " has an address; these have:", others);
  return *found;
}

}  // namespace ddp::detail

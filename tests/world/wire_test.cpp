// The handshake, and what outsiders and broken peers can send.
#include <sys/socket.h>
#include <unistd.h>

#include <array>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <limits>
#include <random>
#include <span>
#include <string>
#include <string_view>
#include <thread>
#include <utility>
#include <vector>

#include <doctest/doctest.h>

#include "ddp/detail/posix/tcp.hpp"
#include "ddp/detail/sha256.hpp"
#include "ddp/detail/utf8.hpp"
#include "ddp/world/call_log.hpp"
#include "ddp/world/cluster/rendezvous.hpp"
#include "ddp/world/connection_pool.hpp"
#include "ddp/world/membership.hpp"
#include "ddp/world/world.hpp"

#include "tests/fuzz/parsers.hpp"
#include "tests/support/checks.hpp"
#include "tests/support/cluster.hpp"

namespace {

namespace detail = ddp::detail;
using namespace std::chrono_literals;
using test::port_of;

std::string hex(const detail::Digest& digest) {
  std::string text;
  for (const std::byte byte : digest)
    detail::append_hex(text, std::to_integer<unsigned char>(byte));
  return text;
}

TEST_CASE("SHA-256 and HMAC have the values of FIPS 180-4 and RFC 4231") {
  CHECK(hex(detail::sha256("abc")) ==
        "ba7816bf8f01cfea414140de5dae2223b00361a396177a9cb410ff61f20015ad");
  CHECK(hex(detail::sha256("abcdbcdecdefdefgefghfghighijhijkijkljklmklmnlmnomnopnopq")) ==
        "248d6a61d20638b8e5c026930c3e6039a33ce45964ff2167f6ecedd419db06c1");
  detail::Digest key{};
  std::memcpy(key.data(), "Jefe", 4);
  const std::string_view message = "what do ya want for nothing?";
  CHECK(hex(detail::hmac(key, {std::as_bytes(std::span{message})})) ==
        "5bdcc146bf60754e6a042426089575c75a003f089d2739839dec58b964ec3843");
}

TEST_CASE("an acceptor drops garbage, floods, silence and replays, and still accepts its job") {
  detail::FileDescriptor listener = detail::try_to_listen({});
  const std::array address{detail::SocketAddress{}.at(port_of(listener))};
  const auto credentials = detail::Credentials::of("job", detail::sha256("secret"));
  detail::Acceptor acceptor{std::move(listener), credentials};
  const auto is_dropped_after = [&](std::span<const std::byte> bytes) {
    const detail::FileDescriptor outsider = detail::connect_to(address.front());
    for (std::array<std::byte, 256> ignored{}; detail::receive_some(outsider, ignored);
         bytes = bytes.subspan(detail::send_some(outsider, bytes).value_or(0))) {
      if (!acceptor.accept().empty()) return false;
    }
    return true;
  };
  CHECK(is_dropped_after(std::vector<std::byte>(1U << 22U, std::byte{0xff})));
  CHECK(is_dropped_after(detail::bytes_of(
      detail::Response::to(detail::Challenge::from(credentials), {}, credentials))));

  std::vector<detail::FileDescriptor> silent;
  while (silent.size() < detail::Acceptor::max_pending + 20) {
    silent.push_back(detail::connect_to(address.front()));
    CHECK(acceptor.accept().empty());
  }
  std::vector<pollfd> watched;
  acceptor.add_conditions(watched);
  CHECK(watched.size() <= detail::Acceptor::max_pending + 1);

  std::vector<int> ranks;
  for (detail::Connector connector{address, {.rank = 5}, credentials};
       !connector.advance().is_open();) {
    for (const detail::Acceptor::Accepted& accepted : acceptor.accept())
      ranks.push_back(accepted.peer_info.rank);
  }
  CHECK(ranks == std::vector{5});
}

TEST_CASE("a connector does not trust a listener that cannot prove the secret") {
  const detail::FileDescriptor listener = detail::try_to_listen({});
  const auto credentials = detail::Credentials::of("job", detail::sha256("secret"));
  detail::Connector connector{
      std::array{detail::SocketAddress{}.at(port_of(listener))}, {}, credentials};
  detail::FileDescriptor impostor;
  while (!impostor.is_open()) impostor = detail::accept_next(listener);
  detail::send_some(impostor, detail::bytes_of(detail::Challenge::from(credentials)));
  detail::send_some(impostor, detail::Digest{});
  bool was_fooled = false;
  while (!was_fooled && !connector.was_refused()) was_fooled = connector.advance().is_open();
  CHECK(!was_fooled);
}

/// Sends garbage until it is dropped. Returns whether an acceptor had sent it a challenge.
bool send_garbage(const detail::SocketAddress& address) {
  const detail::FileDescriptor outsider = detail::connect_to(address);
  detail::Challenge challenge;
  if (!detail::transfer_within(10s, outsider, detail::writable_bytes_of(challenge))) return false;
  const std::vector<std::byte> garbage(1U << 16U, std::byte{0xff});
  while (detail::transfer_within(10s, outsider, std::span{garbage})) continue;
  return true;
}

/// Returns the addresses at which this process listens.
std::vector<detail::SocketAddress> listening_addresses() {
  std::vector<detail::SocketAddress> addresses;
  for (int file = 0; file < 256; ++file) {
    int listens = 0;
    socklen_t length = sizeof listens;
    if (::getsockopt(file, SOL_SOCKET, SO_ACCEPTCONN, &listens, &length) == 0 && listens != 0)
      addresses.push_back(detail::SocketAddress{}.at(port_of({::dup(file), "copy a socket"})));
  }
  return addresses;
}

TEST_CASE("outsiders harm neither a rendezvous nor a running job") {
  const std::vector<detail::JobEnvironment> job = test::job_on("abc");
  const test::Rank body = [](ddp::World& world) {
    detail::connection_pool_of(world);
    world.barrier();
    if (world.rank() == 0) {
      int acceptors = 0;
      for (const detail::SocketAddress& address : listening_addresses())
        acceptors += send_garbage(address) ? 1 : 0;
      CHECK(acceptors == 3);
    }
    CHECK(world.split(0, -world.rank()).sum(1) == 3);
  };
  const std::jthread root{[&] { CHECK(test::errors_of({job[0]}, body).front() == "no error"); }};
  const std::vector<detail::SocketAddress> point = detail::RendezvousPoint{job[0], 0}.addresses();
  for (std::size_t i = 0; !send_garbage(point[i % point.size()]); ++i)
    std::this_thread::sleep_for(1ms);
  CHECK(test::errors_of({job[1], job[2]}, body) == std::vector<std::string>(2, "no error"));
}

TEST_CASE("an oversized frame from a rank is refused before anything is allocated") {
  std::vector<detail::Membership> members = detail::connect_locally(2);
  const detail::FileDescriptor& peer = members[1].data_links.front().socket;
  detail::send_some(peer, detail::bytes_of(detail::Call{.name = "barrier"}));
  detail::send_some(peer, detail::bytes_of(std::uint64_t{1} << 60U));
  ddp::World world = ddp::detail::make_world(std::move(members[0]), {});
  test::check_mentions(test::error_of([&] { world.barrier(); }), {"the world's limit is"});
}

TEST_CASE("a list of ranks takes any number that a heartbeat may hold") {
  using Limits = std::numeric_limits<std::int64_t>;
  CHECK(detail::describe_others({{1}, {2}, {Limits::max()}, {Limits::min()}}) ==
        "; ranks 1-2, 9223372036854775807, -9223372036854775808 were in launch (call 0)");
}

TEST_CASE("the wire's checks hold on noise") {
  std::mt19937 random{1};  // NOLINT(cert-msc32-c, cert-msc51-cpp)
  int tables = 0;
  for (int trial = 0; trial < 2000; ++trial) {
    std::string bytes(random() % 1500, '\0');
    for (char& byte : bytes) byte = static_cast<char>(random() % 40 == 0 ? random() % 3 : 0);
    tables += test::fuzz_wire(bytes) ? 1 : 0;
  }
  CHECK(tables > 0);
}

}  // namespace

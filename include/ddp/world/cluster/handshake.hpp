/// How two ranks prove to each other that they know their job's secret, without sending it. Every
/// message has a fixed size, so a stranger cannot make a rank read or allocate more.
#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>
#include <type_traits>

#include "ddp/detail/bytes.hpp"
#include "ddp/detail/posix/machine.hpp"
#include "ddp/detail/sha256.hpp"

namespace ddp::detail {

/// What the ranks of one meeting have in common.
struct Credentials {
  /// Public: it lets a caller pass over other jobs without a word.
  Digest meeting{};
  Digest key{};

  static Credentials of(std::string_view meeting_name, const Digest& secret) {
    const Digest meeting = sha256(meeting_name);
    return {meeting, hmac(secret, {meeting})};
  }
};

/// Text of a fixed size, padded with zeros.
template <std::size_t Size>
struct WireText {
  std::array<char, Size> characters{};

  static WireText of(std::string_view text) {
    WireText wire;
    text.copy(wire.characters.data(), Size);
    return wire;
  }

  /// With a question mark for whatever is not printable ASCII.
  [[nodiscard]] std::string text() const {
    std::string result{characters.begin(), std::find(characters.begin(), characters.end(), '\0')};
    for (char& character : result)
      character = character >= ' ' && character <= '~' ? character : '?';
    return result;
  }
};

using HostName = WireText<64>;

/// Who is calling, and why.
struct Introduction {
  std::int32_t rank = 0;
  std::int32_t size = 0;
  /// Tells apart several connections between the same two ranks.
  std::int32_t line = 0;
  std::int32_t restarts = 0;
  HostName host{};
  Digest machine{};
};

/// The listener speaks first.
struct Challenge {
  /// The version of all that ranks send each other is in it.
  static constexpr std::array<char, 8> current_protocol{'d', 'd', 'p', ' ', 'v', '2', '\r', '\n'};

  std::array<char, 8> protocol = current_protocol;
  Digest meeting{};
  Digest nonce{};

  static Challenge from(const Credentials& credentials) {
    return {.meeting = credentials.meeting, .nonce = random_digest()};
  }

  [[nodiscard]] bool is_from(const Credentials& credentials) const {
    return protocol == current_protocol && meeting == credentials.meeting;
  }
};

/// The caller's answer. The listener then sends a `Digest`: its own proof.
struct Response {
  Introduction introduction{};
  Digest nonce{};
  Digest proof{};

  static Response to(const Challenge& challenge, const Introduction& introduction,
                     const Credentials& credentials) {
    Response response{introduction, random_digest()};
    response.proof = response.proof_by('c', challenge, credentials);
    return response;
  }

  [[nodiscard]] bool is_valid(const Challenge& challenge, const Credentials& credentials) const {
    return same_digest(proof, proof_by('c', challenge, credentials));
  }

  [[nodiscard]] Digest listeners_proof(const Challenge& challenge,
                                       const Credentials& credentials) const {
    return proof_by('l', challenge, credentials);
  }

 private:
  /// The role keeps one side's proof from serving as the other's, and the nonces from serving
  /// twice.
  [[nodiscard]] Digest proof_by(char role, const Challenge& challenge,
                                const Credentials& credentials) const {
    return hmac(credentials.key,
                {bytes_of(role), bytes_of(challenge), bytes_of(introduction), nonce});
  }
};

static_assert(std::has_unique_object_representations_v<Challenge> &&
                  std::has_unique_object_representations_v<Response>,
              "they are sent as they are");

}  // namespace ddp::detail

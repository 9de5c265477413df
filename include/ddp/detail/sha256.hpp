#pragma once

#include <array>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <span>
#include <string_view>

#include "ddp/detail/bytes.hpp"

namespace ddp::detail {

using Digest = std::array<std::byte, 32>;

/// SHA-256, as in FIPS 180-4. It is for short messages, and is not fast.
class Sha256 {
 public:
  static constexpr std::size_t block_bytes = 64;

  Sha256& add(std::span<const std::byte> bytes) {
    for (const std::byte byte : bytes) {
      std::uint32_t& word = words_[length_ % block_bytes / 4];
      word = word << 8U | std::to_integer<std::uint32_t>(byte);
      if (++length_ % block_bytes == 0) compress();
    }
    return *this;
  }

  [[nodiscard]] Digest finish() {
    const std::uint64_t bits = 8 * length_;
    add(bytes_of(std::byte{0x80}));
    while (length_ % block_bytes != block_bytes - sizeof bits) add(bytes_of(std::byte{}));
    for (unsigned shift = 64; shift > 0;)
      add(bytes_of(static_cast<std::byte>(bits >> (shift -= 8))));
    Digest digest{};
    for (std::size_t i = 0; i < digest.size(); ++i)
      digest[i] = static_cast<std::byte>(state_[i / 4] >> (24 - 8 * (i % 4)));
    return digest;
  }

 private:
  // clang-format off
  static constexpr std::array<std::uint32_t, 64> round_constants{
      0x428a2f98, 0x71374491, 0xb5c0fbcf, 0xe9b5dba5, 0x3956c25b, 0x59f111f1, 0x923f82a4,
      0xab1c5ed5, 0xd807aa98, 0x12835b01, 0x243185be, 0x550c7dc3, 0x72be5d74, 0x80deb1fe,
      0x9bdc06a7, 0xc19bf174, 0xe49b69c1, 0xefbe4786, 0x0fc19dc6, 0x240ca1cc, 0x2de92c6f,
      0x4a7484aa, 0x5cb0a9dc, 0x76f988da, 0x983e5152, 0xa831c66d, 0xb00327c8, 0xbf597fc7,
      0xc6e00bf3, 0xd5a79147, 0x06ca6351, 0x14292967, 0x27b70a85, 0x2e1b2138, 0x4d2c6dfc,
      0x53380d13, 0x650a7354, 0x766a0abb, 0x81c2c92e, 0x92722c85, 0xa2bfe8a1, 0xa81a664b,
      0xc24b8b70, 0xc76c51a3, 0xd192e819, 0xd6990624, 0xf40e3585, 0x106aa070, 0x19a4c116,
      0x1e376c08, 0x2748774c, 0x34b0bcb5, 0x391c0cb3, 0x4ed8aa4a, 0x5b9cca4f, 0x682e6ff3,
      0x748f82ee, 0x78a5636f, 0x84c87814, 0x8cc70208, 0x90befffa, 0xa4506ceb, 0xbef9a3f7,
      0xc67178f2};
  // clang-format on

  void compress() {
    for (std::size_t i = 16; i < words_.size(); ++i) {
      const std::uint32_t far = words_[i - 15];
      const std::uint32_t near = words_[i - 2];
      words_[i] = words_[i - 16] + (std::rotr(far, 7) ^ std::rotr(far, 18) ^ far >> 3U) +
                  words_[i - 7] + (std::rotr(near, 17) ^ std::rotr(near, 19) ^ near >> 10U);
    }
    std::array<std::uint32_t, 8> working = state_;
    for (std::size_t i = 0; i < words_.size(); ++i) {
      const auto [a, b, c, d, e, f, g, h] = working;
      const std::uint32_t first = h + (std::rotr(e, 6) ^ std::rotr(e, 11) ^ std::rotr(e, 25)) +
                                  ((e & f) ^ (~e & g)) + round_constants[i] + words_[i];
      const std::uint32_t second =
          (std::rotr(a, 2) ^ std::rotr(a, 13) ^ std::rotr(a, 22)) + ((a & b) ^ (a & c) ^ (b & c));
      working = {first + second, a, b, c, d + first, e, f, g};
    }
    for (std::size_t i = 0; i < state_.size(); ++i) state_[i] += working[i];
  }

  std::array<std::uint32_t, 8> state_{0x6a09e667, 0xbb67ae85, 0x3c6ef372, 0xa54ff53a,
                                      0x510e527f, 0x9b05688c, 0x1f83d9ab, 0x5be0cd19};
  std::array<std::uint32_t, 64> words_{};  // It holds the partial block, then its schedule.
  std::uint64_t length_ = 0;
};

inline Digest sha256(std::string_view text) {
  return Sha256{}.add(std::as_bytes(std::span{text})).finish();
}

/// Returns the HMAC (RFC 2104) of the concatenated parts.
inline Digest hmac(const Digest& key, std::initializer_list<std::span<const std::byte>> parts) {
  const auto keyed = [&](std::byte pad) {
    Sha256 hash;
    for (std::size_t i = 0; i < Sha256::block_bytes; ++i)
      hash.add(bytes_of(i < key.size() ? key[i] ^ pad : pad));
    return hash;
  };
  Sha256 inner = keyed(std::byte{0x36});
  for (const std::span<const std::byte> part : parts) inner.add(part);
  return keyed(std::byte{0x5c}).add(inner.finish()).finish();
}

/// Compares in constant time, so that timing does not reveal where the digests differ.
inline bool same_digest(const Digest& a, const Digest& b) {
  volatile unsigned difference = 0;
  for (std::size_t i = 0; i < a.size(); ++i)
    difference = difference | std::to_integer<unsigned>(a[i] ^ b[i]);
  return difference == 0;
}

}  // namespace ddp::detail

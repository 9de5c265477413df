#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <span>

#include "ddp/detail/annotations.hpp"
#include "ddp/detail/bytes.hpp"
#include "ddp/device/cpu/simd/dispatch.hpp"
#include "ddp/device/cpu/simd/pack.hpp"

namespace ddp::detail {

struct RefillKernel {
  std::byte* buffer = nullptr;
  std::span<std::byte> old_contents;
  std::span<const std::byte> new_contents;

  template <class Isa>
  DDP_INLINE void run() const {
    // These are copies, since stores through `std::byte` could alias the members.
    const auto [slot, to, from] = *this;
    const std::size_t common = std::min(to.size(), from.size());
    std::size_t at = 0;
    for (; at + Isa::vector_bytes <= common; at += Isa::vector_bytes) {
      prefetch_ahead(&from[at]);
      copy_vector<Isa>(slot + at, &to[at]);
      copy_vector<Isa>(&from[at], slot + at);
    }
    copy_bytes({slot + at, to.size() - at}, to.subspan(at).data());
    copy_bytes(from.subspan(at), slot + at);
  }

  template <class Isa>
  DDP_INLINE static void copy_vector(const std::byte* from, std::byte* to) {
    typename VectorOf<std::uint32_t, Isa::vector_bytes / sizeof(std::uint32_t)>::Type vector{};
    std::memcpy(&vector, from, sizeof vector);
    Isa::pin(vector);
    std::memcpy(to, &vector, sizeof vector);
  }
};

/// Copies the start of `buffer` to `old_contents`, and then `new_contents` to the start of
/// `buffer`. It does both in one pass, so that the reads from main memory overlap those from
/// another core.
inline void refill(std::byte* buffer, std::span<std::byte> old_contents,
                   std::span<const std::byte> new_contents) {
  RefillKernel kernel{buffer, old_contents, new_contents};
  run_simd(kernel);
}

}  // namespace ddp::detail

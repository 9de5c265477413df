#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <cstring>

#include "ddp/device/fingerprint.hpp"
#include "ddp/device/segment.hpp"

namespace ddp::detail {

/// Returns the terms of `count` elements, and notes the first that is not finite.
template <class Word>
std::uint64_t fingerprint_run(const FingerprintJob& job, const std::byte* elements,
                              std::int64_t place, std::int64_t count) {
  const auto exponent = static_cast<Word>(job.exponent);
  std::uint64_t sum = 0;
  for (std::int64_t i = 0; i < count; ++i, elements += sizeof(Word)) {
    Word bits = 0;
    std::memcpy(&bits, elements, sizeof bits);
    sum += fingerprint_term(bits, place + i);
    if ((bits & exponent) == exponent && job.non_finite != nullptr) [[unlikely]]
      *job.non_finite = std::max(*job.non_finite, ~static_cast<std::uint64_t>(place + i));
  }
  return sum;
}

template <class Word>
void add_fingerprint(const FingerprintJob& job) {
  constexpr std::int64_t block = Sampling::block;
  constexpr std::int64_t width = sizeof(Word);
  const std::int64_t stride = job.sampling.period * block;
  std::uint64_t sum = 0;
  for (const Segment& segment : job.segments) {
    const auto* elements = static_cast<const std::byte*>(segment.source);
    const std::int64_t first = job.first_place + segment.offset - job.segments.start;
    const std::int64_t end = first + segment.size;
    for (std::int64_t at = job.sampling.next_block(first / block) * block; at < end; at += stride) {
      // The processor would not foresee the jump to the next block.
      for (std::int64_t next = at + stride; next < std::min(end, at + stride + block);
           next += 64 / width)
        __builtin_prefetch(elements + (next - first) * width);
      const std::int64_t start = std::max(at, first);
      sum += fingerprint_run<Word>(job, elements + (start - first) * width, start,
                                   std::min(at + block, end) - start);
    }
  }
  *job.sum += sum * static_cast<std::uint64_t>(job.factor);
}

}  // namespace ddp::detail

#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <cstring>

#include "ddp/device/fingerprint.hpp"
#include "ddp/device/segment.hpp"

namespace ddp::detail {

/// Returns the sum of the terms of `count` elements, and records the first that is not finite.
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
  struct Run {
    const std::byte* elements = nullptr;
    std::int64_t place = 0;
    std::int64_t count = 0;
  } pending;
  std::uint64_t sum = 0;
  // The hardware prefetcher cannot predict the jump to the next run, so this fetches one ahead.
  const auto advance_to = [&](const Run& next) {
    for (std::int64_t byte = 0; stride > block && byte < next.count * width; byte += 64)
      __builtin_prefetch(next.elements + byte);
    sum += fingerprint_run<Word>(job, pending.elements, pending.place, pending.count);
    pending = next;
  };
  std::int64_t at = job.sampling.next_block(job.first_place / block) * block;
  for (const Segment& segment : job.segments) {
    const std::int64_t first = job.first_place + segment.offset - job.segments.start;
    const std::int64_t end = first + segment.size;
    for (; at < end; at += stride) {
      const std::int64_t start = std::max(at, first);
      if (at + block > first)
        advance_to({static_cast<const std::byte*>(segment.source) + (start - first) * width, start,
                    std::min(at + block, end) - start});
      if (at + block > end) break;  // The block goes on in the next segment.
    }
  }
  advance_to({});
  *job.sum += sum * static_cast<std::uint64_t>(job.factor);
}

}  // namespace ddp::detail

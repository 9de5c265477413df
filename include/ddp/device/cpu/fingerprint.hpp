#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <cstring>

#include "ddp/detail/annotations.hpp"
#include "ddp/device/cpu/simd/dispatch.hpp"
#include "ddp/device/cpu/simd/pack.hpp"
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

/// Computes what `fingerprint_run` does, a vector at a time.
template <class Word>
struct FingerprintKernel {
  const FingerprintJob* job = nullptr;
  const std::byte* elements = nullptr;
  std::int64_t place = 0;
  std::int64_t count = 0;
  std::uint64_t sum = 0;

  template <class Isa>
  DDP_INLINE void run() {
    constexpr std::size_t lanes = Isa::vector_bytes / sizeof(std::uint64_t);
    constexpr std::uint64_t sign = std::uint64_t{1} << (8 * sizeof(Word) - 1);
    using Terms = typename VectorOf<std::uint64_t, lanes>::Type;
    const std::uint64_t exponent = job->exponent;
    const std::uint64_t one = exponent & -exponent;
    constexpr std::uint64_t step = fingerprint_weight(1) - fingerprint_weight(0);
    static constexpr std::array<std::uint64_t, 8> numbers{0, 1, 2, 3, 4, 5, 6, 7};
    Terms weights{};
    std::memcpy(&weights, numbers.data(), sizeof weights);
    weights = weights * step + fingerprint_weight(place);
    Terms sums{};
    Terms carries{};
    std::int64_t done = 0;
    for (; done + std::int64_t{lanes} <= count; done += std::int64_t{lanes}) {
      typename VectorOf<Word, lanes>::Type words;
      std::memcpy(&words, address_of(done), sizeof words);
      const Terms bits = __builtin_convertvector(words, Terms);
      carries |= (bits & exponent) + one;  // Only a full exponent carries.
      // Only a magnitude above zero carries into the sign, so negative zero loses its sign.
      const Terms product = (bits & (((bits & (sign - 1)) + (sign - 1)) | (sign - 1))) * weights;
      sums += product ^ (product >> 32U);
      weights += lanes * step;
    }
    std::uint64_t any_carry = 0;
    for (std::size_t lane = 0; lane < lanes; ++lane) {
      sum += sums[lane];
      any_carry |= carries[lane];
    }
    if ((any_carry & (exponent + one)) != 0) fingerprint_run<Word>(*job, elements, place, done);
    sum += fingerprint_run<Word>(*job, address_of(done), place + done, count - done);
  }

 private:
  [[nodiscard]] const std::byte* address_of(std::int64_t index) const {
    return elements + index * std::int64_t{sizeof(Word)};
  }
};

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
    FingerprintKernel<Word> kernel{&job, pending.elements, pending.place, pending.count};
    run_simd(kernel);
    sum += kernel.sum;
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

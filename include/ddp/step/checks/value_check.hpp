#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "ddp/device/fingerprint.hpp"
#include "ddp/device/memory.hpp"
#include "ddp/step/checks/check_level.hpp"
#include "ddp/step/context.hpp"
#include "ddp/step/formats.hpp"
#include "ddp/step/store/bucket_arrays.hpp"
#include "ddp/step/store/segment_table.hpp"

namespace ddp::detail {

/// Takes fingerprints of the values that every rank has a copy of, for the ranks to compare.
class ValueCheck {
 public:
  /// The `Parameter`s must have moved into the store already.
  explicit ValueCheck(const StepContext& context)
      : context_{context},
        sum_{context.backend->space().allocate(sizeof(std::uint64_t))},
        result_{context.backend->allocate_readable(sizeof(std::uint64_t))} {
    for (const Bucket& bucket : context.buckets()) {
      for (const Slot& slot : bucket.slots) {
        const std::span<const std::byte> value = context.tensor(slot).value;
        if (!value.empty()) values_[bucket.kind].add({.source = value.data(), .size = slot.size});
      }
    }
    for (SegmentTable& table : values_) table.upload(context.backend->space());
  }

  /// Returns the fingerprint of a sample, once in each step. On a GPU it returns that of the step
  /// before, so that the host need not wait.
  std::uint64_t sample(const CheckLevel& level) {
    const std::uint64_t before = result_.as<std::uint64_t>().front();
    take(level.sampling_of(*context_.layout));
    transfer(*context_.backend, as_array(sum_), as_array(result_));
    return context_.backend->space().gpu() == MemorySpace::host
               ? result_.as<std::uint64_t>().front()
               : before;
  }

  /// Returns the fingerprint of all values. Call it between steps.
  std::uint64_t take_whole() {
    take({});
    std::uint64_t sum = 0;
    MemorySpace{}.copy(sum_.as<std::byte>(), &sum, context_.backend->space());
    return sum;
  }

 private:
  /// Kernels clear and copy only the precision's own types.
  [[nodiscard]] Array as_array(const Memory& word) const {
    const DataType type = context_.layout->formats().front().wide;
    return {word.as<std::byte>().data(), std::int64_t{sizeof(std::uint64_t)} / type.bytes, type};
  }

  void take(Sampling sampling) {
    clear(*context_.backend, as_array(sum_));
    for (std::size_t kind = 0; const Format& format : context_.layout->formats()) {
      context_.backend->fingerprint({.segments = values_[kind++].all(),
                                     .sampling = sampling,
                                     .sum = sum_.as<std::uint64_t>().data()},
                                    format.value.bytes);
    }
  }

  StepContext context_;
  PerKind<SegmentTable> values_;
  Memory sum_;
  Memory result_;
};

}  // namespace ddp::detail

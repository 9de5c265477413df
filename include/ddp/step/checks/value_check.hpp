#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "ddp/device/fingerprint.hpp"
#include "ddp/device/memory.hpp"
#include "ddp/step/backend/segment_table.hpp"
#include "ddp/step/checks/check_level.hpp"
#include "ddp/step/setup/formats.hpp"
#include "ddp/step/state/regions.hpp"
#include "ddp/step/state/site.hpp"

namespace ddp::detail {

/// Takes fingerprints of the values that every rank has a copy of, for the ranks to compare.
class ValueCheck {
 public:
  /// The layout's `Parameter`s must have moved already.
  explicit ValueCheck(const Site& site)
      : site_{site},
        sum_{site.backend->space().allocate(sizeof(std::uint64_t))},
        result_{site.backend->allocate_readable(sizeof(std::uint64_t))} {
    for (const Bucket& bucket : site.buckets()) {
      for (const Slot& slot : bucket.slots) {
        const std::span<const std::byte> value = site.tensor(slot).value;
        if (!value.empty()) values_[bucket.kind].add({.source = value.data(), .size = slot.size});
      }
    }
    for (SegmentTable& table : values_) table.upload(site.backend->space());
  }

  /// Call it once in each step. A GPU's result is that of the step before, so the host need not
  /// wait.
  std::uint64_t sample(const CheckLevel& level) {
    const std::uint64_t before = result_.as<std::uint64_t>().front();
    take(level.sampling_of(*site_.placement));
    transfer(*site_.backend, as_array(sum_), as_array(result_));
    return site_.backend->space().gpu() == MemorySpace::host ? result_.as<std::uint64_t>().front()
                                                             : before;
  }

  /// Reads all values, between steps.
  std::uint64_t take_whole() {
    take({});
    std::uint64_t sum = 0;
    MemorySpace{}.copy(sum_.as<std::byte>(), &sum, site_.backend->space());
    return sum;
  }

 private:
  /// Kernels clear and copy only the precision's own types.
  [[nodiscard]] Array as_array(const Memory& word) const {
    const DataType type = site_.placement->formats().front().wide;
    return {word.as<std::byte>().data(), std::int64_t{sizeof(std::uint64_t)} / type.bytes, type};
  }

  void take(Sampling sampling) {
    clear(*site_.backend, as_array(sum_));
    for (std::size_t kind = 0; const Format& format : site_.placement->formats()) {
      site_.backend->fingerprint({.segments = values_[kind++].all(),
                                  .sampling = sampling,
                                  .sum = sum_.as<std::uint64_t>().data()},
                                 format.value);
    }
  }

  Site site_;
  PerKind<SegmentTable> values_;
  Memory sum_;
  Memory result_;
};

}  // namespace ddp::detail

#pragma once

#include <cstdint>

#include "ddp/step/context.hpp"
#include "ddp/step/store/bucket_arrays.hpp"
#include "ddp/step/store/gradient_store.hpp"

namespace ddp::detail {

/// Keeps a step's reduced gradients while a second reduction overwrites them. It has no memory
/// until it is first used.
class SavedSums {
 public:
  void take(const StepContext& context, const GradientStore& gradients) {
    if (!sums_.exists()) {
      sums_ = context.allocate([](const Bucket& bucket) {
        const Format& format = bucket.format;
        return Array{nullptr, bucket.own_size,
                     format.wire.bytes < format.wide.bytes ? format.wide : format.wire};
      });
    }
    for_each(context, gradients, [&](const Array& reduced, const Array& saved) {
      transfer(*context.backend, reduced, saved);
    });
  }

  /// Adds what `take` has copied to the gradients that have been reduced since.
  void add_back(const StepContext& context, const GradientStore& gradients) const {
    for_each(context, gradients, [&](const Array& reduced, const Array& saved) {
      transfer(*context.backend, reduced, saved, Store::add);
      transfer(*context.backend, saved, reduced);
    });
  }

  [[nodiscard]] std::int64_t bytes() const { return std::ssize(sums_.bytes()); }

 private:
  void for_each(const StepContext& context, const GradientStore& gradients,
                FunctionRef<void(const Array& reduced, const Array& saved)> use) const {
    for (const Bucket& bucket : context.buckets()) {
      for (const Slot& slot : bucket.slots) {
        const auto [start, size] = context.layout->owned_of(slot);
        if (size > 0)
          use(gradients.reduced(slot),
              sums_[bucket].part(slot.offset + start - bucket.own_start, size));
      }
    }
  }

  BucketArrays sums_;
};

}  // namespace ddp::detail

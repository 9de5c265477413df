#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "ddp/error.hpp"
#include "ddp/model/parameter_table.hpp"
#include "ddp/policy/buckets.hpp"
#include "ddp/step/setup/formats.hpp"

namespace ddp::detail {

/// The trained tensors as a bucket policy sees them, and so as a plan numbers them.
struct Gradients {
  Gradients(std::span<const TensorInfo> all, std::span<const Format> formats) {
    for (const bool tied : {false, true}) {
      for (std::size_t i = all.size(); i-- > 0;) {
        if (all[i].is_trained && all[i].is_tied() == tied) add(i, all[i], formats);
      }
    }
    if (tensors.empty()) throw_error("the model's visitor names no parameter to train");
  }

  void require_each_once(const BucketPlan& plan) const {
    std::vector<int> uses(described.size());
    for (const auto& bucket : plan) {
      for (const std::size_t i : bucket) {
        if (i >= uses.size()) {
          throw_error("the bucket policy names gradient ", i, ", but there are only ", uses.size());
        }
        ++uses[i];
      }
    }
    for (std::size_t i = 0; i < uses.size(); ++i) {
      if (uses[i] != 1) {
        throw_error("the bucket policy places '", described[i].name, "' ", uses[i],
                    " times, and must place it once");
      }
    }
  }

  std::vector<BucketContext::Gradient> described;
  /// The place of each in the layout.
  std::vector<std::size_t> tensors;

 private:
  void add(std::size_t index, const TensorInfo& tensor, std::span<const Format> formats) {
    const Format& format = tensor.type == formats.front().value ? formats.front() : formats.back();
    tensors.push_back(index);
    described.push_back(
        {.name = tensor.name,
         .bytes = static_cast<std::int64_t>(tensor.bytes()),
         .wire_bytes = static_cast<std::int64_t>(format.wire.size_of(tensor.shape.size()))});
  }
};

}  // namespace ddp::detail

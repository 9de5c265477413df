#pragma once

#include <memory>
#include <span>
#include <string>

#include "ddp/error.hpp"
#include "ddp/model/parameter_table.hpp"
#include "ddp/policy/buckets.hpp"
#include "ddp/step/setup/formats.hpp"
#include "ddp/step/setup/gradients.hpp"
#include "ddp/step/setup/placement.hpp"

namespace ddp::detail {

/// What a trainer works out about a model before it touches any memory.
struct Blueprint {
  ParameterTable layout;
  std::span<const Format> formats;
  Share share;
  /// A bucket policy that learns replaces it once.
  std::unique_ptr<const Placement> placement{};

  [[nodiscard]] Gradients gradients() const { return {layout.tensors(), formats}; }

  [[nodiscard]] std::unique_ptr<const Placement> place(const BucketPlan& plan) const {
    return std::make_unique<const Placement>(layout.tensors(), gradients(), plan, formats, share);
  }

  /// All of it as text, for comparing ranks.
  [[nodiscard]] std::string describe() const {
    return layout.describe() + placement->describe(layout.tensors());
  }
};

inline void require_types(std::span<const TensorInfo> tensors, std::span<const Format> formats) {
  for (const TensorInfo& tensor : tensors) {
    if (!tensor.is_trained || tensor.type == formats.front().value ||
        tensor.type == formats.back().value)
      continue;
    throw_error("'", tensor.name, "' holds ", tensor.type, ", but the trainer's precision is for ",
                formats.front().value,
                "; use ddp::Fp32 for float, ddp::Fp64 for double, ddp::Bf16 for bfloat16 or "
                "ddp::Fp16 for float16");
  }
}

/// A framework reads its tensors without asking, so their values must always exist.
inline void require_no_attendant(std::span<const TensorInfo> tensors) {
  for (const TensorInfo& tensor : tensors) {
    if (tensor.hook == nullptr) continue;
    throw_error("'", tensor.name,
                "' belongs to libtorch, which cannot work with the values that ddp::Zero3 has "
                "sharded; use ddp::Zero2");
  }
}

inline void require_parameters(std::span<const TensorInfo> tensors) {
  for (const TensorInfo& tensor : tensors) {
    if (!tensor.is_trained || tensor.memory != nullptr) continue;
    throw_error(
        "'", tensor.name,
        "' is in storage that the model owns, but ddp::Zero2 and ddp::Zero3 need a ddp::Parameter");
  }
}

}  // namespace ddp::detail

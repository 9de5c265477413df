/// These are the hyperparameters with which nanoGPT trains its small model.
#pragma once

#include <algorithm>
#include <cstdint>

#include <ddp/policy/clipping/clip_norm.hpp>
#include <ddp/policy/optimizer/adam.hpp>
#include <ddp/policy/schedule/cosine.hpp>

namespace common::recipe {

inline constexpr ddp::ClipNorm clipping{1.0};

inline ddp::AdamW optimizer(double lr) { return {.lr = lr, .beta2 = 0.99, .weight_decay = 0.1}; }

/// A short run spends at most a tenth of its steps warming up.
inline ddp::Cosine schedule(std::int64_t steps) {
  return {.warmup_steps = std::min<std::int64_t>(100, steps / 10),
          .total_steps = std::max<std::int64_t>(1, steps),
          .final_factor = 0.1};
}

}  // namespace common::recipe

#pragma once

#include <cmath>
#include <numbers>

#include "ddp/error.hpp"
#include "ddp/policy/schedule/cosine.hpp"

namespace ddp {

DDP_DECL double Cosine::factor(std::int64_t done) const {
    if (total_steps < 1 || warmup_steps < 0 || warmup_steps > total_steps) {
      detail::throw_error("a cosine schedule needs total_steps (", total_steps,
                          ") of at least 1, and warmup_steps (", warmup_steps, ") within them");
    }
    if (done < warmup_steps) return Warmup{warmup_steps}.factor(done);
    if (done >= total_steps) return final_factor;
    const double progress =
        static_cast<double>(done - warmup_steps) / static_cast<double>(total_steps - warmup_steps);
    return final_factor + (1 - final_factor) * (1 + std::cos(std::numbers::pi * progress)) / 2;
  }

}  // namespace ddp

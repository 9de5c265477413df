#pragma once

#include <cmath>
#include <cstdint>
#include <numbers>

#include "ddp/count.hpp"
#include "ddp/error.hpp"
#include "ddp/policy/role.hpp"
#include "ddp/policy/schedule/schedule.hpp"

namespace ddp {

/// Runs a `Warmup`, and then half a cosine from 1 down to `final_factor`, where the factor stays.
struct Cosine {
  using Role = role::Schedule;

  Count warmup_steps = 0;
  /// The step at which the decay ends. It includes the warm-up.
  Count total_steps = 0;
  double final_factor = 0;

  /// Returns the factor on `lr` after `done` updates. Throws if the step counts are invalid.
  [[nodiscard]] double factor(std::int64_t done) const {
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
};

}  // namespace ddp

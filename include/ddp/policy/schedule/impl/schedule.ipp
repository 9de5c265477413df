#pragma once

#include <cmath>

#include "ddp/error.hpp"
#include "ddp/policy/schedule/schedule.hpp"

namespace ddp {
namespace detail {

inline double batch_ratio(std::int64_t batch, std::int64_t base_batch) {
  if (batch < 1 || base_batch < 1) {
    throw_error("scaling the rate needs a batch (", batch, ") and a base_batch (", base_batch,
                ") of at least 1");
  }
  return static_cast<double>(batch) / static_cast<double>(base_batch);
}

/// Rises linearly from 1 at the first update to `target`. A target below 1 needs no warm-up.
inline double ramp_to(double target, std::int64_t warmup_steps, std::int64_t done) {
  if (warmup_steps < 0) throw_error("a warm-up cannot last ", warmup_steps, " steps");
  if (target <= 1 || done >= warmup_steps) return target;
  return 1 + (target - 1) * static_cast<double>(done) / static_cast<double>(warmup_steps);
}

}  // namespace detail

DDP_DECL double Warmup::factor(std::int64_t done) const {
    if (steps < 0) detail::throw_error("a warm-up cannot last ", steps, " steps");
    return done < steps ? static_cast<double>(done + 1) / static_cast<double>(steps) : 1;
  }

DDP_DECL double LinearScaling::factor(std::int64_t done) const {
    return detail::ramp_to(detail::batch_ratio(batch, base_batch), warmup_steps, done);
  }

DDP_DECL double SquareRootScaling::factor(std::int64_t done) const {
    return detail::ramp_to(std::sqrt(detail::batch_ratio(batch, base_batch)), warmup_steps, done);
  }

}  // namespace ddp

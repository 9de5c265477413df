#pragma once

#include <cstdint>

#include "ddp/count.hpp"
#include "ddp/detail/annotations.hpp"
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

  [[nodiscard]] DDP_DECL double factor(std::int64_t done) const;
};

}  // namespace ddp

#if !defined(DDP_SEPARATE_COMPILATION)
#include "ddp/policy/schedule/impl/cosine.ipp"
#endif

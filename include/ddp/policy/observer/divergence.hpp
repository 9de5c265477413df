#pragma once

#include <cstdint>
#include <span>

#include "ddp/count.hpp"
#include "ddp/detail/annotations.hpp"
#include "ddp/error.hpp"
#include "ddp/policy/observer/concept.hpp"
#include "ddp/policy/role.hpp"
#include "ddp/world/world.hpp"

namespace ddp {
namespace detail {

inline constexpr const char* divergence_advice =
    "; after writing to the values, call trainer.values_changed() on all ranks";

/// Collective. Unless all ranks give the same checksums, every rank throws a `CommonError` that
/// names a rank and the first tensor in which it differs.
DDP_DECL void require_equal_checksums(World& world, std::span<const TensorChecksum> tensors,
                                      std::int64_t steps);

}  // namespace detail

/// An observer that compares the checksums of all ranks' parameters, and ends the job if they
/// differ. Without it, a trainer compares a part of them in each step, and all within 128 steps.
struct ReplicaCheck {
  using Role = role::Observer;

  /// The parameters are compared after every this many updates.
  Count every_steps = 100;

  /// Collective. Compares the ranks' parameters after every `every_steps` updates.
  void after_step(const FinishedStep& step) const {
    detail::require_at_least(1, every_steps, "a replica check", "every_steps");
    if (!step.report.updated || step.steps % every_steps != 0) return;
    World& replicas = step.mesh != nullptr ? step.mesh->data() : step.world;
    detail::require_equal_checksums(replicas, step.checksums(), step.steps);
  }
};

}  // namespace ddp

#if !defined(DDP_SEPARATE_COMPILATION)
#include "ddp/policy/observer/impl/divergence.ipp"
#endif

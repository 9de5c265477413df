#pragma once

#include <vector>

#include "ddp/detail/annotations.hpp"
#include "ddp/policy/pipelining/concept.hpp"
#include "ddp/policy/role.hpp"

namespace ddp {

/// The default schedule of a pipeline, known as 1F1B. After a few forward passes, a rank alternates
/// between one forward and one backward pass. With one stage for each of p ranks, a rank keeps the
/// activations of at most p micro-batches. With more stages it interleaves them, as in Narayanan
/// et al. (arXiv:2104.04473).
struct OneForwardOneBackward {
  using Role = role::Pipelining;

  /// Returns one rank's passes in their order.
  [[nodiscard]] DDP_DECL static std::vector<PipelineAction> actions(const PipelineContext& context);
};

/// Works as `OneForwardOneBackward` does, but puts off the work of `Backward::later` to where the
/// rank would be idle. Each rank keeps the activations of at most `stages` passes. It is ZB-H1 of
/// Qi et al. (arXiv:2401.10241), interleaved if a rank has several stages.
struct ZeroBubble {
  using Role = role::Pipelining;

  /// Returns one rank's passes in their order.
  [[nodiscard]] DDP_DECL static std::vector<PipelineAction> actions(const PipelineContext& context);
};

}  // namespace ddp

#if !defined(DDP_SEPARATE_COMPILATION)
#include "ddp/policy/pipelining/impl/schedules.ipp"
#endif

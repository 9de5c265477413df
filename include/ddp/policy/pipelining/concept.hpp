#pragma once

#include <concepts>
#include <cstdint>
#include <vector>

#include "ddp/detail/annotations.hpp"
#include "ddp/detail/function_ref.hpp"
#include "ddp/detail/meta.hpp"
#include "ddp/policy/role.hpp"

namespace ddp {

/// One pass of one micro-batch through one stage.
struct PipelineAction {
  /// Says what the pass computes.
  enum class Kind : std::uint8_t {
    forward,
    backward,
    /// The work that the backward pass has given to `Backward::later`.
    weights,
  };

  Kind kind = Kind::forward;
  int stage = 0;
  std::int64_t micro_batch = 0;

  friend bool operator==(const PipelineAction&, const PipelineAction&) = default;
};

/// What a pipeline's schedule is made for. Stage s is on rank s mod `ranks`.
struct PipelineContext {
  /// The rank in the pipeline whose actions are wanted.
  int rank = 0;
  int ranks = 1;
  /// It is a multiple of `ranks`.
  int stages = 1;
  std::int64_t micro_batches = 0;
};

/// Orders the passes of one rank of a pipeline. `actions` must depend only on its argument.
///
/// The list has one forward and one backward action for each micro-batch and each stage of the
/// rank. It has a `weights` action after each backward one, or none at all. A micro-batch's
/// `weights` actions go from its later stages to its earlier ones.
template <class P>
concept PipeliningPolicy = detail::HasRole<P, role::Pipelining> &&
                           requires(const P& policy, const PipelineContext& context) {
                             {
                               policy.actions(context)
                             } -> std::same_as<std::vector<PipelineAction>>;
                           };

template <class P>
struct detail::Requirements<role::Pipelining, P> {
  static constexpr bool is_met = PipeliningPolicy<P>;
  static void explain() {
    static_assert(never<P>,
                  "ddp: a pipeline's schedule needs `std::vector<ddp::PipelineAction> "
                  "actions(const ddp::PipelineContext&) const`.");
  }
};

namespace detail {

using ListActions = FunctionRef<std::vector<PipelineAction>(const PipelineContext&)>;

/// Returns the actions of each rank, whatever `context.rank` is. Throws if a pass is missing or
/// repeated, or if the ranks would wait for each other.
DDP_DECL std::vector<std::vector<PipelineAction>> checked_schedule(ListActions list,
                                                                   PipelineContext context);

}  // namespace detail
}  // namespace ddp

#if !defined(DDP_SEPARATE_COMPILATION)
#include "ddp/policy/pipelining/impl/concept.ipp"
#endif

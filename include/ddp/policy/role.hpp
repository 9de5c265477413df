#pragma once

#include <concepts>

/// A policy says what it is for with a member such as `using Role = ddp::role::Optimizer;`.
namespace ddp::role {

/// The policy sums and broadcasts arrays over the ranks.
struct Communicator {};
/// The policy groups the gradients into buckets.
struct BucketPolicy {};
/// The policy updates the values from the mean gradient.
struct Optimizer {};
/// The policy chooses the number types.
struct Precision {};
/// The policy chooses the stage of ZeRO.
struct Sharding {};
/// The policy limits the gradient's norm.
struct Clipping {};
/// The policy scales the learning rate in each step.
struct Schedule {};
/// The policy chooses how gradients are added.
struct Summation {};
/// The policy keeps an average of the weights.
struct Averaging {};
/// The policy orders the passes of a pipeline.
struct Pipelining {};
/// The policy names the CUDA stream on which closures compute.
struct Stream {};
/// This is the only role that several policies of one trainer may have.
struct Observer {};

}  // namespace ddp::role

namespace ddp::detail {

template <class Policy, class Role>
concept HasRole = std::same_as<typename Policy::Role, Role>;

/// What a role requires of a policy. Each role specialises it beside its concept, with two members:
/// `is_met`, and `explain()`, which fails to compile and says what the policy lacks.
template <class Role, class Policy>
struct Requirements;

}  // namespace ddp::detail

#pragma once

#include <concepts>

/// A policy says what it is for with a member such as `using Role = ddp::role::Optimizer;`.
namespace ddp::role {

struct Communicator {};
struct BucketPolicy {};
struct Optimizer {};
struct Precision {};
struct Sharding {};
struct Clipping {};
struct Schedule {};
struct Summation {};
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

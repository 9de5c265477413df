#pragma once

#include <string_view>

#include "ddp/checkpoint/state/state_visitor.hpp"

namespace ddp::detail {

/// A policy that keeps state of its own names it with `visit_state`.
template <class Policy>
void visit_if_stateful(const StateVisitor& visit, std::string_view name, Policy& policy) {
  if constexpr (HasMemberState<Policy> || HasFreeState<Policy>) visit(name, policy);
}

void visit_policies(const StateVisitor& visit, auto& optimizer, auto& clipping, auto& schedule,
                    auto& communicator) {
  visit_if_stateful(visit, "optimizer", optimizer);
  visit_if_stateful(visit, "clipping", clipping);
  visit_if_stateful(visit, "schedule", schedule);
  visit_if_stateful(visit, "communicator", communicator);
}

/// A rate that the program changed on its way, as on a plateau, comes back with a load. But a
/// trainer that was built with another rate than the one that saved keeps its own: someone has
/// asked for it.
void visit_rate(const StateVisitor& visit, auto& optimizer, double initial_lr) {
  double saved_initial_lr = initial_lr;
  double lr = optimizer.lr;
  visit("initial_lr", saved_initial_lr);
  visit("lr", lr);
  if constexpr (requires { optimizer.lr = lr; }) {
    if (visit.is_loading() && saved_initial_lr == initial_lr)
      optimizer.lr = static_cast<decltype(optimizer.lr)>(lr);
  }
}

}  // namespace ddp::detail

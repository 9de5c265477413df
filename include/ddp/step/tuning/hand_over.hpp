#pragma once

#include <deque>
#include <memory>

#include "ddp/model/parameter_table.hpp"
#include "ddp/policy/sharding.hpp"
#include "ddp/step/replica.hpp"
#include "ddp/step/setup/placement.hpp"
#include "ddp/step/state/site.hpp"
#include "ddp/step/state/updater.hpp"
#include "ddp/step/tuning/luggage.hpp"

namespace ddp::detail {

/// Collective, between steps. Moves the state to a replica with another placement, which goes on
/// where the old one was. The state waits on the host, so that a GPU needs no room for both.
template <Sharding S>
std::unique_ptr<Replica<S>> hand_over(Replica<S>& old, ParameterTable& layout,
                                      const Placement& placement) {
  const Site& site = old.site();
  std::deque<Luggage> luggage;
  old.for_each_array([&](TypeOf type_of, PieceOf piece_of) {
    luggage.emplace_back(site, placement, S::shards_state, type_of, piece_of);
  });
  old.vacate(layout);

  auto next = std::make_unique<Replica<S>>(
      Site{site.world, site.object, site.backend, &layout, &placement}, old.rule());
  next->move_in(layout);
  next->for_each_array([&](TypeOf /*type_of*/, PieceOf piece_of) {
    luggage.front().unpack(next->site(), piece_of);
    luggage.pop_front();
  });
  next->publish_values();
  return next;
}

}  // namespace ddp::detail

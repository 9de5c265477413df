#pragma once

#include <memory>

#include "ddp/count.hpp"
#include "ddp/detail/annotations.hpp"
#include "ddp/detail/function_ref.hpp"
#include "ddp/world/call.hpp"
#include "ddp/world/world.hpp"

namespace ddp::detail {

struct Link;

/// Matches one communicator's sends with its receives. Each direction between two ranks has a TCP
/// connection, on which the `Call` goes ahead of the data.
class PointToPoint {
 public:
  /// Moves the data, over that connection or by another route.
  using MoveData = FunctionRef<void(const Link& connection)>;

  /// Collective.
  DDP_DECL explicit PointToPoint(World& world);
  PointToPoint(const PointToPoint&) = delete;
  PointToPoint& operator=(const PointToPoint&) = delete;
  DDP_DECL ~PointToPoint();

  DDP_DECL void send(Call call, Count to, MoveData move_data);

  /// Fails the job, before any data moves, if the matching send has another type or size.
  DDP_DECL void receive(Call call, Count from, MoveData move_data);

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace ddp::detail

#if !defined(DDP_SEPARATE_COMPILATION)
#include "ddp/transport/impl/point_to_point.ipp"
#endif

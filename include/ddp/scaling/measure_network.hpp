#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "ddp/count.hpp"
#include "ddp/device/backend.hpp"
#include "ddp/device/context.hpp"
#include "ddp/device/memory.hpp"
#include "ddp/error.hpp"
#include "ddp/policy/buckets.hpp"
#include "ddp/policy/communicator/adapter.hpp"
#include "ddp/policy/communicator/concept.hpp"
#include "ddp/policy/communicator/host.hpp"
#include "ddp/scaling/hardware.hpp"
#include "ddp/scaling/link_probe.hpp"
#include "ddp/world/call_log.hpp"
#include "ddp/world/supervisor.hpp"
#include "ddp/world/world.hpp"

namespace ddp {
namespace detail {

/// Collective. Measures the all-reduce of a new `C` on `world`.
template <Communicator C>
ReductionCost cost_of_all_reduce(World& world, std::size_t max_bytes) {
  C communicator{world};
  Supervisor& supervisor = supervisor_of(world);
  return supervisor.guard([&] {
    const auto backend = DeviceTraits<typename C::Device>::template make_backend<float, float>(
        {&supervisor, nullptr, CommunicatorAdapter<C>::may_overlap(communicator)});
    CommunicatorAdapter<C> adapter{communicator, *backend};
    const Memory buffer = adapter.allocate(max_bytes);
    const auto all_reduce = [&](std::span<float> data) {
      const auto task = [&] {
        const UnloggedCalls part_of_this_call;
        supervisor.guard([&] { adapter.all_reduce(data); });
      };
      backend->communicate(task);
      backend->await_communication();
      backend->synchronize();
    };
    return LinkProbe{world, buffer.as<float>(), all_reduce}.measure();
  });
}

/// Returns the link on which an all-reduce of `members`, with `hops` in each half, has this cost.
inline scaling::Link link_with(const ReductionCost& cost, double members, double hops) {
  return {.latency = cost.latency / (2 * hops),
          .bandwidth = 2 * CollectiveTime::sent_share(members) * cost.bandwidth,
          .source = "measured"};
}

/// Returns the part of `whole` that is due to the link between nodes. Both arguments are noisy
/// measurements, so the result is kept to at least a tenth of `whole`.
inline ReductionCost cost_beyond(const ReductionCost& within, const ReductionCost& whole,
                                 scaling::Collectives collectives) {
  const double hidden = collectives == scaling::Collectives::nccl ? 0 : 1 / within.bandwidth;
  return {std::max(whole.latency - within.latency, whole.latency / 10),
          1 / std::max(1 / whole.bandwidth - hidden, 0.1 / whole.bandwidth)};
}

}  // namespace detail

namespace scaling {

/// Collective, with the same result on every rank. Times all-reduces of `C` within each machine and
/// over all of them. A level that this job does not have stays as it is in `assumed`. No message
/// exceeds `max_bytes`, which is at least 1 MiB.
template <Communicator C = Host>
[[nodiscard]] Network measure_network(World& world, Network assumed,
                                      Count max_bytes = detail::LinkProbe::most_bytes) {
  const auto buffer_bytes =
      static_cast<std::size_t>(std::max<std::int64_t>(max_bytes, detail::LinkProbe::least_bytes));
  if (world.size() < 2) throw Error{"measuring the links needs a job of at least two ranks"};
  const detail::Topology& topology = detail::supervisor_of(world).topology();
  const auto nodes = static_cast<int>(topology.ranks_by_machine().size());
  const int local = world.max(world.local_size());
  assumed.collectives = detail::IsStreamed<C> ? Collectives::nccl : Collectives::host;
  assumed.ranks_per_node = local;

  ReductionCost within;
  if (local > 1) {
    World node = world.split(topology.machine_of(world.rank()));
    const ReductionCost own = detail::cost_of_all_reduce<C>(node, buffer_bytes);
    within = {detail::Seconds{world.max(own.latency.count())}, 1 / world.max(1 / own.bandwidth)};
    assumed.within = detail::link_with(within, local, local - 1);
  }
  if (nodes > 1) {
    const ReductionCost whole = detail::cost_of_all_reduce<C>(world, buffer_bytes);
    assumed.between = detail::link_with(
        local > 1 ? detail::cost_beyond(within, whole, assumed.collectives) : whole, nodes,
        detail::CollectiveTime{assumed, std::int64_t{nodes} * local}.all_reduce_hops());
  }
  return assumed;
}

}  // namespace scaling
}  // namespace ddp

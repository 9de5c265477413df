#pragma once

#include <algorithm>
#include <chrono>
#include <cmath>
#include <cstdint>
#include <string_view>

#include "ddp/count.hpp"

/// All figures here are in bytes, operations and seconds.
namespace ddp::scaling {

/// The peak figures of one GPU.
struct Gpu {
  double memory = 0;
  double memory_bandwidth = 0;
  /// The peak for dense 16-bit matrices. Wider types are assumed to reach half of it, as TF32 does.
  double flops = 0;
  /// Where the figures come from.
  std::string_view source{};
};

/// One level of a network.
struct Link {
  /// The latency of one hop.
  std::chrono::duration<double> latency{};
  /// The bandwidth in one direction. It is per rank within a node, and per node between nodes.
  double bandwidth = 0;
  std::string_view source{};
};

/// How a communicator uses the two levels of a network.
enum class Collectives : std::uint8_t {
  /// Both levels work at the same time, and an all-reduce between many nodes follows a tree.
  nccl,
  /// The levels work one after the other, with a ring between the nodes.
  host,
};

/// A network of two levels: the link within a node, and the link between nodes.
struct Network {
  Link within{};
  Link between{};
  Count ranks_per_node = 8;
  Collectives collectives = Collectives::nccl;
};

/// The hardware on which a job runs.
struct Cluster {
  Gpu gpu{};
  Network network{};
};

}  // namespace ddp::scaling

namespace ddp::detail {

/// Models the seconds that a collective takes on ranks that fill one node after the other.
///
/// Among n members, a reduce-scatter or an all-gather makes n - 1 hops, and each member sends
/// (n - 1) / n of the bytes. An all-reduce is one of each.
class CollectiveTime {
 public:
  CollectiveTime(const scaling::Network& network, std::int64_t ranks)
      : network_{network},
        local_{static_cast<double>(std::min<std::int64_t>(ranks, network.ranks_per_node))},
        nodes_{std::ceil(static_cast<double>(ranks) / local_)} {}

  /// Returns the time of a reduce-scatter or an all-gather.
  [[nodiscard]] double one_way(double bytes) const { return latency(nodes_ - 1) + transfer(bytes); }

  [[nodiscard]] double all_reduce(double bytes) const {
    return 2 * (latency(all_reduce_hops()) + transfer(bytes));
  }

  /// Returns the number of hops between nodes in each half of an all-reduce.
  [[nodiscard]] double all_reduce_hops() const {
    return is_nccl() ? std::ceil(std::log2(nodes_)) : nodes_ - 1;
  }

  [[nodiscard]] static double sent_share(double members) { return (members - 1) / members; }

 private:
  [[nodiscard]] bool is_nccl() const { return network_.collectives == scaling::Collectives::nccl; }

  [[nodiscard]] double latency(double hops_between) const {
    return ((local_ - 1) * network_.within.latency + hops_between * network_.between.latency)
        .count();
  }

  [[nodiscard]] double transfer(double bytes) const {
    const double within = bytes * sent_share(local_) / network_.within.bandwidth;
    const double between = bytes * sent_share(nodes_) / network_.between.bandwidth;
    return is_nccl() ? std::max(within, between) : within + between;
  }

  scaling::Network network_;
  double local_;
  double nodes_;
};

}  // namespace ddp::detail

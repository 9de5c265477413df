#pragma once

#include <chrono>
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
  /// The bandwidth in one direction. It is a rank's within a node, and a node's between nodes.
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

#pragma once

#include <chrono>
#include <cstdint>
#include <string_view>

#include "ddp/count.hpp"

/// All figures here are in bytes, operations and seconds.
namespace ddp::scaling {

struct Gpu {
  double memory = 0;
  double memory_bandwidth = 0;
  /// The peak for dense 16-bit matrices. Wider values are taken to get half, as TF32 does.
  double flops = 0;
  /// Where the figures come from.
  std::string_view source{};
};

struct Link {
  /// Of one hop.
  std::chrono::duration<double> latency{};
  /// In one direction: a rank's within a node, and all of a node's between nodes.
  double bandwidth = 0;
  std::string_view source{};
};

/// How a communicator uses the two levels of a network.
enum class Collectives : std::uint8_t {
  /// Both levels work at the same time, and an all-reduce between many nodes follows a tree.
  nccl,
  /// One level after the other, with a ring between the nodes.
  host,
};

struct Network {
  Link within{};
  Link between{};
  Count ranks_per_node = 8;
  Collectives collectives = Collectives::nccl;
};

struct Cluster {
  Gpu gpu{};
  Network network{};
};

}  // namespace ddp::scaling

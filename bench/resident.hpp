#pragma once

#include <fstream>
#include <stdexcept>
#include <string>

#include <ddp/world/world.hpp>

namespace bench {

/// The mean over the ranks of the proportional set size, in which a shared page counts once.
inline double bytes_per_rank(ddp::World& world) {
  world.barrier();
  std::ifstream status{"/proc/self/smaps_rollup"};
  for (std::string word; status >> word && word != "Pss:";) {
  }
  double kibibytes = 0;
  if (!(status >> kibibytes)) throw std::runtime_error{"cannot read /proc/self/smaps_rollup"};
  return world.sum(1024 * kibibytes) / world.size();
}

}  // namespace bench

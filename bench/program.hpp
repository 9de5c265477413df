#pragma once

#include <cstddef>
#include <functional>
#include <iostream>
#include <map>
#include <string>
#include <vector>

#include <ddp/world/launch.hpp>
#include <ddp/world/world.hpp>

#include "bench/cores.hpp"

namespace bench {

/// Returns a figure, mostly in seconds, for a piece of work of some size.
using Work = std::function<double(ddp::World&, std::size_t size)>;

/// This is the `main` of ddp's side of a comparison. `PROGRAM WORK RANKS SIZE...` prints a figure
/// for each size.
inline int run_program(int argc, char** argv, const std::map<std::string, Work>& works) {
  const std::vector<std::string> words(argv + 1, argv + argc);
  if (words.size() < 3 || !works.contains(words[0])) {
    std::cerr << "usage: " << argv[0] << " WORK RANKS SIZE...\n";
    return 2;
  }
  return ddp::launch(std::stoi(words[1]), [&](ddp::World& world) {
    take_a_core(world.rank());
    for (std::size_t i = 2; i < words.size(); ++i) {
      const double figure = works.at(words[0])(world, std::stoul(words[i]));
      if (world.rank() == 0) std::cout << figure << '\n';
    }
  });
}

}  // namespace bench

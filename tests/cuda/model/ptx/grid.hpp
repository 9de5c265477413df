#pragma once

#include <cstddef>
#include <vector>

#include "tests/cuda/model/memory.hpp"
#include "tests/cuda/model/ptx/kernel.hpp"
#include "tests/cuda/model/vector_clock.hpp"

namespace cuda_model::ptx {

struct Launch {
  std::size_t blocks = 1;
  std::size_t threads = 1;
  /// A kernel that lacks a barrier goes wrong in one of the two orders.
  bool is_reversed = false;
  std::vector<std::byte> parameters;
};

/// Runs block after block. In a block, each warp runs alone from one barrier to the next.
void run_grid(Kernel& kernel, const Launch& launch, AddressSpace& memory, const Actor& actor);

}  // namespace cuda_model::ptx

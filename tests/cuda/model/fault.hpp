#pragma once

#include <cstdlib>
#include <iostream>

#include "ddp/detail/text.hpp"

namespace cuda_model {

inline constexpr int fault_status = 70;

/// Ends the process. On a GPU the mistake would be undefined behaviour, so no test may survive it.
template <class... Parts>
[[noreturn]] void fault(const Parts&... parts) {
  std::cerr << ddp::detail::concat("CUDA model: ", parts..., "\n");
  std::_Exit(fault_status);
}

}  // namespace cuda_model

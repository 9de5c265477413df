#pragma once

#include <sched.h>

#include <cstddef>
#include <stdexcept>

namespace bench {

/// Binds this rank, and the threads that it starts later, to one core. Each rank gets its own core
/// if there are enough.
inline void take_a_core(int rank) {
  cpu_set_t cores{};
  ::sched_getaffinity(0, sizeof cores, &cores);
  const int own = rank % CPU_COUNT(&cores);
  int seen = 0;
  for (std::size_t core = 0; core < CPU_SETSIZE; ++core) {
    if (CPU_ISSET(core, &cores) && seen++ != own) CPU_CLR(core, &cores);
  }
  if (::sched_setaffinity(0, sizeof cores, &cores) != 0) throw std::runtime_error{"cannot bind"};
}

}  // namespace bench

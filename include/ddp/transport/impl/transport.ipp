#pragma once

#include "ddp/detail/text.hpp"
#include "ddp/device/cpu/move.hpp"
#include "ddp/device/cpu/sum.hpp"
#include "ddp/transport/transport.hpp"
#include "ddp/world/stall_timer.hpp"
#include "ddp/world/supervisor.hpp"

namespace ddp::detail {

template <class T>
const SumKernels& sum_kernels() {
  if constexpr (Narrow<T>) {
    static constexpr SumKernels kernels{sum_arrays<T>, move_sources<float, T>,
                                        move_sources<float, T, Store::add>, move_sources<T, float>};
    return kernels;
  } else {
    static constexpr SumKernels kernels{sum_arrays<T>};
    return kernels;
  }
}

#if defined(DDP_SEPARATE_COMPILATION)
template const SumKernels& sum_kernels<bfloat16>();
template const SumKernels& sum_kernels<float16>();
template const SumKernels& sum_kernels<float>();
template const SumKernels& sum_kernels<double>();
template const SumKernels& sum_kernels<std::uint32_t>();
template const SumKernels& sum_kernels<std::uint64_t>();
#endif

DDP_DECL ExclusiveUse::ExclusiveUse(std::atomic<bool>& is_in_use, Supervisor& supervisor, const Call& call)
    : is_in_use_{&is_in_use} {
  supervisor.stall_timer().note_caller();
  if (is_in_use.exchange(true, std::memory_order_acquire)) {
    supervisor.fail(concat(supervisor.name(), " called ", call,
                           " while another thread was using that communicator; give each thread "
                           "and each closure a communicator of its own"));
  }
}

}  // namespace ddp::detail

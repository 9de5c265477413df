#pragma once

#include <memory>

#include "ddp/device/cpu/cpu.hpp"
#include "ddp/device/cpu/cpu_backend.hpp"
#include "ddp/device/typed_backend.hpp"

namespace ddp::detail {

template <class Value, class Wire>
std::unique_ptr<Backend> make_cpu_backend(const DeviceContext& context) {
  return std::make_unique<TypedBackend<CpuBackend, Value, Wire>>(context);
}

#if defined(DDP_SEPARATE_COMPILATION)
#define DDP_INSTANTIATE(Value, Wire) \
  template std::unique_ptr<Backend> make_cpu_backend<Value, Wire>(const DeviceContext&);
DDP_FOR_EACH_FORMAT(DDP_INSTANTIATE)
#undef DDP_INSTANTIATE
#endif

}  // namespace ddp::detail

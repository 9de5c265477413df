#pragma once

#include <memory>

#include "ddp/device/cuda/cuda.hpp"
#include "ddp/device/cuda/cuda_backend.cuh"
#include "ddp/device/typed_backend.hpp"

namespace ddp::detail {

template <class Value, class Wire>
std::unique_ptr<Backend> make_cuda_backend(const DeviceContext& context) {
  return std::make_unique<TypedBackend<CudaBackend, Value, Wire>>(context);
}

#if defined(DDP_SEPARATE_COMPILATION)
#define DDP_INSTANTIATE(Value, Wire) \
  template std::unique_ptr<Backend> make_cuda_backend<Value, Wire>(const DeviceContext&);
DDP_FOR_EACH_FORMAT(DDP_INSTANTIATE)
#undef DDP_INSTANTIATE
#endif

}  // namespace ddp::detail

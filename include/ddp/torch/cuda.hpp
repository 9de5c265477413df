/// What the adapter needs of libtorch's CUDA back end. It neither includes nor links that back end,
/// so the same code builds against a libtorch without one.
#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/ops/empty.h>
#include <c10/util/Exception.h>
#include <dlfcn.h>

#include <cstddef>
#include <cstdint>
#include <memory>

#include "ddp/detail/function_ref.hpp"
#include "ddp/device/context.hpp"
#include "ddp/error.hpp"
#include "ddp/model/framework_hook.hpp"

namespace ddp::detail {

using CurrentStreamGetter = std::int32_t (*)(std::int32_t gpu, void** stream);

/// Finds a function of libtorch's stable C interface. Returns null if libtorch has no CUDA.
inline CurrentStreamGetter current_stream_getter() {
  static void* const function = ::dlsym(RTLD_DEFAULT, "aoti_torch_get_current_cuda_stream");
  return reinterpret_cast<CurrentStreamGetter>(function);
}

/// Runs `task`, whose work on libtorch's current stream for the tensor's device is ordered with a
/// trainer's.
inline void on_current_stream(const at::Tensor& tensor, FrameworkHook::OnStream on_stream,
                              FunctionRef<void()> task) {
  if (!tensor.is_cuda()) return task();
  void* stream = nullptr;
  const CurrentStreamGetter get = current_stream_getter();
  if (get == nullptr || get(tensor.device().index(), &stream) != 0)
    throw_error("cannot find libtorch's current stream; link the program with libtorch_cuda.so");
  on_stream(static_cast<CUstream_st*>(stream), task);
}

/// A `FrameworkAllocator`.
inline std::shared_ptr<std::byte> allocate_through_libtorch(std::size_t bytes, int gpu) {
  try {
    const at::Device device{at::kCUDA, static_cast<c10::DeviceIndex>(gpu)};
    const auto block = std::make_shared<at::Tensor>(
        at::empty({static_cast<std::int64_t>(bytes)}, at::dtype(at::kByte).device(device)));
    return {block, static_cast<std::byte*>(block->data_ptr())};
  } catch (const c10::Error&) {
    return nullptr;
  }
}

}  // namespace ddp::detail

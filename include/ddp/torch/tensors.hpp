/// The adapter's helpers for libtorch's tensors, streams and allocator.
#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/from_blob.h>
#include <ATen/ops/view_as_real.h>
#include <c10/util/Exception.h>

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <string_view>
#include <utility>

#include "ddp/data/seed.hpp"
#include "ddp/detail/function_ref.hpp"
#include "ddp/device/context.hpp"
#include "ddp/device/cpu/streaming.hpp"
#include "ddp/device/memory.hpp"
#include "ddp/error.hpp"
#include "ddp/half.hpp"
#include "ddp/model/framework_hook.hpp"
#include "ddp/model/parameter.hpp"
#include "ddp/model/shape.hpp"
#include "ddp/model/storage.hpp"

namespace ddp::detail {

inline void require_plain(std::string_view name, const at::Tensor& tensor) {
  if (tensor.layout() != at::kStrided || !(tensor.is_cpu() || tensor.is_cuda()))
    throw_error("'", name, "' must be a dense tensor on the CPU or on CUDA");
}

/// A complex number counts as two real ones, as it does for PyTorch's optimizers.
inline at::Tensor as_real(const at::Tensor& tensor) {
  return tensor.is_complex() ? at::view_as_real(tensor.detach()) : tensor;
}

/// Returns nothing if the elements have gaps, or lie in an order that `Order` cannot express.
inline std::optional<Order> order_of(const at::Tensor& tensor) {
  if (tensor.is_contiguous()) return Order::row_major;
  if (tensor.is_contiguous(at::MemoryFormat::ChannelsLast) ||
      tensor.is_contiguous(at::MemoryFormat::ChannelsLast3d))
    return Order::channels_last;
  if (tensor.dim() == 2 && tensor.is_non_overlapping_and_dense()) return Order::column_major;
  return std::nullopt;
}

/// Without `has_elements`, the result has only the tensor's shape and order.
template <class T>
Storage<T> storage_as(const at::Tensor& tensor, bool has_elements = true) {
  const std::optional<Order> order = order_of(tensor);
  return {.data = has_elements ? static_cast<T*>(tensor.data_ptr()) : nullptr,
          .shape = Shape::of({tensor.sizes().data(), tensor.sizes().size()}),
          .order = order.value_or(Order::row_major),
          .is_dense = order.has_value(),
          .is_on_gpu = tensor.is_cuda()};
}

/// Calls `use` with the tensor's `Storage`.
void with_floating_storage(std::string_view name, const at::Tensor& tensor, const auto& use,
                           bool has_elements = true) {
  const at::ScalarType type = tensor.scalar_type();
  if (type == at::kFloat) return use(storage_as<float>(tensor, has_elements));
  if (type == at::kDouble) return use(storage_as<double>(tensor, has_elements));
  if (type == at::kBFloat16) return use(storage_as<bfloat16>(tensor, has_elements));
  if (type == at::kHalf) return use(storage_as<float16>(tensor, has_elements));
  throw_error("'", name, "' holds ", c10::toString(type), ", which ddp has no type for");
}

void with_any_storage(std::string_view name, const at::Tensor& tensor, const auto& use) {
  const at::ScalarType type = tensor.scalar_type();
  if (type == at::kBool) return use(storage_as<bool>(tensor));
  if (type == at::kByte) return use(storage_as<std::uint8_t>(tensor));
  if (type == at::kChar) return use(storage_as<std::int8_t>(tensor));
  if (type == at::kShort) return use(storage_as<std::int16_t>(tensor));
  if (type == at::kInt) return use(storage_as<std::int32_t>(tensor));
  if (type == at::kLong) return use(storage_as<std::int64_t>(tensor));
  with_floating_storage(name, tensor, use);
}

inline at::Device device_of(const MemorySpace& space) {
  if (space.gpu() == MemorySpace::host) return at::kCPU;
  return {at::kCUDA, static_cast<c10::DeviceIndex>(space.gpu())};
}

/// Returns a tensor at `start` that has the layout and the device of `pattern`.
inline at::Tensor tensor_like(const at::Tensor& pattern, std::byte* start) {
  return at::from_blob(start, pattern.sizes(), pattern.strides(), pattern.options());
}

/// Returns a tensor with the layout of `pattern` on a parameter's values, which it keeps alive.
inline at::Tensor tensor_like(const at::Tensor& pattern, const ParameterMemory& memory) {
  return at::from_blob(
      memory.value.as<std::byte>().data(), pattern.sizes(), pattern.strides(),
      [kept = memory.value](void* /*start*/) {}, pattern.options().device(device_of(memory.space)));
}

/// Returns a hash that is the same on every platform.
inline std::uint64_t hash_of(std::string_view text) {
  std::uint64_t hash = 0;
  for (const char character : text) hash = mix_bits(hash ^ static_cast<unsigned char>(character));
  return hash;
}

/// Returns whether `memcpy` can copy one of the tensors to the other. libtorch may record only in
/// a flag that a tensor is negated, conjugated or zero.
inline bool can_copy_as_bytes(const at::Tensor& a, const at::Tensor& b) {
  const auto is_literal = [](const at::Tensor& tensor) {
    return tensor.is_cpu() && !tensor.is_neg() && !tensor.is_conj() && !tensor._is_zerotensor();
  };
  return is_literal(a) && is_literal(b) && a.dtype() == b.dtype() && a.sizes() == b.sizes() &&
         a.strides() == b.strides();
}

/// Copies into a dense tensor. A large one gets non-temporal stores, because libtorch's copy would
/// first read the target into the cache.
inline void overwrite(const at::Tensor& to, const at::Tensor& from) {
  constexpr std::size_t least_streamed = 1U << 18U;
  if (from.layout() != at::kStrided) {
    to.zero_().add_(from);
  } else if (to.nbytes() >= least_streamed && can_copy_as_bytes(to, from)) {
    copy_by_streaming({static_cast<const std::byte*>(from.const_data_ptr()), to.nbytes()},
                      static_cast<std::byte*>(to.data_ptr()));
    finish_streaming();
  } else {
    to.copy_(from);
  }
}

// The functions below neither include nor link libtorch's CUDA back end, so the same code builds
// against a libtorch without one.

/// Returns libtorch's current stream on the tensor's GPU, or null for a tensor on the CPU.
inline CUstream_st* current_stream(const at::Tensor& tensor) {
  if (!tensor.is_cuda()) return nullptr;
  void* stream = nullptr;
  // This function of libtorch's stable C interface exists only if libtorch has CUDA.
  static const auto get = reinterpret_cast<std::int32_t (*)(std::int32_t gpu, void** stream)>(
      find_symbol("aoti_torch_get_current_cuda_stream"));
  if (get == nullptr || get(tensor.device().index(), &stream) != 0)
    throw_error("cannot find libtorch's current stream; link the program with libtorch_cuda.so");
  return static_cast<CUstream_st*>(stream);
}

/// Runs `task`, and orders its work on libtorch's current stream with the trainer's work.
inline void on_current_stream(const at::Tensor& tensor, FrameworkHook::OnStream on_stream,
                              FunctionRef<void()> task) {
  tensor.is_cuda() ? on_stream(current_stream(tensor), task) : task();
}

/// This is the `FrameworkAllocator` for libtorch.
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

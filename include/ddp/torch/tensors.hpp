/// libtorch's tensors in the library's terms, and the reverse.
#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/ops/from_blob.h>
#include <ATen/ops/view_as_real.h>

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string_view>
#include <utility>

#include "ddp/device/cpu/streaming.hpp"
#include "ddp/device/memory.hpp"
#include "ddp/error.hpp"
#include "ddp/half.hpp"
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

/// None if the elements have gaps, or lie in an order that has no name.
inline std::optional<Order> order_of(const at::Tensor& tensor) {
  if (tensor.is_contiguous()) return Order::row_major;
  if (tensor.is_contiguous(at::MemoryFormat::ChannelsLast) ||
      tensor.is_contiguous(at::MemoryFormat::ChannelsLast3d))
    return Order::channels_last;
  if (tensor.dim() == 2 && tensor.is_non_overlapping_and_dense()) return Order::column_major;
  return std::nullopt;
}

template <class T>
Storage<T> storage_as(const at::Tensor& tensor) {
  const std::optional<Order> order = order_of(tensor);
  return {.data = static_cast<T*>(tensor.data_ptr()),
          .shape = Shape::of({tensor.sizes().data(), tensor.sizes().size()}),
          .order = order.value_or(Order::row_major),
          .is_dense = order.has_value(),
          .is_on_gpu = tensor.is_cuda()};
}

/// Calls `use` with the tensor's `Storage`.
void with_floating_storage(std::string_view name, const at::Tensor& tensor, const auto& use) {
  switch (tensor.scalar_type()) {
    case at::kFloat:
      return use(storage_as<float>(tensor));
    case at::kDouble:
      return use(storage_as<double>(tensor));
    case at::kBFloat16:
      return use(storage_as<bfloat16>(tensor));
    case at::kHalf:
      return use(storage_as<float16>(tensor));
    default:
      throw_error("'", name, "' holds ", c10::toString(tensor.scalar_type()),
                  ", which ddp has no type for");
  }
}

void with_any_storage(std::string_view name, const at::Tensor& tensor, const auto& use) {
  switch (tensor.scalar_type()) {
    case at::kBool:
      return use(storage_as<bool>(tensor));
    case at::kByte:
      return use(storage_as<std::uint8_t>(tensor));
    case at::kChar:
      return use(storage_as<std::int8_t>(tensor));
    case at::kShort:
      return use(storage_as<std::int16_t>(tensor));
    case at::kInt:
      return use(storage_as<std::int32_t>(tensor));
    case at::kLong:
      return use(storage_as<std::int64_t>(tensor));
    default:
      return with_floating_storage(name, tensor, use);
  }
}

/// A tensor at `start` that is laid out as `pattern` is, and that keeps `owner` alive.
inline at::Tensor tensor_like(const at::Tensor& pattern, std::byte* start, Memory owner = {}) {
  return at::from_blob(
      start, pattern.sizes(), pattern.strides(), [kept = std::move(owner)](void* /*start*/) {},
      pattern.options());
}

inline at::Tensor tensor_like(const at::Tensor& pattern, const Memory& memory) {
  return tensor_like(pattern, memory.as<std::byte>().data(), memory);
}

/// Whether equal elements would mean equal bytes on the host. libtorch may only note that a tensor
/// is negated, conjugated or zero.
inline bool have_alike_host_bytes(const at::Tensor& a, const at::Tensor& b) {
  const auto is_literal = [](const at::Tensor& tensor) {
    return tensor.is_cpu() && !tensor.is_neg() && !tensor.is_conj() && !tensor._is_zerotensor();
  };
  return is_literal(a) && is_literal(b) && a.dtype() == b.dtype() && a.sizes() == b.sizes() &&
         a.strides() == b.strides();
}

/// `to` is dense. libtorch's own copy would first read it from memory.
inline void overwrite(const at::Tensor& to, const at::Tensor& from) {
  constexpr std::size_t least_streamed = 1U << 18U;
  if (from.layout() != at::kStrided) {
    to.zero_().add_(from);
  } else if (to.nbytes() >= least_streamed && have_alike_host_bytes(to, from)) {
    copy_by_streaming({static_cast<const std::byte*>(from.const_data_ptr()), to.nbytes()},
                      static_cast<std::byte*>(to.data_ptr()));
    finish_streaming();
  } else {
    to.copy_(from);
  }
}

}  // namespace ddp::detail

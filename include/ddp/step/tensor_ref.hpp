#pragma once

#include <concepts>
#include <cstddef>
#include <span>
#include <type_traits>

#include "ddp/detail/function_ref.hpp"
#include "ddp/detail/meta.hpp"
#include "ddp/model/parameter.hpp"
#include "ddp/model/shard_handle.hpp"
#include "ddp/model/storage.hpp"
#include "ddp/model/tensor.hpp"
#include "ddp/model/visitor.hpp"

namespace ddp::detail {

/// Identifies a tensor that was given to `ready` or `use`: by its shard handle if it has one, and
/// otherwise by its memory.
struct TensorRef {
  std::span<const std::byte> memory;
  const ShardHandle* shard = nullptr;
  bool is_dense = true;
};

template <class T>
concept RangeOfParts =
    std::ranges::range<T> && (is_parameter<std::ranges::range_value_t<T>> ||
                              HasVisitor<std::ranges::range_value_t<T>, ErasingSink>);

template <class T>
void for_each_tensor_ref(T& argument, FunctionRef<void(const TensorRef&)> action) {
  if constexpr (is_parameter<std::remove_const_t<T>>) {
    for_each_tensor_ref(ParameterAccess::memory(argument), action);
  } else if constexpr (std::same_as<std::remove_const_t<T>, ParameterMemory>) {
    action({argument.grad.template as<std::byte>(), argument.shard.get()});
  } else if constexpr (HasVisitor<std::remove_const_t<T>, ErasingSink>) {
    auto& model =
        const_cast<std::remove_const_t<T>&>(argument);  // NOLINT(*-const-cast): only read.
    ModelRef{model}.walk(
        [&](const Name& /*name*/, const Tensor& tensor) { action({tensor.grad, tensor.shard}); });
  } else if constexpr (Describable<T>) {
    const auto storage = storage_of(argument);
    action({std::as_bytes(storage.elements()), nullptr, storage.is_dense});
  } else if constexpr (RangeOfParts<T>) {
    for (auto& part : argument) for_each_tensor_ref(part, action);
  } else {
    static_assert(
        never<T>,
        "ddp: ready(...) takes gradients as they were given to visit, ddp::Parameters, "
        "and sub-models; and so does use(...). For Eigen objects, include <ddp/eigen.hpp>.");
  }
}

/// An adapter specialises it for a framework's modules and tensors, with a function
/// `for_each(part, action)`.
template <class Part>
struct ShardHandlesOf {
  static void for_each(auto& part, FunctionRef<void(const ShardHandle&)> action) {
    for_each_tensor_ref(part, [&](const TensorRef& named) {
      if (named.shard != nullptr && named.shard->covers_value()) action(*named.shard);
    });
  }
};

/// Calls `action` with the handle of each sharded value among the arguments.
template <class... Parts>
void for_each_shard_handle([[maybe_unused]] FunctionRef<void(const ShardHandle&)> action,
                           Parts&... parts) {
  (ShardHandlesOf<std::remove_const_t<Parts>>::for_each(parts, action), ...);
}

}  // namespace ddp::detail

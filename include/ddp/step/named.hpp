#pragma once

#include <concepts>
#include <cstddef>
#include <span>
#include <type_traits>

#include "ddp/detail/function_ref.hpp"
#include "ddp/detail/meta.hpp"
#include "ddp/model/lease.hpp"
#include "ddp/model/name.hpp"
#include "ddp/model/parameter.hpp"
#include "ddp/model/storage.hpp"
#include "ddp/model/tensor.hpp"
#include "ddp/model/visitor.hpp"

namespace ddp::detail {

/// A tensor that an argument of `ready` or `use` stands for: by its lease if it has one, or else by
/// the memory that was given.
struct Named {
  std::span<const std::byte> memory;
  const Lease* lease = nullptr;
};

template <class T>
concept RangeOfParts =
    std::ranges::range<T> && (is_parameter<std::ranges::range_value_t<T>> ||
                              HasVisitor<std::ranges::range_value_t<T>, ErasingSink>);

template <class T>
void for_each_named(T& argument, FunctionRef<void(const Named&)> action) {
  if constexpr (is_parameter<std::remove_const_t<T>>) {
    for_each_named(ParameterAccess::memory(argument), action);
  } else if constexpr (std::same_as<std::remove_const_t<T>, ParameterMemory>) {
    action({argument.grad.template as<std::byte>(), argument.lease.get()});
  } else if constexpr (HasVisitor<std::remove_const_t<T>, ErasingSink>) {
    auto& model =
        const_cast<std::remove_const_t<T>&>(argument);  // NOLINT(*-const-cast): only read.
    ModelRef{model}.walk(
        [&](const Name& /*name*/, const Tensor& tensor) { action({tensor.grad, tensor.lease}); });
  } else if constexpr (Describable<T>) {
    action({std::as_bytes(storage_of(argument).elements())});
  } else if constexpr (RangeOfParts<T>) {
    for (auto& part : argument) for_each_named(part, action);
  } else {
    static_assert(
        never<T>,
        "ddp: ready(...) takes gradients as they were given to visit, ddp::Parameters, "
        "and sub-models; and so does use(...). For Eigen objects, include <ddp/eigen.hpp>.");
  }
}

/// Calls `action` with the lease of each sharded value among the arguments.
void for_each_lease(FunctionRef<void(const Lease&)> action, auto&... arguments) {
  [[maybe_unused]] const auto filter = [&](const Named& named) {
    if (named.lease != nullptr && named.lease->covers_value()) action(*named.lease);
  };
  (for_each_named(arguments, filter), ...);
}

}  // namespace ddp::detail

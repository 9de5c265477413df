/// Finds the tensors of libtorch's modules, and of the arguments and results of a block.
#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/core/ivalue.h>
#include <torch/csrc/jit/api/module.h>
#include <torch/nn/module.h>

#include <concepts>
#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <tuple>
#include <type_traits>
#include <utility>
#include <vector>

#include "ddp/detail/function_ref.hpp"
#include "ddp/detail/meta.hpp"
#include "ddp/error.hpp"

namespace ddp::detail {

enum class TensorRole : std::uint8_t { parameter, buffer, argument };

using NamedTensors = std::vector<std::pair<std::string, at::Tensor>>;

/// Returns the parameters or the buffers, under the names that they have in a `state_dict`.
inline NamedTensors named_tensors(const torch::nn::Module& module, TensorRole role) {
  return (role == TensorRole::buffer ? module.named_buffers() : module.named_parameters()).pairs();
}

inline NamedTensors named_tensors(const torch::jit::Module& module, TensorRole role) {
  NamedTensors all;
  const auto add = [&](const auto& list) {
    for (const auto& [name, tensor] : list) all.emplace_back(name, tensor);
  };
  role == TensorRole::buffer ? add(module.named_buffers()) : add(module.named_parameters());
  return all;
}

template <class T>
concept TorchModule = std::derived_from<std::remove_cvref_t<T>, torch::nn::Module> ||
                      std::derived_from<std::remove_cvref_t<T>, torch::jit::Module>;

/// A pointer to a module, a holder such as `torch::nn::Linear`, or a `std::ref` of a module.
template <class T>
concept PointsToModule =
    (std::is_pointer_v<T> && TorchModule<std::remove_pointer_t<T>>) || requires(const T& pointer) {
      requires TorchModule<std::remove_pointer_t<decltype(pointer.get())>>;
    };

template <class T>
concept ModuleLike = TorchModule<T> || PointsToModule<std::remove_cvref_t<T>>;

template <ModuleLike T>
auto& module_in(T& part) {
  if constexpr (TorchModule<T>) {
    return part;
  } else if constexpr (is_a<std::remove_const_t<T>, std::reference_wrapper>) {
    return part.get();
  } else if constexpr (requires { part.ptr(); }) {
    return *part.ptr();  // A const holder would otherwise give a const module.
  } else {
    if (!part) throw_error("a block was given a null module");
    return *part;
  }
}

template <class T>
concept TupleLike = requires { std::tuple_size<T>::value; };

// NOLINTBEGIN(misc-no-recursion): containers nest.

/// Calls `use` for each tensor in a module, a tensor, or a container of those. It ignores all else.
template <class T>
void for_each_tensor_in(const T& part, FunctionRef<void(const at::Tensor&, TensorRole)> use) {
  if constexpr (std::same_as<T, at::Tensor>) {
    if (part.defined()) use(part, TensorRole::argument);
  } else if constexpr (ModuleLike<T>) {
    for (const TensorRole role : {TensorRole::parameter, TensorRole::buffer}) {
      for (const auto& named : named_tensors(module_in(part), role)) use(named.second, role);
    }
  } else if constexpr (is_a<T, std::reference_wrapper>) {
    for_each_tensor_in(part.get(), use);
  } else if constexpr (is_a<T, std::optional>) {
    if (part) for_each_tensor_in(*part, use);
  } else if constexpr (std::ranges::range<T>) {
    if constexpr (std::is_class_v<std::ranges::range_value_t<T>>) {
      for (const auto& element : part) for_each_tensor_in(element, use);
    }
  } else if constexpr (TupleLike<T>) {
    std::apply([&](const auto&... elements) { (for_each_tensor_in(elements, use), ...); }, part);
  }
}

/// Calls `use` for each tensor in a block's result, and lets it replace that tensor.
template <class T>
void for_each_output(T& result, FunctionRef<void(at::Tensor&)> use) {
  if constexpr (std::same_as<T, at::Tensor>) {
    if (result.defined()) use(result);
  } else if constexpr (std::same_as<T, c10::IValue>) {
    const auto rebuilt = [&](auto elements) {
      for_each_output(elements, use);
      return elements;
    };
    if (result.isTensor()) {
      for_each_output(result.toTensor(), use);
    } else if (result.isTensorList()) {
      result = rebuilt(result.toTensorVector());
    } else if (result.isTuple()) {
      result = c10::ivalue::Tuple::create(rebuilt(result.toTupleRef().elements().vec()));
    } else if (!result.isNone() && !result.isScalar()) {
      throw_error("a block must return a tensor, or a tuple or a list of tensors");
    }
  } else if constexpr (is_a<T, std::optional>) {
    if (result) for_each_output(*result, use);
  } else if constexpr (std::ranges::range<T>) {
    for (auto& element : result) for_each_output(element, use);
  } else if constexpr (TupleLike<T>) {
    std::apply([&](auto&... elements) { (for_each_output(elements, use), ...); }, result);
  } else {
    static_assert(std::is_arithmetic_v<T>,
                  "ddp: a block must return a tensor, or a tuple or a vector of tensors.");
  }
}

// NOLINTEND(misc-no-recursion)

std::vector<at::Tensor> outputs_in(auto&& result) {
  std::vector<at::Tensor> outputs;
  for_each_output(result, [&](at::Tensor& output) { outputs.push_back(output); });
  return outputs;
}

}  // namespace ddp::detail

#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <unordered_set>

#include "ddp/detail/bytes.hpp"
#include "ddp/detail/text.hpp"
#include "ddp/model/parameter.hpp"
#include "ddp/model/shape.hpp"
#include "ddp/model/split.hpp"
#include "ddp/model/storage.hpp"
#include "ddp/model/tensor.hpp"
#include "ddp/model/visitor.hpp"

namespace ddp {

/// One trained tensor of a model. `name` is valid only during the call that receives it.
template <class T>
struct ParameterView {
  std::string_view name;
  Shape shape;
  Order order = Order::row_major;
  std::span<T> value;
  std::span<T> grad;
  ParameterOptions options;
  /// The tensor's mark, if it has one. The shape and the spans are those of this rank's part.
  std::optional<Mark> mark{};

  /// Returns the shape of the unsplit tensor.
  [[nodiscard]] Shape whole_shape() const {
    return mark ? detail::partition_of(*mark).whole_shape(shape) : shape;
  }

  /// Returns the index that element `index` of `value` has in the unsplit tensor's storage.
  [[nodiscard]] std::int64_t whole_index(Count index) const {
    std::int64_t found = index;
    if (mark) {
      detail::partition_of(*mark).for_each_run(
          shape, order, {index, 1},
          [&](std::int64_t /*own*/, std::int64_t whole, std::int64_t /*count*/) { found = whole; });
    }
    return found;
  }
};

/// Calls `function(ParameterView<T>)` for each trained tensor, in the order in which the model
/// names them. A tied tensor comes once, under its first name. Buffers are left out.
template <class M, class Function>
void for_each_parameter(M& model, Function function) {
  std::unordered_set<const void*> seen;
  const auto sink = [&]<class Visited>(const detail::Name& name, const Visited& visited) {
    if constexpr (!detail::is_buffer<Visited>) {
      using T = typename decltype(visited.value)::Element;
      detail::Tensor tensor = detail::erase(name, visited);
      if (tensor.memory != nullptr) tensor.memory->await_value();
      if (tensor.shard != nullptr) {
        tensor.value = tensor.memory->open_value();
        tensor.grad = tensor.memory->open_grad();
      }
      if (!tensor.value.empty() && !seen.insert(tensor.value.data()).second) return;
      const std::string full_name = detail::concat(name);
      // NOLINTNEXTLINE(misc-const-correctness): the function may take it as `auto&`.
      ParameterView<T> view{full_name,
                            tensor.shape,
                            tensor.order,
                            detail::view_as<T>(tensor.value),
                            detail::view_as<T>(tensor.grad),
                            tensor.options};
      if (tensor.mark != nullptr)
        view.mark = detail::make_mark(detail::checked_partition(name, tensor));
      function(view);
    }
  };
  detail::Visitor{sink}.walk(model);
}

/// One buffer of a model. `name` is valid only during the call that receives it.
template <class T>
struct BufferView {
  std::string_view name;
  Shape shape;
  Order order = Order::row_major;
  std::span<T> value;
};

/// Calls `function(BufferView<T>)` for each buffer and constant, in the order in which the model
/// names them.
template <class M, class Function>
void for_each_buffer(M& model, Function function) {
  const auto sink = [&]<class Visited>(const detail::Name& name, const Visited& visited) {
    if constexpr (detail::is_buffer<Visited>) {
      const detail::Tensor tensor = detail::erase(name, visited);
      const std::string full_name = detail::concat(name);
      // NOLINTNEXTLINE(misc-const-correctness): the function may take it as `auto&`.
      BufferView<typename decltype(visited.storage)::Element> view{
          full_name, tensor.shape, tensor.order, visited.storage.elements()};
      function(view);
    }
  };
  detail::Visitor{sink}.walk(model);
}

}  // namespace ddp

#pragma once

#include <concepts>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>

#include "ddp/detail/data_type.hpp"
#include "ddp/detail/function_ref.hpp"
#include "ddp/error.hpp"
#include "ddp/model/buffer.hpp"
#include "ddp/model/framework_hook.hpp"
#include "ddp/model/name.hpp"
#include "ddp/model/parameter.hpp"
#include "ddp/model/shape.hpp"
#include "ddp/model/shard_handle.hpp"
#include "ddp/model/storage.hpp"
#include "ddp/model/visitor.hpp"

namespace ddp::detail {

/// One visit of a tensor, without its static type.
struct Tensor {
  DataType type{};
  Shape shape{};
  Order order = Order::row_major;
  std::span<std::byte> value{};
  std::span<std::byte> grad{};  // Empty for a buffer.
  bool is_on_gpu = false;
  bool is_trained = false;
  bool is_constant = false;
  ParameterOptions options{};
  ParameterMemory* memory = nullptr;   // Set for a `Parameter`, and for an hook's tensor.
  const ShardHandle* shard = nullptr;  // If set, `grad` is empty, and perhaps `value`.
  /// Its tensors may change their memory but not their device, which `memory` may not know.
  FrameworkHook* hook = nullptr;

  [[nodiscard]] std::size_t bytes() const { return type.size_of(shape.size()); }
  /// Whether its values are in the shards of a `Zero3` trainer that has ended.
  [[nodiscard]] bool is_orphan() const { return memory != nullptr && memory->is_orphan(); }

  /// Whether a trainer moves the value into its arena.
  [[nodiscard]] bool is_value_movable() const {
    return memory != nullptr && !memory->is_value_fixed;
  }
};

template <class T>
void require_dense(const Name& name, const Storage<T>& storage) {
  if (!storage.is_dense) {
    throw_error("'", name, "' is strided; the elements of a tensor must be adjacent in memory");
  }
}

/// Whether element i of one is element i of the other. A flat array fits any shape.
template <class T>
bool elements_correspond(const Storage<T>& a, const Storage<T>& b) {
  const auto is_flat = [](const Shape& shape) {
    std::size_t long_extents = 0;
    for (const std::int64_t extent : shape.extents()) long_extents += extent > 1 ? 1U : 0U;
    return long_extents <= 1;
  };
  return is_flat(a.shape) || is_flat(b.shape) || (a.shape == b.shape && a.order == b.order);
}

template <class T>
Tensor erase(const Name& name, const Buffer<T>& buffer) {
  const Storage<T>& storage = buffer.storage;
  require_dense(name, storage);
  return {.type = data_type_of<T>(),
          .shape = storage.shape,
          .order = storage.order,
          .value = std::as_writable_bytes(storage.elements()),
          .is_on_gpu = storage.is_on_gpu,
          .is_constant = buffer.is_constant};
}

template <class T>
Tensor erase(const Name& name, const VisitedParameter<T>& parameter) {
  const auto& [value, grad, options, memory, hook] = parameter;
  Tensor tensor = erase(name, Buffer<T>{value});
  require_dense(name, grad);
  if (value.shape.size() != grad.shape.size()) {
    throw_error("'", name, "' has ", value.shape.size(), " elements, but its gradient has ",
                grad.shape.size());
  }
  if (!elements_correspond(value, grad)) {
    throw_error("'", name, "' and its gradient differ in shape (", text_of(value.shape.extents()),
                " and ", text_of(grad.shape.extents()), ") or in storage order");
  }
  tensor.grad = std::as_writable_bytes(grad.elements());
  tensor.is_on_gpu = tensor.is_on_gpu || grad.is_on_gpu;
  tensor.is_trained = true;
  tensor.options = options;
  tensor.memory = memory;
  tensor.hook = hook;
  if (memory != nullptr) tensor.shard = memory->shard.get();
  return tensor;
}

/// Passes each visit on as a `Tensor`.
struct ErasingSink {
  FunctionRef<void(const Name&, const Tensor&)> next;

  void operator()(const Name& name, const auto& visited) const { next(name, erase(name, visited)); }
};

/// A model without its static type. From here on, nothing is instantiated for each model.
class ModelRef {
 public:
  using Sink = FunctionRef<void(const Name&, const Tensor&)>;

  template <class M>
    requires(!std::same_as<M, ModelRef>)
  explicit ModelRef(M& model) : model_{std::addressof(model)}, walk_{&walk_as<M>} {}

  /// Calls `sink` for each visit, in order. Allocates nothing.
  void walk(Sink sink) const { walk_(model_, sink); }

 private:
  template <class M>
  static void walk_as(const void* model, Sink sink) {
    const ErasingSink typed{sink};
    // `M` carries whatever constness the model had.
    Visitor{typed}.walk(*static_cast<M*>(const_cast<void*>(model)));  // NOLINT(*-const-cast)
  }

  const void* model_;
  void (*walk_)(const void*, Sink);
};

}  // namespace ddp::detail

#pragma once

#include <concepts>
#include <cstddef>
#include <memory>
#include <span>

#include "ddp/detail/annotations.hpp"
#include "ddp/detail/data_type.hpp"
#include "ddp/detail/function_ref.hpp"
#include "ddp/model/parameter.hpp"
#include "ddp/model/partition.hpp"
#include "ddp/model/shape.hpp"
#include "ddp/model/storage.hpp"
#include "ddp/model/visitor.hpp"

namespace ddp::detail {

/// One visit of a tensor, without its static type.
struct Tensor {
  DataType type{};
  Shape shape{};
  Order order = Order::row_major;
  std::span<std::byte> value{};
  std::span<std::byte> grad{};  // It is empty for a buffer.
  bool is_on_gpu = false;
  bool is_trained = false;
  bool is_constant = false;
  ParameterOptions options{};
  ParameterMemory* memory = nullptr;   // It is set for a `Parameter` or a framework's tensor.
  const ShardHandle* shard = nullptr;  // If it is set, `grad` is empty, and under `Zero3` `value`.
  /// A framework's tensor may change its memory but not its device, which `memory` may not know.
  FrameworkHook* hook = nullptr;
  const Partition* mark = nullptr;  // It is valid only during the visit.

  [[nodiscard]] std::size_t bytes() const { return type.size_of(shape.size()); }
  /// Returns whether the value is in the shards of a `Zero3` trainer that has been destroyed.
  [[nodiscard]] bool is_orphan() const { return memory != nullptr && memory->is_orphan(); }

  /// Returns whether a trainer moves the value into its flat array.
  [[nodiscard]] bool is_value_movable() const {
    return memory != nullptr && !memory->is_value_fixed;
  }
};

/// A view of a `Storage` without its element type, so that no check is instantiated for each type.
struct UntypedStorage {
  template <class T>
  UntypedStorage(const Storage<T>& storage)  // NOLINT(google-explicit-constructor)
      : type{data_type_of<T>()},
        data{storage.data},
        shape{&storage.shape},
        order{storage.order},
        is_dense{storage.is_dense},
        is_on_gpu{storage.is_on_gpu} {}

  DataType type;
  void* data;
  const Shape* shape;
  Order order;
  bool is_dense;
  bool is_on_gpu;
};

/// Describes a buffer. Throws if its storage is strided.
DDP_DECL Tensor make_tensor(const Name& name, const UntypedStorage& value, bool is_constant);

/// Describes a trained tensor. Throws if either storage is strided, or if the two do not match.
DDP_DECL Tensor make_tensor(const Name& name, const UntypedStorage& value,
                            const UntypedStorage& grad, const ParameterOptions& options,
                            ParameterMemory* memory, FrameworkHook* hook);

/// Returns what the tensor's mark says. Throws if it does not fit the tensor.
DDP_DECL Partition checked_partition(const Name& name, const Tensor& tensor);

template <class T>
Tensor erase(const Name& name, const Buffer<T>& buffer) {
  Tensor tensor = make_tensor(name, buffer.storage, buffer.is_constant);
  tensor.mark = buffer.mark;
  return tensor;
}

template <class T>
Tensor erase(const Name& name, const VisitedParameter<T>& visit) {
  Tensor tensor =
      make_tensor(name, visit.value, visit.grad, visit.options, visit.memory, visit.hook);
  tensor.mark = visit.mark;
  return tensor;
}

/// Passes each visit on as a `Tensor`.
struct ErasingSink {
  FunctionRef<void(const Name&, const Tensor&)> next;

  void operator()(const Name& name, const auto& visited) const { next(name, erase(name, visited)); }
};

/// Refers to a model of any type, so that the code which uses it is not instantiated for each.
class ModelRef {
 public:
  using Sink = FunctionRef<void(const Name&, const Tensor&)>;

  template <class M>
    requires(!std::same_as<M, ModelRef>)
  explicit ModelRef(M& model) : model_{std::addressof(model)}, walk_{&walk_as<M>} {}

  /// Calls `sink` for each visit, in order, and allocates nothing.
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

#if !defined(DDP_SEPARATE_COMPILATION)
#include "ddp/model/impl/tensor.ipp"
#endif

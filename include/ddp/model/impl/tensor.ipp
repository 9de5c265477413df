#pragma once

#include <cstdint>

#include "ddp/error.hpp"
#include "ddp/model/tensor.hpp"

namespace ddp::detail {

/// Returns the elements as bytes. Throws if they are strided.
inline std::span<std::byte> dense_bytes(const Name& name, const UntypedStorage& storage) {
  if (!storage.is_dense)
    throw_error("'", name, "' is strided; the elements of a tensor must be adjacent in memory");
  if (storage.data == nullptr) return {};
  return {static_cast<std::byte*>(storage.data), storage.type.size_of(storage.shape->size())};
}

/// Returns whether element i of one is element i of the other. A flat array fits any shape.
inline bool elements_correspond(const UntypedStorage& a, const UntypedStorage& b) {
  const auto is_flat = [](const Shape& shape) {
    std::size_t long_extents = 0;
    for (const std::int64_t extent : shape.extents()) long_extents += extent > 1 ? 1U : 0U;
    return long_extents <= 1;
  };
  return is_flat(*a.shape) || is_flat(*b.shape) || (*a.shape == *b.shape && a.order == b.order);
}

DDP_DECL Tensor make_tensor(const Name& name, const UntypedStorage& value, bool is_constant) {
  return {.type = value.type,
          .shape = *value.shape,
          .order = value.order,
          .value = dense_bytes(name, value),
          .is_on_gpu = value.is_on_gpu,
          .is_constant = is_constant};
}

DDP_DECL Tensor make_tensor(const Name& name, const UntypedStorage& value,
                            const UntypedStorage& grad, const ParameterOptions& options,
                            ParameterMemory* memory, FrameworkHook* hook) {
  Tensor tensor = make_tensor(name, value, /*is_constant=*/false);
  tensor.grad = dense_bytes(name, grad);
  if (value.shape->size() != grad.shape->size()) {
    throw_error("'", name, "' has ", value.shape->size(), " elements, but its gradient has ",
                grad.shape->size());
  }
  if (!elements_correspond(value, grad)) {
    throw_error("'", name, "' and its gradient differ in shape (", text_of(value.shape->extents()),
                " and ", text_of(grad.shape->extents()), ") or in storage order");
  }
  tensor.is_on_gpu = tensor.is_on_gpu || grad.is_on_gpu;
  tensor.is_trained = true;
  tensor.options = options;
  tensor.memory = memory;
  tensor.hook = hook;
  if (memory != nullptr) tensor.shard = memory->shard.get();
  return tensor;
}

DDP_DECL Partition checked_partition(const Name& name, const Tensor& tensor) {
  if (tensor.mark == nullptr) return {};
  const Partition& mark = *tensor.mark;
  if (mark.is_partial && !tensor.is_trained)
    throw_error("'", name, "' is a buffer, so it cannot have a partial gradient");
  const std::span<const std::int64_t> extents = tensor.shape.extents();
  if (mark.dimension >= std::ssize(extents)) {
    throw_error("'", name, "' has the shape ", text_of(extents),
                ", so it cannot be split along dimension ", mark.dimension,
                "; dimensions count from 0");
  }
  if (mark.dimension == Partition::no_dimension || tensor.shape[mark.dimension] == mark.extent())
    return mark;
  throw_error("'", name, "' has the shape ", text_of(extents),
              ", but its ddp::Split gives this rank ", mark.extent(), " of the ",
              mark.whole_extent(), " indices of dimension ", mark.dimension,
              extents.size() == 1 ? "; a matrix in a flat array needs its shape, as in "
                                    "ddp::HostSpan{pointer, {rows, columns}}"
                                  : "");
}

}  // namespace ddp::detail

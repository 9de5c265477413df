#pragma once

#include "ddp/checkpoint/entry.hpp"
#include "ddp/model/tensor_info.hpp"

namespace ddp::detail {

/// Returns the entry for a model's tensor, or for an array that has its shape.
inline Entry entry_of(const TensorInfo& tensor, Distribution distribution,
                      const TensorSlice& slice) {
  return {.name = tensor.name,
          .type = tensor.type,
          .shape = tensor.held_shape,
          .order = tensor.order,
          .distribution = distribution,
          .slice = slice,
          .aliases = tensor.aliases,
          .partition = tensor.partition,
          .holder = tensor.holder,
          .is_copy = tensor.is_copy};
}

}  // namespace ddp::detail

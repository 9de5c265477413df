#pragma once

#include <span>
#include <string>

#include "ddp/detail/data_type.hpp"
#include "ddp/detail/meta.hpp"
#include "ddp/detail/text.hpp"
#include "ddp/error.hpp"
#include "ddp/model/layout.hpp"
#include "ddp/step/placement.hpp"

namespace ddp::detail {

/// What a trainer works out about a model before it touches any memory.
struct Blueprint {
  Layout layout;
  Placement placement;

  /// All of it as text, for comparing ranks.
  [[nodiscard]] std::string describe() const {
    return layout.describe() + placement.describe(layout.tensors());
  }
};

template <class... Policies>
std::string describe_policies(TypeList<Policies...> /*policies*/) {
  return (concat("the policy ", type_name<Policies>(), "\n") + ...);
}

inline void require_type(std::span<const Descriptor> tensors, DataType expected) {
  for (const Descriptor& tensor : tensors) {
    if (tensor.is_trained && tensor.type != expected) {
      throw_error("'", tensor.name, "' holds ", tensor.type,
                  ", but the trainer's precision is for ", expected,
                  "; use ddp::Fp32 for a model of float, and ddp::Fp64 for double");
    }
  }
}

}  // namespace ddp::detail

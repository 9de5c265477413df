#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "ddp/detail/function_ref.hpp"
#include "ddp/model/parameter_table.hpp"
#include "ddp/step/backend/backend.hpp"
#include "ddp/step/checks/gradient_check.hpp"
#include "ddp/step/setup/placement.hpp"
#include "ddp/step/state/first_norm.hpp"
#include "ddp/step/state/fixed_point_sum.hpp"
#include "ddp/step/state/regions.hpp"
#include "ddp/world/call.hpp"
#include "ddp/world/world.hpp"

namespace ddp::detail {

/// What all parts of one trainer's state work with.
struct Site {
  World* world;
  /// The trainer's, for its collective calls.
  std::int32_t object;
  Backend* backend;
  const ParameterTable* layout;
  const Placement* placement;
  /// Null unless the summation is `Reproducible`.
  FixedPointSum* fixed_point = nullptr;
  FirstNorm* first_norm = nullptr;
  GradientCheck* check = nullptr;

  [[nodiscard]] std::span<const Bucket> buckets() const { return placement->buckets(); }
  [[nodiscard]] const TensorInfo& tensor(const Slot& slot) const {
    return layout->tensors()[slot.tensor];
  }
  [[nodiscard]] bool is_parameter(const Slot& slot) const { return tensor(slot).memory != nullptr; }
  [[nodiscard]] Call call(CallName name) const { return {.name = name, .object = object}; }

  [[nodiscard]] Regions allocate(FunctionRef<Array(const Bucket&)> shape) const {
    return {*placement, shape, [&](std::size_t bytes) { return backend->space().allocate(bytes); }};
  }

  /// Collective. For arrays that are exchanged.
  [[nodiscard]] Regions allocate_shared(FunctionRef<Array(const Bucket&)> shape) const {
    return {*placement, shape, [&](std::size_t bytes) { return backend->allocate_shared(bytes); }};
  }

  /// Copies a `Parameter`'s values from wherever it has been so far. Collective for an orphan.
  void copy_in(const Slot& slot, const Array& to) const {
    const TensorInfo& from = tensor(slot);
    from.is_orphan()
        ? from.shard->transfer_value(to.data, backend->space(), from.memory->space, *world)
        : backend->space().copy(from.value, to.data, from.memory->space);
  }

  [[nodiscard]] std::int64_t model_owned_value_bytes() const {
    return trained_bytes([](const TensorInfo& own) { return !own.is_value_movable(); });
  }
  [[nodiscard]] std::int64_t model_owned_gradient_bytes() const {
    return trained_bytes([](const TensorInfo& own) { return own.memory == nullptr; });
  }

 private:
  [[nodiscard]] std::int64_t trained_bytes(FunctionRef<bool(const TensorInfo&)> counts) const {
    std::size_t bytes = 0;
    for (const TensorInfo& own : layout->tensors())
      bytes += own.is_trained && counts(own) ? own.bytes() : 0;
    return static_cast<std::int64_t>(bytes);
  }
};

}  // namespace ddp::detail

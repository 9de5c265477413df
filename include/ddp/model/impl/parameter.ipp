#pragma once

#include <utility>

#include "ddp/detail/quoted.hpp"
#include "ddp/error.hpp"
#include "ddp/model/parameter.hpp"
#include "ddp/model/shard_handle.hpp"
#include "ddp/model/value_gate.hpp"

namespace ddp::detail {

DDP_DECL bool ParameterMemory::is_value_sharded() const { return shard && shard->covers_value(); }

DDP_DECL bool ParameterMemory::is_orphan() const {
  return is_value_sharded() && shard->is_detached();
}

DDP_DECL void ParameterMemory::await_value() const {
  if (gate) gate->request();
}

DDP_DECL void throw_torn(std::string_view name) {
  throw_error(Quoted{name}, " is partly updated, since its step failed; use the last checkpoint");
}

DDP_DECL std::span<std::byte> ParameterMemory::open_value() const {
  await_value();
  return is_value_sharded() ? shard->value(space) : value.as<std::byte>();
}

DDP_DECL std::span<std::byte> ParameterMemory::open_grad() const {
  return shard ? shard->grad(space) : grad.as<std::byte>();
}

inline void copy_elements(const ParameterMemory& from, ParameterMemory& to, bool onto_zeros) {
  const auto copy = [&](std::span<const std::byte> source, std::span<std::byte> target) {
    onto_zeros&& to.space.gpu() == MemorySpace::host
        ? copy_onto_zeros(source, target.data())
        : to.space.copy(source, target.data(), from.space);
  };
  copy(from.open_value(), to.open_value());
  to.is_torn = from.is_torn;
  // A sharded gradient has memory only while it is in use.
  if (!from.shard || from.shard->has_grad()) copy(from.open_grad(), to.open_grad());
}

DDP_DECL UntypedParameter::UntypedParameter(const Shape& extents, DataType element,
                                            const MemorySpace& space)
    : shape{extents},
      type{element},
      memory{space.allocate(type.size_of(shape.size())), space.allocate(type.size_of(shape.size())),
             space} {}

DDP_DECL UntypedParameter::UntypedParameter(const UntypedParameter& other)
    : UntypedParameter{other.shape, other.type, other.memory.space} {
  copy_elements(other.memory, memory, /*onto_zeros=*/true);
}

// NOLINTNEXTLINE(bugprone-exception-escape): the empty shape is valid.
DDP_DECL UntypedParameter::UntypedParameter(UntypedParameter&& other) noexcept
    : shape{std::exchange(other.shape, Shape{0})},
      type{other.type},
      memory{std::exchange(other.memory, {})} {}

DDP_DECL UntypedParameter& UntypedParameter::operator=(const UntypedParameter& other) {
  if (this == &other) return *this;
  if (shape != other.shape || memory.is_orphan() || (memory.gate && memory.gate->is_lost())) {
    memory = UntypedParameter{other}.memory;
    shape = other.shape;
  } else {
    copy_elements(other.memory, memory, /*onto_zeros=*/false);
  }
  return *this;
}

// NOLINTNEXTLINE(*-noexcept-move-*, bugprone-exception-escape)
DDP_DECL UntypedParameter& UntypedParameter::operator=(UntypedParameter&& other) {
  if (this == &other || (!memory.trainer.expired() && shape == other.shape)) return *this = other;
  shape = std::exchange(other.shape, Shape{0});
  memory = std::exchange(other.memory, {});
  return *this;
}

DDP_DECL UntypedParameter::~UntypedParameter() = default;

}  // namespace ddp::detail

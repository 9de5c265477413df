#pragma once

#include <cstddef>
#include <memory>
#include <span>
#include <utility>
#include <vector>

#include "ddp/device/memory.hpp"
#include "ddp/step/replica.hpp"

namespace ddp::detail {

/// Collective under sharding, where each bucket is gathered in turn. Copies one of the
/// `OptimizerSet`'s arrays to the host: for each tensor, the elements that this rank has in `next`.
inline std::vector<Memory> copy_to_host(Replica& replica, std::size_t array,
                                        const BucketLayout& next, const FrozenTensors& frozen) {
  const StepContext& context = replica.context();
  const OptimizerSet& optimizers = replica.optimizers();
  const MemorySpace space = context.backend->space();
  std::vector<Memory> by_tensor(context.table->tensors().size());
  const auto keep = [&](const Slot& slot, const Array& elements) {
    by_tensor[slot.tensor] = allocate_on_host(elements.bytes().size());
    MemorySpace{}.copy(elements.bytes(), by_tensor[slot.tensor].as<std::byte>().data(), space);
  };
  for (const Bucket& bucket : context.buckets()) {
    const DataType type = array == optimizers.values() ? bucket.format.value : bucket.format.wide;
    std::vector<Slot> moving;
    for (const Slot& slot : bucket.slots) {
      if (optimizers.type_of(array, slot).bytes == 0 ||
          (array != optimizers.values() && !frozen.needs_state(slot.tensor)))
        continue;
      if (context.stage.shards_state && !optimizers.is_at_owner(array, slot)) {
        moving.push_back(slot);
      } else {
        keep(slot, optimizers.array_of(array, slot));
      }
    }
    if (moving.empty() || bucket.size == 0) continue;

    const Memory scratch = space.allocate(type.size_of(bucket.size));
    const Array whole{scratch.as<std::byte>().data(), bucket.size, type};
    for (const Slot& slot : moving) {
      const TensorSlice own = optimizers.slice_of(array, slot);
      space.copy({own.data, type.size_of(own.size)},
                 whole.part(slot.offset + own.start, own.size).data, space);
    }
    context.queue->run({Collective::Kind::all_gather, whole.bytes()});
    context.queue->synchronize();
    for (const Slot& slot : moving) {
      const auto [start, size] = next.owned_of(next.slot_of(slot.tensor));
      keep(slot, whole.part(slot).part(start, size));
    }
  }
  return by_tensor;
}

/// Collective, between steps. Returns a replica with another layout, which continues where `old`
/// was. The state waits on the host meanwhile, so that a GPU needs no room for both.
inline std::unique_ptr<Replica> rebucket(Replica& old, ParameterTable& table,
                                         const BucketLayout& layout, const FrozenTensors& frozen) {
  // Without sharding, the new store finds the values in the model.
  const std::size_t arrays = old.optimizers().values() + (old.context().stage.shards_state ? 1 : 0);
  std::vector<std::vector<Memory>> copies(arrays);
  for (std::size_t array = 0; array < arrays; ++array)
    copies[array] = copy_to_host(old, array, layout, frozen);
  old.free(table);

  std::unique_ptr<Replica> next = old.with_layout(layout);
  next->bind_parameters(table);
  next->follow_frozen_tensors();
  for (std::size_t array = 0; array < arrays; ++array) {
    for (const Bucket& bucket : layout.buckets()) {
      for (const Slot& slot : bucket.slots) {
        const Memory kept = std::move(copies[array][slot.tensor]);
        if (kept.as<std::byte>().empty()) continue;
        const TensorSlice piece = next->optimizers().slice_of(array, slot);
        piece.space.copy(kept.as<std::byte>(), piece.data, {});
      }
    }
  }
  next->publish_values();
  return next;
}

}  // namespace ddp::detail

#pragma once

#include <cstddef>
#include <string>
#include <utility>
#include <vector>

#include "ddp/checkpoint/entry.hpp"
#include "ddp/checkpoint/state_dict.hpp"
#include "ddp/checkpoint/tensor_entry.hpp"
#include "ddp/detail/text.hpp"
#include "ddp/step/context.hpp"
#include "ddp/step/optimizer/optimizer_set.hpp"

namespace ddp::detail {

/// Emits one of the `OptimizerSet`'s arrays for every tensor that has it, under the name that
/// `name_of` gives. `has_state` is as `FrozenTensors::emit` returns it.
inline void emit_array(const Scope& scope, const StepContext& context, OptimizerSet& optimizers,
                       std::size_t array, const std::vector<bool>& has_state,
                       FunctionRef<std::string(const Slot&)> name_of) {
  for (std::size_t i = 0; i < context.table->tensors().size(); ++i) {
    const TensorInfo& tensor = context.table->tensors()[i];
    if (!tensor.is_trained || (array != optimizers.values() && !has_state[i])) continue;
    const Slot& slot = context.layout->slot_of(i);
    const DataType type = optimizers.type_of(array, slot);
    if (type.bytes == 0) continue;
    const bool is_import = scope.is_for_weights() && array == optimizers.masters();
    Entry entry = entry_of(
        tensor, context.stage.shards_state ? Distribution::sharded : Distribution::replicated,
        is_import ? optimizers.imported_masters(slot) : optimizers.slice_of(array, slot));
    if (array != optimizers.values() && optimizers.is_divided(slot)) {
      entry.distribution = Distribution::by_machine;
      entry.is_saved_elsewhere = !context.shared_update->saves(i);
    }
    entry.name = name_of(slot);
    entry.type = type;
    entry.tensor_ranks = context.tensor_ranks();
    scope.emit(std::move(entry));
  }
}

/// An elastic snapshot treats constants as it does the trained tensors, and copies them seldom.
inline void emit_buffers(const Scope& scope, const ParameterTable& table, bool wants_constants) {
  const auto is_wanted = [&](const TensorInfo& tensor) {
    return !tensor.is_trained && (wants_constants || !tensor.is_constant);
  };
  std::vector<Entry> held;
  table.for_each_buffer([&](const TensorInfo& known, const Tensor& now) {
    if (!is_wanted(known)) return;
    const bool is_copied_seldom = known.is_constant && scope.is_snapshotting();
    Entry& entry = held.emplace_back(
        entry_of(known, is_copied_seldom ? Distribution::replicated : Distribution::from_rank_0,
                 scope.whole_entry(known.name, now, {}).slice));
    entry.shape = now.shape;
    entry.order = now.order;
  });
  for (auto next = held.begin(); const TensorInfo& tensor : table.tensors()) {
    if (is_wanted(tensor))
      scope.emit(tensor.is_held ? *next++ : entry_of(tensor, Distribution::from_rank_0, {}));
  }
}

/// Emits a trainer's tensors as the entries of a `StateDict`. Each rank gives the elements that it
/// updates, so the entries do not show how they were bucketed or sharded.
inline void emit_tensors(const Scope& scope, const StepContext& context, OptimizerSet& optimizers,
                         const std::vector<bool>& has_state, bool has_average) {
  const Scope model = scope.in_section(Section::model);
  if (!scope.wants_trained_tensors())
    return emit_buffers(model, *context.table, /*wants_constants=*/false);
  const auto own_name = [&](const Slot& slot) { return context.tensor(slot).name; };
  if (!scope.is_for_weights()) {
    optimizers.allocate([&](std::size_t tensor) { return bool{has_state[tensor]}; });
  }
  emit_array(model, context, optimizers, optimizers.values(), has_state, own_name);
  emit_buffers(model, *context.table, /*wants_constants=*/true);
  if (!scope.is_for_weights()) {
    const Scope optimizer = scope.in_section(Section::optimizer);
    for (std::size_t array = 0; array < optimizers.average(); ++array) {
      emit_array(optimizer, context, optimizers, array, has_state, [&](const Slot& slot) {
        const bool is_master = array == optimizers.masters();
        return concat(own_name(slot), ".",
                      is_master ? "master" : optimizers.group_of(slot).state_names[array]);
      });
    }
    if (has_average) {
      emit_array(optimizer, context, optimizers, optimizers.average(), has_state,
                 [&](const Slot& slot) { return concat(own_name(slot), ".ema"); });
    }
  } else if (scope.is_loading()) {
    // An import reads the values into the master weights too, which keep the digits that 16 bits
    // lose.
    emit_array(scope, context, optimizers, optimizers.masters(), has_state, own_name);
  }
}

}  // namespace ddp::detail

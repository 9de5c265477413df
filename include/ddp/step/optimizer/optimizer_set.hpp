#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <utility>
#include <vector>

#include "ddp/checkpoint/entry.hpp"
#include "ddp/device/rule.hpp"
#include "ddp/step/context.hpp"
#include "ddp/step/optimizer/frozen_tensors.hpp"
#include "ddp/step/optimizer/tensor_owners.hpp"
#include "ddp/step/step_report.hpp"
#include "ddp/step/store/parameter_store.hpp"
#include "ddp/step/store/segment_table.hpp"

namespace ddp::detail {

/// Owns the optimizers' state and the master weights that this rank keeps, and runs the fused
/// updates. Each tensor belongs to one group, which has an optimizer and so a kernel.
///
/// Each tensor has numbered arrays: its optimizer's states, then `masters()`, then `values()`.
/// Checkpoints, snapshots, new buckets and whole-tensor optimizers all reach them by `slice_of`.
/// They are sharded as the buckets are, but a `TensorOptimizer`'s states lie whole at their owner.
class OptimizerSet {
 public:
  OptimizerSet(const StepContext& context, std::span<const OptimizerKernels> groups,
               const ParameterStore& store, const FrozenTensors& frozen)
      : context_{context},
        groups_{groups},
        store_{&store},
        frozen_{&frozen},
        owners_{context.table->tensors(), groups, context.layout->shard().shards},
        places_(context.table->tensors().size()) {
    std::size_t coefficients = 0;
    for (const OptimizerKernels& group : groups) {
      most_states_ = std::max(most_states_, group.state_names.size());
      coefficients = std::max(coefficients, group.coefficients);
    }
    std::int64_t largest = 0;
    std::int64_t owned = 0;
    for (const Bucket& bucket : context.buckets()) {
      largest = std::max(largest, bucket.size);
      owned += bucket.own_size;
    }
    // Each tensor may come to have coefficients of its own.
    context.backend->prepare(
        {std::max(largest, owned), places_.size() * coefficients, places_.size()});
  }

  [[nodiscard]] const TensorOwners& owners() const { return owners_; }
  [[nodiscard]] const OptimizerKernels& group_of(const Slot& slot) const {
    return groups_[context_.tensor(slot).group];
  }

  /// Gives zeroed state and master weights to the wanted tensors that have none yet.
  void allocate(FunctionRef<bool(std::size_t tensor)> is_wanted) {
    for (std::size_t group = 0; group < groups_.size(); ++group) {
      for (std::size_t kind = 0; kind < context_.layout->formats().size(); ++kind)
        add_block(group, kind, is_wanted);
    }
  }

  void allocate_as_needed() {
    allocate([&](std::size_t tensor) { return frozen_->needs_state(tensor); });
  }

  /// After a load, gives the tensors for which it had no state that of an untrained tensor.
  void reset_all_but(const std::vector<bool>& has_state) const {
    bool has_reset = false;
    for (std::size_t tensor = 0; tensor < places_.size(); ++tensor) {
      if (has_state[tensor] || !places_[tensor].block) continue;
      has_reset = true;
      for (std::size_t array = 0; array < values(); ++array) {
        const TensorSlice own = slice_of(array, context_.layout->slot_of(tensor));
        clear(*context_.backend, {own.data, own.size, context_.layout->formats().front().wide});
      }
    }
    if (has_reset) reconcile_masters();
  }

  /// Makes the step's second pass, which scales the gradient, clips it and applies each
  /// element-wise optimizer's rule.
  void update() const {
    for (const Block& block : blocks_) {
      if (block.group->sees_whole_tensors) continue;
      context_.backend->update(
          block.group->update[block.kind],
          {block.updating.all(), block.sharded.as<std::byte>().data(), block.pitch()});
    }
  }

  /// Sets each master weight whose value the program has written to that value. `update` does this
  /// by itself, so a step needs it `only_for_whole_tensors`.
  void reconcile_masters(bool only_for_whole_tensors = false) const {
    for (const Block& block : blocks_) {
      if (block.group->sees_whole_tensors || !only_for_whole_tensors) reconcile(block);
    }
  }

  [[nodiscard]] std::size_t masters() const { return most_states_; }
  [[nodiscard]] std::size_t values() const { return most_states_ + 1; }

  /// Returns the type of the elements of a tensor's array, which has no bytes if the tensor's
  /// optimizer or format lacks that array.
  [[nodiscard]] DataType type_of(std::size_t array, const Slot& slot) const {
    const Format& format = context_.buckets()[slot.bucket].format;
    if (array == values()) return format.value;
    const bool exists =
        array == masters() ? format.has_master() : array < group_of(slot).state_names.size();
    return exists ? format.wide : DataType{.bytes = 0};
  }

  /// Returns whether one rank has all of the array, whatever the layout of the buckets.
  [[nodiscard]] bool is_at_owner(std::size_t array, const Slot& slot) const {
    return array < masters() && group_of(slot).sees_whole_tensors;
  }

  /// Returns the elements of one of a tensor's arrays that this rank has. All but the values must
  /// have been allocated.
  [[nodiscard]] TensorSlice slice_of(std::size_t array, const Slot& slot) const {
    const DataType type = type_of(array, slot);
    const auto [start, size] = range_of(array, slot);
    if (size == 0 || type.bytes == 0) return {};
    if (array == values())
      return {static_cast<std::byte*>(store_->value_at(slot, start)), start, size, space()};
    const Place& place = places_[slot.tensor];
    const Block& block = blocks_[place.block.value()];  // NOLINT(*-unchecked-optional-access)
    const auto at = [&](const Memory& memory, std::int64_t first) {
      return TensorSlice{memory.as<std::byte>().data() + type.size_of(first), start, size, space()};
    };
    const auto index = static_cast<std::int64_t>(std::min(array, block.sharded_states()));
    return is_at_owner(array, slot)
               ? at(block.whole,
                    place.whole_offset + round_up(size, granule) * static_cast<std::int64_t>(array))
               : at(block.sharded, place.offset + block.pitch() * index);
  }

  /// Frees the state early, to lower peak memory while the buckets are rebuilt.
  void free() {
    for (Block& block : blocks_) block.sharded = block.whole = {};
  }

  /// It counts the state that the next step will allocate too.
  void add_to(MemoryReport& report) const {
    for (const Bucket& bucket : context_.buckets()) {
      for (const Slot& slot : bucket.slots) {
        if (!places_[slot.tensor].block && !frozen_->needs_state(slot.tensor)) continue;
        for (std::size_t array = 0; array < values(); ++array) {
          (array == masters() ? report.master_weights : report.optimizer_state) +=
              type_of(array, slot).bytes * round_up(range_of(array, slot).size, granule);
        }
      }
    }
  }

 private:
  /// The tensors that one call of a kernel updates: those of one group and one kind that got their
  /// state at the same time.
  struct Block {
    const OptimizerKernels* group = nullptr;
    std::size_t kind = 0;
    /// Leads from the reduced gradients to the values.
    SegmentTable updating{};
    /// Leads from the values to the master weights.
    SegmentTable widening{};
    /// The arrays that are sharded as the buckets are, each `pitch` elements after the last.
    Memory sharded{};
    /// The states of the whole tensors that this rank owns.
    Memory whole{};

    [[nodiscard]] std::size_t sharded_states() const {
      return group->sees_whole_tensors ? 0 : group->state_names.size();
    }
    /// The gap keeps the arrays of a model of round size from competing for the same cache sets.
    [[nodiscard]] std::int64_t pitch() const { return updating.size() + 17 * granule; }
  };

  /// Says where a tensor's arrays start in those of its block.
  struct Place {
    std::optional<std::size_t> block;
    std::int64_t offset = 0;
    std::int64_t whole_offset = 0;
  };

  [[nodiscard]] MemorySpace space() const { return context_.backend->space(); }

  [[nodiscard]] BucketLayout::Range range_of(std::size_t array, const Slot& slot) const {
    if (!is_at_owner(array, slot)) return context_.layout->owned_of(slot);
    const bool is_owner = owners_.owner_of(slot.tensor) == context_.layout->shard().index;
    return {0, is_owner ? slot.size : 0};
  }

  void reconcile(const Block& block) const {
    const Format& format = context_.layout->formats()[block.kind];
    if (format.has_master())
      context_.backend->move(block.widening.all(), format.wide, format.value, Store::reconcile);
  }

  void add_block(std::size_t group, std::size_t kind, FunctionRef<bool(std::size_t)> is_wanted) {
    Block block{&groups_[group], kind};
    std::vector<std::pair<Segment, Place>> members;
    std::int64_t whole_size = 0;
    for (const Bucket& bucket : context_.buckets()) {
      for (const Slot& slot : bucket.slots) {
        if (bucket.kind != kind || context_.tensor(slot).group != group ||
            places_[slot.tensor].block || !is_wanted(slot.tensor))
          continue;
        // A rank's shard starts at a granule, so the pieces of tensors in it do too.
        const TensorSlice own = slice_of(values(), slot);
        members.push_back({{own.data, reduced_piece(context_, store_->gradients(), slot).data,
                            own.size, static_cast<std::int64_t>(slot.tensor)},
                           {blocks_.size(), block.updating.size(), whole_size}});
        block.updating.add(members.back().first);
        if (is_at_owner(0, slot))
          whole_size +=
              round_up(range_of(0, slot).size, granule) * std::ssize(block.group->state_names);
      }
    }
    if (members.empty()) return;

    const Format& format = context_.layout->formats()[kind];
    const std::size_t array_bytes = format.wide.size_of(block.pitch());
    block.updating.upload(space());
    block.whole = space().allocate(format.wide.size_of(whole_size));
    block.sharded =
        space().allocate(array_bytes * (block.sharded_states() + (format.has_master() ? 1 : 0)));
    for (const auto& [segment, place] : members) {
      if (!format.has_master()) break;
      block.widening.add({block.sharded.as<std::byte>().data() +
                              array_bytes * block.sharded_states() +
                              format.wide.size_of(place.offset),
                          segment.target, segment.size});
    }
    block.widening.upload(space());
    reconcile(blocks_.emplace_back(std::move(block)));
    for (const auto& [segment, place] : members)
      places_[static_cast<std::size_t>(segment.tensor)] = place;
  }

  StepContext context_;
  std::span<const OptimizerKernels> groups_;
  const ParameterStore* store_;
  const FrozenTensors* frozen_;
  TensorOwners owners_;
  std::size_t most_states_ = 0;
  std::vector<Place> places_;  // One for each tensor.
  std::vector<Block> blocks_;
};

}  // namespace ddp::detail

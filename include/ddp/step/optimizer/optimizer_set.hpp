#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <map>
#include <optional>
#include <span>
#include <tuple>
#include <utility>
#include <vector>

#include "ddp/checkpoint/entry.hpp"
#include "ddp/device/rule.hpp"
#include "ddp/step/context.hpp"
#include "ddp/step/optimizer/frozen_tensors.hpp"
#include "ddp/step/optimizer/shared_update.hpp"
#include "ddp/step/optimizer/tensor_owners.hpp"
#include "ddp/step/step_report.hpp"
#include "ddp/step/store/parameter_store.hpp"
#include "ddp/step/store/segment_table.hpp"

namespace ddp::detail {

/// Owns the optimizers' state, master weights and average that this rank keeps, and runs the fused
/// updates. Each tensor belongs to one group, which has an optimizer and so a kernel.
///
/// Each tensor has numbered arrays: its optimizer's states, then `masters()`, `average()` and
/// `values()`. They are sharded as the buckets are, but a `TensorOptimizer`'s states lie whole at
/// their owner, and a rank has all but the values only for its part of a divided tensor.
class OptimizerSet {
 public:
  OptimizerSet(const StepContext& context, std::span<const OptimizerKernels> groups,
               const ParameterStore& store, const FrozenTensors& frozen, bool averages)
      : context_{context},
        groups_{groups},
        store_{&store},
        frozen_{&frozen},
        averages_{averages},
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
        {std::max(largest, owned), places_.size() * coefficients, places_.size() + 1});
  }

  [[nodiscard]] const TensorOwners& owners() const { return owners_; }
  [[nodiscard]] const OptimizerKernels& group_of(const Slot& slot) const {
    return groups_[context_.tensor(slot).group];
  }

  /// Gives their arrays to the wanted tensors that have none yet. The states start at zero, and the
  /// master weights and the average at the values.
  void allocate(FunctionRef<bool(std::size_t tensor)> is_wanted) {
    std::map<std::tuple<std::size_t, std::size_t, bool>, std::vector<Slot>> members;
    for_each_slot([&](const Slot& slot) {
      if (!places_[slot.tensor].block && is_wanted(slot.tensor)) {
        members[{context_.tensor(slot).group, context_.buckets()[slot.bucket].kind,
                 is_shared(slot)}]
            .push_back(slot);
      }
    });
    for (const auto& [key, slots] : members) add_block(slots);
  }

  void allocate_as_needed() {
    allocate([&](std::size_t tensor) { return frozen_->needs_state(tensor); });
    imported_ = {};
  }

  /// Returns where an import writes this rank's piece of a tensor's master weights. Those of a
  /// tensor without arrays wait on the host, since it may yet be frozen and so need none.
  [[nodiscard]] TensorSlice imported_masters(const Slot& slot) {
    if (places_[slot.tensor].block) return slice_of(masters(), slot);
    const auto [start, size] = range_of(masters(), slot);
    imported_.resize(places_.size());
    Memory& memory = imported_[slot.tensor];
    if (memory.as<std::byte>().empty())
      memory = allocate_on_host(type_of(masters(), slot).size_of(size));
    return {memory.as<std::byte>().data(), start, size};
  }

  /// After a load, gives the tensors for which it had no state that of an untrained tensor.
  void reset_all_but(const std::vector<bool>& has_state) {
    imported_ = {};
    bool has_reset = false;
    for (std::size_t tensor = 0; tensor < places_.size(); ++tensor) {
      if (has_state[tensor] || !places_[tensor].block) continue;
      has_reset = true;
      const Slot& slot = context_.layout->slot_of(tensor);
      for (std::size_t array = 0; array < average(); ++array)
        clear(*context_.backend, array_of(array, slot));
      start_average(slot);
    }
    if (has_reset) reconcile_masters();
  }

  /// Makes the step's one pass over the values, which scales the gradient, clips it and applies
  /// each element-wise optimizer's rule. The same pass updates the average, if there is one.
  void update(double decay) const {
    for (const Block& block : blocks_) {
      if (!block.group->sees_whole_tensors) run_kernel(block, decay);
    }
  }

  /// Updates the average of the tensors that a `TensorOptimizer` has just updated.
  void average_whole_tensors(double decay) const {
    for (const Block& block : blocks_) {
      if (averages_ && block.group->sees_whole_tensors) run_kernel(block, decay);
    }
  }

  /// Returns a copy of the values that this rank owns, by tensor.
  [[nodiscard]] std::vector<Memory> copy_values() const {
    std::vector<Memory> kept(places_.size());
    std::size_t bytes = 0;
    for_each_slot([&](const Slot& slot) {
      bytes += round_up(array_of(values(), slot).bytes().size(), Memory::alignment);
    });
    const Memory all = space().allocate(bytes);
    std::span<std::byte> rest = all.as<std::byte>();
    for_each_slot([&](const Slot& slot) {
      const Array own = array_of(values(), slot);
      kept[slot.tensor] = all.share(rest.first(own.bytes().size()));
      transfer(*context_.backend, own, {rest.data(), own.size, own.type});
      rest = rest.subspan(round_up(own.bytes().size(), Memory::alignment));
    });
    return kept;
  }

  /// Overwrites the values that this rank owns with their average, if they have one. It is
  /// collective if any are divided.
  void write_average() const {
    for_each_slot([&](const Slot& slot) {
      if (places_[slot.tensor].block)
        transfer(*context_.backend, array_of(average(), slot), updated_values(slot));
    });
    if (context_.shared_update != nullptr && !context_.stage.shards_state)
      context_.shared_update->gather_parts();
  }

  /// Writes back what `copy_values` has returned.
  void restore_values(const std::vector<Memory>& kept) const {
    for_each_slot([&](const Slot& slot) {
      const Array own = array_of(values(), slot);
      transfer(*context_.backend, {kept[slot.tensor].as<std::byte>().data(), own.size, own.type},
               own);
    });
  }

  /// Sets each master weight whose value the program has written to that value. `update` does this
  /// by itself, so a step needs it `only_for_whole_tensors`.
  void reconcile_masters(bool only_for_whole_tensors = false) const {
    for (const Block& block : blocks_) {
      if (block.group->sees_whole_tensors || !only_for_whole_tensors) reconcile(block);
    }
  }

  /// Returns whether the ranks of each machine divide the state of a tensor that is not sharded.
  [[nodiscard]] bool is_divided(const Slot& slot) const {
    return is_shared(slot) && !context_.stage.shards_state;
  }

  [[nodiscard]] std::size_t masters() const { return most_states_; }
  [[nodiscard]] std::size_t average() const { return most_states_ + 1; }
  [[nodiscard]] std::size_t values() const { return most_states_ + 2; }

  /// Returns the type of the elements of a tensor's array, which has no bytes if the tensor's
  /// optimizer or format lacks that array.
  [[nodiscard]] DataType type_of(std::size_t array, const Slot& slot) const {
    const Format& format = context_.buckets()[slot.bucket].format;
    if (array == values()) return format.value;
    const bool exists = array < group_of(slot).state_names.size() ||
                        (array == masters() && format.has_master()) ||
                        (array == average() && averages_);
    return exists ? format.wide : DataType{.bytes = 0};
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
      return TensorSlice{memory.as<std::byte>().data() + type.size_of(first), start, size, space(),
                         &memory};
    };
    if (array == average()) return at(block.average, place.offset);
    if (is_at_owner(array, slot)) {
      return at(block.whole,
                place.whole_offset + round_up(size, granule) * static_cast<std::int64_t>(array));
    }
    const auto index = static_cast<std::int64_t>(std::min(array, block.sharded_states()));
    return at(block.sharded, place.offset + block.pitch() * index);
  }

  /// Returns the same elements with their type.
  [[nodiscard]] Array array_of(std::size_t array, const Slot& slot) const {
    const TensorSlice own = slice_of(array, slot);
    const Format& format = context_.buckets()[slot.bucket].format;
    return {own.data, own.size, array == values() ? format.value : format.wide};
  }

  /// Frees the state early, to lower peak memory while the buckets are rebuilt.
  void free() {
    for (Block& block : blocks_) block.sharded = block.whole = block.average = {};
  }

  /// It counts the state that the next step will allocate too.
  void add_to(MemoryReport& report) const {
    for (const Bucket& bucket : context_.buckets()) {
      for (const Slot& slot : bucket.slots) {
        if (!places_[slot.tensor].block && !frozen_->needs_state(slot.tensor)) continue;
        const auto bytes_of = [&](std::size_t array) {
          return type_of(array, slot).bytes * round_up(range_of(array, slot).size, granule);
        };
        for (std::size_t array = 0; array < masters(); ++array)
          report.optimizer_state += bytes_of(array);
        report.master_weights += bytes_of(masters());
        report.average += bytes_of(average());
      }
    }
  }

 private:
  /// The tensors that one call of a kernel updates: those of one group and one kind that got their
  /// state at the same time.
  struct Block {
    const OptimizerKernels* group = nullptr;
    std::size_t kind = 0;
    /// Whether the kernel writes the peers' values too.
    bool is_shared = false;
    /// The elements in this rank's shard, with padding.
    std::int64_t size = 0;
    /// Its sources are the reduced gradients, and its targets the values. For a `TensorOptimizer`
    /// the kernel only updates the average, so the targets are the master weights, if there are
    /// any, and are marked untouched.
    SegmentTable updating{};
    /// Its sources are the values, and its targets the master weights.
    SegmentTable widening{};
    /// The arrays that are sharded as the buckets are, each `pitch` elements after the last.
    Memory sharded{};
    /// The states of the whole tensors that this rank owns.
    Memory whole{};
    Memory average{};

    [[nodiscard]] std::size_t sharded_states() const {
      return group->sees_whole_tensors ? 0 : group->state_names.size();
    }
    /// The gap keeps the arrays of a model of round size from competing for the same cache sets.
    [[nodiscard]] std::int64_t pitch() const { return size + 17 * granule; }
  };

  /// Says where a tensor's arrays start in those of its block.
  struct Place {
    std::optional<std::size_t> block;
    std::int64_t offset = 0;
    std::int64_t whole_offset = 0;
  };

  [[nodiscard]] MemorySpace space() const { return context_.backend->space(); }

  /// Returns whether one rank has all of the array, whatever the layout of the buckets.
  [[nodiscard]] bool is_at_owner(std::size_t array, const Slot& slot) const {
    return array < masters() && group_of(slot).sees_whole_tensors;
  }

  [[nodiscard]] BucketLayout::Range range_of(std::size_t array, const Slot& slot) const {
    if (array != values() && is_divided(slot)) return context_.shared_update->own_part(slot.tensor);
    if (!is_at_owner(array, slot)) return context_.layout->owned_of(slot);
    const bool is_owner = owners_.owner_of(slot.tensor) == context_.layout->shard().index;
    return {0, is_owner ? slot.size : 0};
  }

  [[nodiscard]] bool is_shared(const Slot& slot) const {
    return context_.shared_update != nullptr &&
           context_.shared_update->covers(context_.tensor(slot));
  }

  /// Returns the elements of an array like the values or their gradients that this rank updates.
  [[nodiscard]] Array updated_part(const Array& owned, const Slot& slot) const {
    if (!is_divided(slot)) return owned;
    const auto [start, size] = context_.shared_update->own_part(slot.tensor);
    return owned.part(start, size);
  }

  [[nodiscard]] Array updated_values(const Slot& slot) const {
    return updated_part(array_of(values(), slot), slot);
  }

  void reconcile(const Block& block) const {
    const Format& format = context_.layout->formats()[block.kind];
    if (format.has_master())
      context_.backend->move(block.widening.all(), format.wide, format.value, Store::reconcile);
  }

  void run_kernel(const Block& block, double decay) const {
    context_.backend->update(
        block.group->update[block.kind],
        {block.updating.all(), block.sharded.as<std::byte>().data(), block.pitch(),
         averages_ ? block.average.as<std::byte>().data() : nullptr, decay,
         block.is_shared ? context_.shared_update->peers() : PeerCopies{}});
  }

  void start_average(const Slot& slot) const {
    if (averages_) transfer(*context_.backend, updated_values(slot), array_of(average(), slot));
  }

  void for_each_slot(FunctionRef<void(const Slot&)> use) const {
    for (const Bucket& bucket : context_.buckets()) {
      for (const Slot& slot : bucket.slots) use(slot);
    }
  }

  void add_block(std::span<const Slot> slots) {
    const OptimizerKernels& group = group_of(slots.front());
    const std::size_t kind = context_.buckets()[slots.front().bucket].kind;
    std::vector<Place> places;
    Place end{blocks_.size()};
    for (const Slot& slot : slots) {
      places.push_back(end);
      // A rank's shard starts at a granule, so the pieces of tensors in it do too.
      end.offset += round_up(range_of(average(), slot).size, granule);
      if (group.sees_whole_tensors)
        end.whole_offset +=
            round_up(range_of(0, slot).size, granule) * std::ssize(group.state_names);
    }
    const Format& format = context_.layout->formats()[kind];
    const auto allocate = [&](std::int64_t size) {
      return space().allocate(format.wide.size_of(size));
    };
    Block made{&group, kind, is_shared(slots.front()), end.offset};
    const auto arrays =
        static_cast<std::int64_t>(made.sharded_states()) + (format.has_master() ? 1 : 0);
    made.sharded = allocate(made.pitch() * arrays);
    made.whole = allocate(end.whole_offset);
    made.average = allocate(averages_ ? made.size : 0);

    Block& block = blocks_.emplace_back(std::move(made));
    for (std::size_t i = 0; const Slot& slot : slots) {
      places_[slot.tensor] = places[i++];
      const Array own = updated_values(slot);
      const Array master = array_of(masters(), slot);
      Segment segment{own.data, updated_part(store_->gradients().reduced(slot), slot).data,
                      own.size, static_cast<std::int64_t>(slot.tensor)};
      if (group.sees_whole_tensors) {
        segment.target = format.has_master() ? master.data : own.data;
        segment.tensor = std::ssize(places_);
      }
      block.updating.add(segment);
      block.widening.add({master.data, own.data, master.size});
      start_average(slot);
      if (!imported_.empty())
        space().copy(std::exchange(imported_[slot.tensor], {}).as<std::byte>(), master.data, {});
    }
    block.updating.upload(space());
    block.widening.upload(space());
    reconcile(block);
  }

  StepContext context_;
  std::span<const OptimizerKernels> groups_;
  const ParameterStore* store_;
  const FrozenTensors* frozen_;
  bool averages_;
  TensorOwners owners_;
  std::size_t most_states_ = 0;
  std::vector<Place> places_;  // One for each tensor.
  std::vector<Block> blocks_;
  std::vector<Memory> imported_;  // It is empty, or has an element for each tensor.
};

}  // namespace ddp::detail

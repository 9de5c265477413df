#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <utility>
#include <vector>

#include "ddp/detail/function_ref.hpp"
#include "ddp/detail/numeric.hpp"
#include "ddp/step/context.hpp"
#include "ddp/step/mesh/split_tensor_updater.hpp"
#include "ddp/step/optimizer/optimizer_set.hpp"
#include "ddp/step/optimizer/tensor_owners.hpp"
#include "ddp/step/store/gradient_store.hpp"

namespace ddp::detail {

/// Runs the `TensorOptimizer`s.
///
/// Shards cut through tensors. So under sharding, the pieces of each tensor's mean gradient and
/// values go to its owner, and the pieces of the new values come back. The state never moves. The
/// pieces travel as a reduce-scatter in which all other ranks give zeros, since every communicator
/// can sum.
class WholeTensorUpdater {
 public:
  using UpdateTensor = FunctionRef<void(const AnyWholeTensor&)>;

  /// Collective.
  WholeTensorUpdater(const StepContext& context, const OptimizerSet& optimizers,
                     const GradientStore& gradients)
      : context_{context},
        optimizers_{&optimizers},
        gradients_{&gradients},
        wide_{context.layout->formats().front().wide} {
    std::int64_t size = 0;
    std::vector<Item> split;
    for (const Round& round : optimizers.owners().rounds()) {
      for (const Place& place : round.places) {
        const TensorInfo& tensor = context.tensor(slot_of(place));
        size = std::max(size, is_sharded() ? round.size : tensor.shape.size());
        if (tensor.partition.is_split() && place.owner == rank()) split.push_back(item_of(place));
      }
    }
    if (!split.empty()) split_ = std::make_unique<SplitTensorUpdater>(context, split);
    mean_gradients_ = context.backend->space().allocate(wide_.size_of(size));
    if (!is_sharded()) return;
    values_ = context.backend->space().allocate(wide_.size_of(size));
    chunk_ = round_up(divide_up<std::int64_t>(size, ranks()), granule);
    staging_ = context.queue->communicator().allocate(wide_.size_of(chunk_ * ranks()));
  }

  /// Call it after a decision to update. It is collective under sharding.
  void update(const CoefficientTable& table, UpdateTensor update_tensor) const {
    for (const Round& round : optimizers_->owners().rounds()) {
      const auto for_each_used = [&](FunctionRef<void(const Place&)> use) {
        for (const Place& place : round.places) {
          if (table.rows[place.tensor] != CoefficientTable::untouched) use(place);
        }
      };
      if (is_sharded()) {
        update_at_owners(round.size, for_each_used, table, update_tensor);
      } else {
        update_own(for_each_used, table, update_tensor);
      }
      for_each_used([&](const Place& place) { round_masters(slot_of(place)); });
    }
  }

  void add_to(MemoryReport& report) const {
    for (const Memory* memory : {&mean_gradients_, &values_, &staging_})
      report.in_flight += std::ssize(memory->as<std::byte>());
    if (split_) split_->add_to(report);
  }

 private:
  using Item = SplitTensorUpdater::Item;
  using Place = TensorOwners::Place;
  using Round = TensorOwners::Round;
  using ForEachPlace = FunctionRef<void(FunctionRef<void(const Place&)>)>;
  /// Is given a tensor, an offset into this rank's piece of it, and the room for what lies there.
  using UsePiece = FunctionRef<void(const Slot&, std::int64_t, const Array&)>;

  static constexpr std::size_t first_state = SplitTensorUpdater::first_state;

  /// One exchange, which carries `size` of each owner's elements from `start` on.
  struct Chunk {
    std::int64_t start;
    std::int64_t size;
  };

  [[nodiscard]] bool is_sharded() const { return context_.stage.shards_state; }
  [[nodiscard]] int rank() const { return context_.layout->shard().index; }
  [[nodiscard]] int ranks() const { return context_.layout->shard().shards; }
  [[nodiscard]] const Slot& slot_of(const Place& place) const {
    return context_.layout->slot_of(place.tensor);
  }
  [[nodiscard]] const Bucket& bucket_of(const Slot& slot) const {
    return context_.buckets()[slot.bucket];
  }

  [[nodiscard]] Array array_in(const Memory& memory, std::int64_t start, std::int64_t size) const {
    return {memory.as<std::byte>().data() + wide_.size_of(start), size, wide_};
  }

  /// Returns this rank's piece of the master weights or, without any, of the values.
  [[nodiscard]] Array own_values(const Slot& slot) const {
    return optimizers_->array_of(
        bucket_of(slot).format.has_master() ? optimizers_->masters() : optimizers_->values(), slot);
  }

  /// Writes out the clipped mean of this rank's piece of a gradient, from `offset` on.
  void write_mean_gradient(const Slot& slot, std::int64_t offset, const Array& to) const {
    const Array from = gradients_->reduced(slot).part(offset, to.size);
    Segments segments = Segments::of(to.data, from.data, to.size);
    segments.only.tensor = static_cast<std::int64_t>(slot.tensor);
    context_.backend->update(optimizers_->group_of(slot).update[bucket_of(slot).kind], {segments});
  }

  [[nodiscard]] Item item_of(const Place& place) const {
    const Slot& slot = slot_of(place);
    return {&context_.tensor(slot), first_state + optimizers_->group_of(slot).state_names.size()};
  }

  /// Returns one array of a tensor that this rank owns, numbered as by `SplitTensorUpdater`.
  /// Without sharding, the gradient is written out now, and is valid until that of the next tensor
  /// is.
  [[nodiscard]] Array array_of(const Place& place, std::size_t array) const {
    const Slot& slot = slot_of(place);
    if (array >= first_state) return optimizers_->array_of(array - first_state, slot);
    if (is_sharded())
      return array_in(array == 0 ? mean_gradients_ : values_, place.offset, slot.size);
    if (array > 0) return own_values(slot);
    const Array gradient = array_in(mean_gradients_, 0, slot.size);
    write_mean_gradient(slot, 0, gradient);
    return gradient;
  }

  /// Updates the tensors that this rank owns. It is collective over the tensor group.
  void update_own(ForEachPlace places, const CoefficientTable& table,
                  UpdateTensor update_tensor) const {
    const auto call = [&](const Place& place, FunctionRef<Array(std::size_t)> whole) {
      const TensorInfo& tensor = context_.tensor(slot_of(place));
      const auto state = [&](std::size_t array) { return whole(first_state + array).bytes(); };
      update_tensor({tensor.group, tensor.name, tensor.whole_shape(), tensor.order,
                     whole(1).bytes(), whole(0).bytes(), state,
                     table.numbers.subspan(static_cast<std::size_t>(table.rows[place.tensor])),
                     Stream{context_.backend->stream(StreamKind::compute)}});
    };
    std::vector<Place> waiting;
    std::vector<Item> items;
    const auto update_waiting = [&] {
      split_->update(
          std::exchange(items, {}),
          [&](std::size_t i, std::size_t array) { return array_of(waiting[i], array); },
          [&](std::size_t i, FunctionRef<Array(std::size_t)> whole) { call(waiting[i], whole); });
      waiting.clear();
    };
    places([&](const Place& place) {
      if (place.owner != rank()) return;
      if (!context_.tensor(slot_of(place)).partition.is_split())
        return call(place, [&](std::size_t array) { return array_of(place, array); });
      waiting.push_back(place);
      items.push_back(item_of(place));
      if (std::ssize(items) == context_.tensor_ranks()) update_waiting();
    });
    if (!items.empty()) update_waiting();
  }

  void round_masters(const Slot& slot) const {
    if (bucket_of(slot).format.has_master())
      transfer(*context_.backend, own_values(slot),
               optimizers_->array_of(optimizers_->values(), slot));
  }

  void update_at_owners(std::int64_t round_size, ForEachPlace places, const CoefficientTable& table,
                        UpdateTensor update_tensor) const {
    std::int64_t size = 0;
    places([&](const Place& /*place*/) { size = round_size; });
    const auto for_each_chunk = [&](FunctionRef<void(Chunk)> use) {
      for (std::int64_t start = 0; start < size; start += chunk_)
        use({start, std::min(chunk_, size - start)});
    };
    const auto read_gradient = [&](const Slot& slot, std::int64_t offset, const Array& room) {
      write_mean_gradient(slot, offset, room);
    };
    const auto read_values = [&](const Slot& slot, std::int64_t offset, const Array& room) {
      transfer(*context_.backend, own_values(slot).part(offset, room.size), room);
    };
    const auto write_values = [&](const Slot& slot, std::int64_t offset, const Array& room) {
      transfer(*context_.backend, room, own_values(slot).part(offset, room.size));
    };

    for_each_chunk([&](Chunk chunk) {
      send_to_owners(chunk, places, read_gradient, mean_gradients_);
      send_to_owners(chunk, places, read_values, values_);
    });
    update_own(places, table, update_tensor);
    for_each_chunk([&](Chunk chunk) {
      transfer(*context_.backend, array_in(values_, chunk.start, chunk.size),
               staged(chunk, rank()));
      context_.queue->run({Collective::Kind::from_owners, all_staged(chunk).bytes()});
      for_each_piece(chunk, places, write_values);
    });
  }

  [[nodiscard]] Array staged(Chunk chunk, int owner) const {
    return array_in(staging_, owner * chunk.size, chunk.size);
  }
  [[nodiscard]] Array all_staged(Chunk chunk) const {
    return array_in(staging_, 0, ranks() * chunk.size);
  }

  void send_to_owners(Chunk chunk, ForEachPlace places, UsePiece read, const Memory& to) const {
    clear(*context_.backend, all_staged(chunk));
    for_each_piece(chunk, places, read);
    context_.queue->run({Collective::Kind::to_owners, all_staged(chunk).bytes()});
    transfer(*context_.backend, staged(chunk, rank()), array_in(to, chunk.start, chunk.size));
  }

  /// Calls `use` for each of this rank's pieces, as far as it lies in `chunk`.
  void for_each_piece(Chunk chunk, ForEachPlace places, UsePiece use) const {
    places([&](const Place& place) {
      const Slot& slot = slot_of(place);
      const BucketLayout::Range own = context_.layout->owned_of(slot);
      const std::int64_t first = place.offset + own.start;
      const std::int64_t start = std::max(first, chunk.start);
      const std::int64_t stop = std::min(first + own.size, chunk.start + chunk.size);
      if (start < stop)
        use(slot, start - first,
            staged(chunk, place.owner).part(start - chunk.start, stop - start));
    });
  }

  StepContext context_;
  const OptimizerSet* optimizers_;
  const GradientStore* gradients_;
  DataType wide_;
  // These two hold the tensors that this rank owns in the current round.
  Memory mean_gradients_;
  Memory values_;
  // This has room for a chunk of each owner's. Chunks keep it from growing with the ranks.
  Memory staging_;
  std::int64_t chunk_ = 0;
  std::unique_ptr<SplitTensorUpdater> split_;  // It is null unless this rank owns a split tensor.
};

}  // namespace ddp::detail

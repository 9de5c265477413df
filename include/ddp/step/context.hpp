#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "ddp/detail/function_ref.hpp"
#include "ddp/device/backend.hpp"
#include "ddp/model/parameter_table.hpp"
#include "ddp/step/bucket_layout.hpp"
#include "ddp/step/collective_queue.hpp"
#include "ddp/step/store/bucket_arrays.hpp"
#include "ddp/step/trainer_setup.hpp"
#include "ddp/world/call.hpp"
#include "ddp/world/world.hpp"

namespace ddp::detail {

class Mailbox;
class SharedUpdate;

/// What the stores, the reducer and the optimizer of one trainer all work with. It owns nothing.
struct StepContext {
  /// The ranks that share buckets. On a mesh they are this rank's data group.
  World* world;
  /// Tells this trainer's collective calls from those of other objects.
  std::int32_t object;
  ZeroStage stage;
  Backend* backend;
  CollectiveQueue* queue;
  const ParameterTable* table;
  const BucketLayout* layout;
  /// All ranks of the trainer.
  World* all_ranks;
  /// It is null unless the trainer is on a mesh whose tensor groups have several ranks.
  World* tensor_group;
  /// It is null unless the trainer is on a mesh whose pipelines have several ranks.
  World* pipeline_group;
  /// It reaches the other ranks of the pipeline, and this one.
  Mailbox* mailbox;
  int stages;
  /// It is null unless the ranks of a machine make one update between them.
  SharedUpdate* shared_update;

  [[nodiscard]] int tensor_rank() const {
    return tensor_group != nullptr ? tensor_group->rank() : 0;
  }
  [[nodiscard]] int tensor_ranks() const {
    return tensor_group != nullptr ? tensor_group->size() : 1;
  }

  /// Returns the number of this rank's part of the model, which its data group shares.
  [[nodiscard]] int model_part() const {
    return (pipeline_group != nullptr ? pipeline_group->rank() : 0) * tensor_ranks() +
           tensor_rank();
  }

  /// Returns whether this rank's elements of a tensor count in a sum over its tensor group and its
  /// pipeline.
  [[nodiscard]] bool counts(const Slot& slot) const {
    return (tensor_rank() == 0 || tensor(slot).partition.is_split()) && !tensor(slot).is_copy;
  }

  /// Collective over the tensor group, if there is one.
  void run_on_tensor_group(Collective::Kind kind, std::span<std::byte> data, int root = 0) const {
    if (tensor_group != nullptr)
      queue->run({.kind = kind, .data = data, .tensor_ranks = tensor_ranks(), .root = root});
  }

  /// Collective over the pipeline, if there is one. Sums a few `double`s or 64-bit integers in the
  /// device's memory. They go through the host, so the stages need no communicator.
  void sum_over_stages(std::span<std::byte> numbers, bool are_integers) const {
    if (pipeline_group == nullptr) return;
    const auto sum_as = [&]<class T>(std::vector<T> own) {
      backend->copy_now(numbers, own.data());
      own = pipeline_group->sum(own);
      backend->copy_now(std::as_bytes(std::span{own}), numbers.data());
    };
    const std::size_t size = numbers.size() / sizeof(double);
    are_integers ? sum_as(std::vector<std::uint64_t>(size)) : sum_as(std::vector<double>(size));
  }

  [[nodiscard]] std::span<const Bucket> buckets() const { return layout->buckets(); }
  [[nodiscard]] const TensorInfo& tensor(const Slot& slot) const {
    return table->tensors()[slot.tensor];
  }
  /// Returns false for storage that the model owns.
  [[nodiscard]] bool is_parameter(const Slot& slot) const { return tensor(slot).memory != nullptr; }
  [[nodiscard]] Call call(CallName name) const { return {.name = name, .object = object}; }

  /// Orders the work that the frameworks have enqueued on their streams with the trainer's.
  void order_with_frameworks() const {
    for (FrameworkHook* hook : table->hooks())
      hook->run_on_stream([&](auto stream, auto task) { backend->compute_on(stream, task); },
                          [] {});
  }

  /// Allocates an array for each bucket, with the size and the type that `shape` returns.
  [[nodiscard]] BucketArrays allocate(FunctionRef<Array(const Bucket&)> shape) const {
    return {*layout, shape, [&](std::size_t bytes) { return backend->space().allocate(bytes); }};
  }

  /// Collective. Does the same in the memory on which the communicator is fastest.
  [[nodiscard]] BucketArrays allocate_shared(FunctionRef<Array(const Bucket&)> shape) const {
    return {*layout, shape,
            [&](std::size_t bytes) { return queue->communicator().allocate(bytes); }};
  }

  /// Copies a `Parameter`'s values from where they have been so far. This is collective if they are
  /// in the shards of a `Zero3` trainer that has ended.
  void copy_in(const Slot& slot, const Array& to) const {
    const TensorInfo& from = tensor(slot);
    from.is_orphan()
        ? from.shard->transfer_value(to.data, backend->space(), from.memory->space, *world)
        : backend->space().copy(from.value, to.data, from.memory->space);
  }

  /// Returns the size of the trained tensors for which `counts` is true.
  [[nodiscard]] std::int64_t trained_bytes(FunctionRef<bool(const TensorInfo&)> counts) const {
    std::size_t bytes = 0;
    for (const TensorInfo& own : table->tensors())
      bytes += own.is_trained && counts(own) ? own.bytes() : 0;
    return static_cast<std::int64_t>(bytes);
  }
};

}  // namespace ddp::detail

#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <utility>
#include <vector>

#include "ddp/checkpoint/entry.hpp"
#include "ddp/device/rule.hpp"
#include "ddp/step/context.hpp"
#include "ddp/step/step_report.hpp"
#include "ddp/step/store/fixed_point_sum.hpp"
#include "ddp/step/store/parameter_store.hpp"
#include "ddp/step/store/segment_table.hpp"

namespace ddp::detail {

/// Owns the optimizer's state and the master weights for this rank's shard, and runs the update.
/// The tensors form groups, each with its own state and kernel, under one norm and one decision.
///
/// Each tensor has numbered arrays: the optimizer's states, then `masters()`, then `values()`.
/// Checkpoints, snapshots, new buckets and whole-tensor optimizers all reach them by `slice_of`.
class OptimizerSet {
 public:
  /// `fixed_point` is null unless the summation is `Reproducible`.
  OptimizerSet(const StepContext& context, const OptimizerKernels& kernels,
               const ParameterStore& store, const FixedPointSum* fixed_point)
      : context_{context},
        store_{&store},
        fixed_point_{fixed_point},
        states_{kernels.states},
        shards_(context.table->tensors().size()),
        sum_of_squares_{space().allocate(sizeof(double))} {
    std::int64_t largest = 0;
    for (const Bucket& bucket : context.buckets()) largest = std::max(largest, bucket.size);
    for (const Format& format : context.layout->formats()) {
      add_group(format, kernels.update.at(groups_.size()));
      largest = std::max(largest, groups_.back().updating.size());
    }
    // Each tensor may come to have coefficients of its own.
    context.backend->prepare({largest, shards_.size() * kernels.coefficients, shards_.size()});
  }

  /// Makes the first pass over memory, for the squared norm. It is collective under sharding.
  void compute_norm() {
    if (fixed_point_ != nullptr) {
      for (const Group& group : groups_) fixed_point_->add_squares(group.updating.all());
      if (context_.stage.shards_state) fixed_point_->sum_squares_over_ranks();
      return fixed_point_->close(sum_of_squares());
    }
    Store how = Store::assign;
    for (const Group& group : groups_) {
      if (how == Store::add && group.updating.size() == 0) continue;
      context_.backend->sum_squares(group.updating.all(), group.format.wire, sum_of_squares(),
                                    std::exchange(how, Store::add));
    }
    if (context_.stage.shards_state)
      context_.queue->run({Collective::Kind::sum_norm, sum_of_squares_.as<std::byte>()});
  }

  /// Has the device decide whether to update. The mean gradient is the reduced one over `divisor`.
  void decide(double divisor, double max_norm, const CoefficientTable& coefficients) {
    context_.backend->decide(sum_of_squares(), divisor, max_norm, coefficients);
  }

  /// Makes the second pass, which scales the gradient, clips it and applies the optimizer's rule.
  void update() {
    for (const Group& group : groups_)
      context_.backend->update(
          group.kernel, {group.updating.all(), group.state.as<std::byte>().data(), group.pitch()});
  }

  /// Runs the kernel of one kind of tensor on other arrays than its own, which have no state.
  void run_kernel(std::size_t kind, const Segments& segments) const {
    context_.backend->update(groups_[kind].kernel, {segments});
  }

  /// Sets each master weight whose value the program has written to that value. `update` does this
  /// by itself.
  void reconcile_masters() {
    for (const Group& group : groups_) {
      if (group.format.has_master())
        context_.backend->move(group.widening.all(), group.format.wide, group.format.value,
                               Store::reconcile);
    }
  }

  [[nodiscard]] std::size_t masters() const { return states_; }
  [[nodiscard]] std::size_t values() const { return states_ + 1; }

  /// Returns the type of an array's elements, which has no bytes if the format lacks that array.
  [[nodiscard]] DataType type_of(std::size_t array, const Format& format) const {
    if (array == values()) return format.value;
    return array == masters() && !format.has_master() ? DataType{.bytes = 0} : format.wide;
  }

  /// Returns the elements of one of a tensor's arrays that this rank owns.
  [[nodiscard]] TensorSlice slice_of(std::size_t array, const Slot& slot) const {
    const auto [kind, start, size, offset] = shards_[slot.tensor];
    if (size == 0) return {};
    if (array == values())
      return {static_cast<std::byte*>(store_->value_at(slot, start)), start, size, space()};
    const Group& group = groups_[kind];
    const std::int64_t first = group.pitch() * static_cast<std::int64_t>(array) + offset;
    return {group.state.as<std::byte>().data() + group.format.wide.size_of(first), start, size,
            space()};
  }

  /// Frees the state early, to lower peak memory while the buckets are rebuilt.
  void free() {
    for (Group& group : groups_) group.state = {};
  }

  void add_to(MemoryReport& report) const {
    for (const Group& group : groups_) {
      const auto array =
          static_cast<std::int64_t>(group.format.wide.size_of(group.updating.size()));
      report.optimizer_state += array * static_cast<std::int64_t>(states_);
      report.master_weights += group.format.has_master() ? array : 0;
    }
  }

 private:
  /// The tensors that one call of a kernel updates: all those of one kind.
  struct Group {
    Format format;
    UpdateFunction kernel = nullptr;
    /// Leads from the reduced gradients to the values.
    SegmentTable updating{};
    /// Leads from the values to the master weights.
    SegmentTable widening{};
    Memory state{};

    /// The gap keeps the arrays of a model of round size from competing for the same cache sets.
    [[nodiscard]] std::int64_t pitch() const { return updating.size() + 17 * granule; }
  };

  /// The elements of a tensor that this rank owns, and their offset in their group's arrays.
  struct Shard {
    std::size_t kind = 0;
    std::int64_t start = 0;
    std::int64_t size = 0;
    std::int64_t offset = 0;
  };

  [[nodiscard]] MemorySpace space() const { return context_.backend->space(); }
  [[nodiscard]] double* sum_of_squares() const { return sum_of_squares_.as<double>().data(); }

  void add_group(const Format& format, UpdateFunction kernel) {
    Group& group = groups_.emplace_back(Group{format, kernel});
    std::vector<Segment> segments;
    for (const Bucket& bucket : context_.buckets()) {
      if (bucket.format.value != format.value) continue;
      for (const Slot& slot : bucket.slots) {
        // A rank's shard starts at a granule, so the pieces of tensors in it do too.
        const auto [start, size] = context_.layout->owned_of(slot);
        if (size == 0) continue;
        shards_[slot.tensor] = {bucket.kind, start, size, group.updating.size()};
        const Array gradient =
            store_->gradients().reduced(bucket).part(slot.offset + start - bucket.own_start, size);
        segments.push_back({store_->value_at(slot, start), gradient.data, size,
                            static_cast<std::int64_t>(slot.tensor)});
        group.updating.add(segments.back());
      }
    }
    group.updating.upload(space());
    group.state = space().allocate(format.wide.size_of(group.pitch()) *
                                   (states_ + (format.has_master() ? 1 : 0)));
    if (!format.has_master()) return;
    float* first =
        group.state.as<float>().data() + group.pitch() * static_cast<std::int64_t>(states_);
    for (const Segment& segment : segments)
      group.widening.add({first + group.widening.size(), segment.target, segment.size});
    group.widening.upload(space());
  }

  StepContext context_;
  const ParameterStore* store_;
  const FixedPointSum* fixed_point_;
  std::size_t states_;
  std::vector<Shard> shards_;  // One for each tensor.
  Memory sum_of_squares_;
  std::vector<Group> groups_;
};

}  // namespace ddp::detail

#pragma once

#include <algorithm>
#include <memory>
#include <span>
#include <utility>
#include <vector>

#include "ddp/model/parameter_table.hpp"
#include "ddp/step/checks/checksums.hpp"
#include "ddp/step/checks/value_check.hpp"
#include "ddp/step/context.hpp"
#include "ddp/step/mesh/partial_gradients.hpp"
#include "ddp/step/mesh/unsplit_tensors.hpp"
#include "ddp/step/optimizer/gradient_norms.hpp"
#include "ddp/step/optimizer/optimizer_set.hpp"
#include "ddp/step/optimizer/whole_tensor_updater.hpp"
#include "ddp/step/pipeline/tied_tensors.hpp"
#include "ddp/step/reducer.hpp"
#include "ddp/step/step_state.hpp"
#include "ddp/step/store/fixed_point_sum.hpp"
#include "ddp/step/store/parameter_store.hpp"

namespace ddp::detail {

/// Owns all of a rank's state that depends on the layout of the buckets. A trainer has one replica
/// for life, unless its bucket policy learns: then `rebucket` replaces it once.
class Replica {
 public:
  /// Collective. It only allocates, so nothing is in flight if it throws.
  Replica(const StepContext& context, StepState& state, StoreFactory make_store,
          std::span<const OptimizerKernels> groups)
      : context_{context},
        state_{&state},
        make_store_{make_store},
        groups_{groups},
        fixed_point_{state.reproducible() != nullptr
                         ? std::make_unique<FixedPointSum>(context, state.frozen())
                         : nullptr},
        store_{make_store(context, fixed_point_.get())} {
    if (!optimizers_.owners().rounds().empty())
      tensor_updater_ =
          std::make_unique<WholeTensorUpdater>(context, optimizers_, store_->gradients());
    const std::span<const TensorInfo> tensors = context.table->tensors();
    const auto needs_care = [&](const TensorInfo& any) {
      return any.is_copy || (any.is_tied() && fixed_point_ != nullptr && context.stages > 1);
    };
    if (std::any_of(tensors.begin(), tensors.end(), needs_care))
      tied_ = std::make_unique<TiedTensors>(context, *store_, state.frozen());
    if (context.tensor_group == nullptr) return;
    partial_ = std::make_unique<PartialGradients>(context, store_->gradients(), state.frozen());
    unsplit_ =
        std::make_unique<UnsplitTensors>(context, *store_, state.frozen(), fixed_point_.get());
  }

  /// Collective. Returns an empty replica of the same trainer, with another layout.
  [[nodiscard]] std::unique_ptr<Replica> with_layout(const BucketLayout& layout) const {
    StepContext next = context_;
    next.layout = &layout;
    return std::make_unique<Replica>(next, *state_, make_store_, groups_);
  }

  [[nodiscard]] const StepContext& context() const { return context_; }
  [[nodiscard]] ParameterStore& store() const { return *store_; }
  [[nodiscard]] Reducer& reducer() { return reducer_; }
  [[nodiscard]] OptimizerSet& optimizers() { return optimizers_; }
  [[nodiscard]] GradientNorms& norms() { return norms_; }
  /// Returns null unless a `TensorOptimizer` has elements to update.
  [[nodiscard]] const WholeTensorUpdater* tensor_updater() const { return tensor_updater_.get(); }
  /// These two return null unless the trainer has a tensor group.
  [[nodiscard]] PartialGradients* partial_gradients() const { return partial_.get(); }
  [[nodiscard]] UnsplitTensors* unsplit_tensors() const { return unsplit_.get(); }
  /// Returns null unless a tensor of the whole model has copies, or is shared by stages under
  /// `Reproducible`.
  [[nodiscard]] const TiedTensors* tied_tensors() const { return tied_.get(); }
  /// Requires `Reproducible`.
  [[nodiscard]] const FixedPointSum& fixed_point() const { return *fixed_point_; }
  [[nodiscard]] ValueCheck& value_check() const { return *value_check_; }

  /// Prepares for the steps in which the tensors are frozen as they are now.
  void follow_frozen_tensors() {
    optimizers_.allocate_as_needed();
    norms_.list_tensors(/*are_sums_final=*/!context_.stage.shards_gradients && !partial_ && !tied_);
    if (unsplit_) unsplit_->list_tensors();
  }

  /// Points the table's `Parameter`s at the store, which holds their values already.
  void bind_parameters(ParameterTable& table) {
    for (const Bucket& bucket : context_.buckets()) {
      for (const Slot& slot : bucket.slots) {
        if (!context_.is_parameter(slot)) continue;
        ParameterMemory memory{.value = store_->value_memory(slot),
                               .grad = {},
                               .space = context_.backend->space(),
                               .trainer = lifetime_,
                               .gate = store_->gate_of(slot)};
        store_->gradients().bind(slot, memory);
        table.set_memory(slot.tensor, std::move(memory));
      }
    }
    for (FrameworkHook* hook : table.hooks()) hook->rebind(lifetime_);
    reducer_.index_gradients();
    value_check_ = std::make_unique<ValueCheck>(context_);
  }

  /// Collective. Call it after each rank has written the values that it updates, outside a step.
  void sync_values() const {
    store_->sync_values();
    context_.queue->await_all();
    context_.queue->synchronize();
    context_.table->note_values_written();
  }

  /// Frees all but the shards that `Zero2` and `Zero3` need until the next replica is bound. Whole
  /// values move to the host.
  void free(ParameterTable& table) {
    optimizers_.free();
    tensor_updater_.reset();
    store_->gradients().free();
    if (!context_.stage.shards_values) table.move_to_host();
    store_->free();
  }

  /// Returns the checksums of the values that every rank has a copy of.
  [[nodiscard]] std::vector<TensorChecksum> checksums() const {
    if (context_.stage.shards_values) return {};
    return checksums_of(*context_.table, context_.backend->space());
  }

  [[nodiscard]] MemoryReport memory() const {
    MemoryReport report;
    store_->add_to(report);
    store_->gradients().add_to(report);
    reducer_.add_to(report);
    optimizers_.add_to(report);
    if (tensor_updater_) tensor_updater_->add_to(report);
    if (partial_) partial_->add_to(report);
    if (tied_) tied_->add_to(report);
    report.in_flight += context_.mailbox->bytes();
    return report;
  }

 private:
  StepContext context_;
  StepState* state_;
  StoreFactory make_store_;
  std::span<const OptimizerKernels> groups_;
  std::unique_ptr<FixedPointSum> fixed_point_;
  std::unique_ptr<ParameterStore> store_;
  OptimizerSet optimizers_{context_, groups_, *store_, state_->frozen(), state_->averages()};
  GradientNorms norms_{context_, store_->gradients(), state_->frozen(), fixed_point_.get()};
  std::unique_ptr<WholeTensorUpdater> tensor_updater_;
  std::unique_ptr<PartialGradients> partial_;
  std::unique_ptr<UnsplitTensors> unsplit_;
  std::unique_ptr<TiedTensors> tied_;
  Reducer reducer_{context_, *store_, *state_, fixed_point_.get(), norms_.tiles()};
  std::unique_ptr<ValueCheck> value_check_;
  std::shared_ptr<const void> lifetime_ = std::make_shared<char>();  // `Parameter`s see it expire.
};

}  // namespace ddp::detail

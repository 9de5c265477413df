/// How a `TrainerCore` is built.
#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>
#include <string_view>
#include <type_traits>
#include <utility>
#include <vector>

#include "ddp/detail/crc32c.hpp"
#include "ddp/policy/sharding.hpp"
#include "ddp/step/bucket_tuner.hpp"
#include "ddp/step/call_guard.hpp"
#include "ddp/step/checks/checksums.hpp"
#include "ddp/step/checks/model_checks.hpp"
#include "ddp/step/checks/step_checks.hpp"
#include "ddp/step/optimizer/average.hpp"
#include "ddp/step/optimizer/selection.hpp"
#include "ddp/step/pipeline/other_stages.hpp"
#include "ddp/step/replica.hpp"
#include "ddp/step/store/buffers.hpp"
#include "ddp/step/store/sharded_gradients.hpp"
#include "ddp/step/store/sharded_store.hpp"
#include "ddp/step/store/whole_gradients.hpp"
#include "ddp/step/store/whole_store.hpp"
#include "ddp/step/trainer_core.hpp"
#include "ddp/transport/mailbox.hpp"
#include "ddp/world/collective_error.hpp"

namespace ddp::detail {

template <class Stage>
std::unique_ptr<ParameterStore> make_store(const StepContext& context,
                                           const FixedPointSum* fixed_point) {
  using Gradients = std::conditional_t<Stage::shards_gradients, ShardedGradients, WholeGradients>;
  using Values = std::conditional_t<Stage::shards_values, ShardedStore, WholeStore>;
  return std::make_unique<Values>(context, std::make_unique<Gradients>(context, fixed_point));
}

#if defined(DDP_SEPARATE_COMPILATION)
template std::unique_ptr<ParameterStore> make_store<Replicated>(const StepContext&,
                                                                const FixedPointSum*);
template std::unique_ptr<ParameterStore> make_store<Zero1>(const StepContext&,
                                                           const FixedPointSum*);
template std::unique_ptr<ParameterStore> make_store<Zero2>(const StepContext&,
                                                           const FixedPointSum*);
template std::unique_ptr<ParameterStore> make_store<Zero3>(const StepContext&,
                                                           const FixedPointSum*);
#endif

DDP_DECL TrainerCore::TrainerCore(const Placement& placement, const AnyPolicies& policies,
                                  const TrainerSetup& setup,
                                  FunctionRef<std::unique_ptr<AnyCommunicator>()> make_communicator)
    : placement_{placement},
      world_{placement.all_ranks},
      supervisor_{&supervisor_of(*world_)},
      policies_{&policies},
      object_{supervisor_->next_object()},
      stage_{setup.stage},
      copies_{setup.copies},
      has_observers_{setup.has_observers} {
  // The ranks are compared first, since those that differ could hang while building a communicator.
  list_tensors(setup);
  run_on_all_ranks(*world_, call("Trainer"), [&] { plan_locally(setup); });
  compare_ranks(setup);
  std::unique_ptr<AnyCommunicator> communicator = make_communicator();
  World& data_group = placement.data_group();
  World* tensor_group = placement.tensor_group();
  std::unique_ptr<AnyCommunicator> tensor_communicator =
      tensor_group != nullptr ? placement.make_tensor_communicator(*tensor_group) : nullptr;

  supervisor_->guard([&] {
    World* pipeline_group = placement.pipeline_group();
    mailbox_ = pipeline_group != nullptr
                   ? std::make_unique<Mailbox>(*pipeline_group, object_,
                                               peers_in(*placement.mesh, table_->tensors()))
                   : std::make_unique<Mailbox>();
    Supervisor& along_data = supervisor_of(data_group);
    std::unique_ptr<Backend> backend =
        setup.make_backend({&along_data, setup.stream.handle, communicator->may_overlap()});
    queue_ = std::make_unique<CollectiveQueue>(along_data, std::move(communicator),
                                               std::move(tensor_communicator), std::move(backend));
    guard_ = std::make_unique<CallGuard>(*supervisor_, *queue_);
    require_reachable(table_->tensors(), queue_->backend());
    shared_update_ = SharedUpdate::make(placement, setup, table_->tensors(), call("Trainer"));
    const StepContext context{&data_group,         object_,        stage_,
                              &queue_->backend(),  queue_.get(),   table_.get(),
                              layout_.get(),       world_,         tensor_group,
                              pipeline_group,      mailbox_.get(), placement.stages(),
                              shared_update_.get()};
    if (&data_group != world_) require_data_axis(context);
    replica_ = std::make_unique<Replica>(context, *state_, setup.make_store, setup.optimizers);
    buffers_ = std::make_unique<Buffers>(data_group, *queue_, *table_, state_->averages());
    if (setup.average_decay)
      average_ = std::make_unique<Average>(*setup.average_decay, *table_, *buffers_);
    checks_ = std::make_unique<StepChecks>(context, *state_);
  });

  guard_->run([&] {
    wait_for_values();
    const bool are_equal = are_rebuilt_replicas_equal();
    replica_->store().take_from_model(/*from_rank_0=*/!are_equal);
    replica_->bind_parameters(*table_);
    if (const UnsplitTensors* unsplit = replica_->unsplit_tensors())
      unsplit->require_no_forgotten_split(splits_of(*placement.mesh).all());
    share_values_of_rank_0(are_equal);
  });
  if (has_observers_) queue_->timeline().lap();  // The first step's time counts from here.
}

DDP_DECL TrainerCore::~TrainerCore() = default;

/// Collective. Returns whether a regrouping has rebuilt the same values on all ranks of the data
/// group, which spares it their broadcast. A GPU would take longer to compare them than to send
/// them.
DDP_DECL bool TrainerCore::are_rebuilt_replicas_equal() const {
  if (world_->generation() == 0 || queue_->backend().space().gpu() != MemorySpace::host)
    return false;
  const auto is_readable = [](const TensorInfo& tensor) {
    return !tensor.is_trained || (!tensor.is_orphan() && tensor.value.size() == tensor.bytes());
  };
  const bool are_readable =
      std::all_of(table_->tensors().begin(), table_->tensors().end(), is_readable);
  const std::uint64_t sum = are_readable ? checksum_of_all(*table_) : 0;
  const std::array range = placement_.data_group().max(std::array{sum, ~sum});
  return sum != 0 && range == std::array{sum, ~sum};
}

/// Collective. Makes the table of the whole model. Throws if a visitor breaks a rule.
DDP_DECL void TrainerCore::list_tensors(const TrainerSetup& setup) {
  run_on_all_ranks(*world_, call("Trainer"), [&] {
    if (placement_.mesh != nullptr) require_pipeline_possible(*placement_.mesh, setup);
    table_ = std::make_unique<ParameterTable>(setup.model);
  });
  if (placement_.pipeline_group() == nullptr) return;
  OtherStages others{*placement_.pipeline_group(), table_->tensors()};
  run_on_all_ranks(*world_, call("Trainer"), [&] { others.add_to(*table_, placement_.stages()); });
}

/// Does all that needs neither another rank nor the device. Throws if a setting is wrong.
DDP_DECL void TrainerCore::plan_locally(const TrainerSetup& setup) {
  if (placement_.stages() == 1) {
    model_checksum_ = crc32c(table_->describe());
  } else {  // The order of the tensors depends on the number of pipeline ranks.
    for (const TensorInfo& tensor : table_->tensors())
      model_checksum_ += tensor.is_copy ? 0 : crc32c(tensor.name);
  }
  require_at_least(1, setup.copies, "the sharding", "copies");
  group_checksums_ = assign_groups(*table_, *policies_);
  require_suitable(table_->tensors(), setup);
  require_suitable(table_->tensors(), placement_.mesh);
  state_ = std::make_unique<StepState>(setup, table_->tensors());

  const GradientList gradients{table_->tensors(), setup.formats};
  const std::int64_t learning_steps = policies_->learning_steps();
  BucketTuner::validate(learning_steps);
  const World& data_group = placement_.data_group();
  if (learning_steps > 0 && data_group.size() > 1)
    tuner_ = std::make_unique<BucketTuner>(learning_steps);
  const ShardIndex shard =
      stage_.shards_state ? ShardIndex{data_group.rank(), data_group.size()} : ShardIndex{};
  layout_ = std::make_unique<BucketLayout>(
      table_->tensors(),
      gradients.tensors.empty() ? BucketPlan{} : policies_->plan_buckets({gradients.described}),
      setup.formats, shard, setup.needs_whole_buckets && placement_.tensor_group() != nullptr);
  state_->propose(*policies_);
}

/// Collective. Throws unless all ranks have the same policies, settings, model and buckets.
DDP_DECL void TrainerCore::compare_ranks(const TrainerSetup& setup) {
  std::string policies;
  for (const std::string_view name : setup.policy_names)
    policies += concat("the policy ", name, "\n");
  std::string buckets = layout_->describe();
  if (World* pipeline = placement_.pipeline_group()) {
    for (const std::string& stage : pipeline->all_gather(std::exchange(buckets, {})))
      buckets += stage;
  }
  require_same_text(*world_, call("Trainer"),
                    concat(policies, "a data group of ", placement_.data_group().size(), " ranks\n",
                           setup.copies, " copies of each shard\n", state_->describe(),
                           table_->describe(), table_->describe_marks(), buckets));
  state_->compare_settings(*world_, call("Trainer"));

  // A framework may pin a value on one rank only. All then pin it, so that their arrays are alike.
  if (table_->hooks().empty() && placement_.pipeline_group() == nullptr) return;
  std::vector<std::uint8_t> own;
  for (const TensorInfo& tensor : table_->tensors())
    own.push_back(tensor.is_value_movable() || !tensor.is_held ? 0 : 1);
  for (std::size_t index = 0; const std::uint8_t is_fixed : world_->max(own)) {
    if (ParameterMemory* memory = table_->tensors()[index++].memory)
      memory->is_value_fixed = is_fixed != 0;
  }
}

}  // namespace ddp::detail

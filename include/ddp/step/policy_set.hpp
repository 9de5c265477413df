#pragma once

#include <array>
#include <concepts>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string_view>
#include <tuple>
#include <type_traits>
#include <vector>

#include "ddp/checkpoint/state_dict.hpp"
#include "ddp/checkpoint/state_visitor.hpp"
#include "ddp/detail/bytes.hpp"
#include "ddp/detail/meta.hpp"
#include "ddp/detail/text.hpp"
#include "ddp/policy/averaging.hpp"
#include "ddp/policy/buckets.hpp"
#include "ddp/policy/clipping/clip_norm.hpp"
#include "ddp/policy/communicator/host.hpp"
#include "ddp/policy/observer/concept.hpp"
#include "ddp/policy/optimizer/adam.hpp"
#include "ddp/policy/optimizer/groups.hpp"
#include "ddp/policy/pipelining/schedules.hpp"
#include "ddp/policy/schedule/schedule.hpp"
#include "ddp/policy/selection.hpp"
#include "ddp/policy/sharding.hpp"
#include "ddp/step/any_communicator.hpp"
#include "ddp/step/hyperparameters.hpp"
#include "ddp/step/trainer_core.hpp"
#include "ddp/step/trainer_setup.hpp"
#include "ddp/world/collective_error.hpp"
#include "ddp/world/world.hpp"

namespace ddp::detail {

/// For each role, the one of `Policies` that has it, or else the default.
template <class... Policies>
struct WithDefaults {
  template <class Role, class Default>
  using For = typename Select<Role, Policies..., Default>::type;

  using Communicator = For<role::Communicator, Host>;
  using BucketPolicy = For<role::BucketPolicy, SizedBuckets>;
  using Optimizer = For<role::Optimizer, AdamW>;
  using Precision = For<role::Precision, Fp32>;
  using Sharding = For<role::Sharding, Replicated>;
  using Clipping = For<role::Clipping, NoClipping>;
  using Schedule = For<role::Schedule, ConstantRate>;
  using Summation = For<role::Summation, Fastest>;
  using Averaging = For<role::Averaging, NoAveraging>;
  using Pipelining = For<role::Pipelining, OneForwardOneBackward>;
  using Observers = typename SelectAll<role::Observer, TypeList<>, Policies...>::type;

  /// The policies that must be the same on every rank. Ranks may have different observers.
  using Common = TypeList<Communicator, BucketPolicy, Optimizer, Precision, Sharding, Clipping,
                          Schedule, Summation, Averaging, Pipelining, Stream>;
};

template <class Chosen, class Observers = typename Chosen::Observers>
class PolicySet;

/// Holds the values of a trainer's policies, and erases their types for the `TrainerCore`.
template <class Chosen, class... Observers>
class PolicySet<Chosen, TypeList<Observers...>> final : public AnyPolicies {
  using Optimizer = typename Chosen::Optimizer;
  using Groups = GroupsOf<Optimizer>;
  using Precision = typename Chosen::Precision;
  using Stage = typename Chosen::Sharding;
  using Device = DeviceTraits<typename Chosen::Communicator::Device>;
  using Value = typename Precision::Value;

  static constexpr bool is_reproducible = std::same_as<typename Chosen::Summation, Reproducible>;
  using Wire = std::conditional_t<is_reproducible, Fixed, typename Precision::Wire>;

 public:
  using ErasedCommunicator =
      TypedCommunicator<typename Chosen::Communicator, Value, Wire, Stage::shards_state>;

  static constexpr bool sees_whole_tensors = Groups::sees_whole_tensors;
  static constexpr bool averages = std::same_as<typename Chosen::Averaging, Ema>;
  static constexpr bool has_observers = sizeof...(Observers) > 0;
  static constexpr bool tunes_buckets = LearningBucketPolicy<typename Chosen::BucketPolicy>;

  // NOLINTBEGIN(*-missing-std-forward): `take_policy` moves or copies, as `Given` says.
  template <class... Given>
  explicit PolicySet(World& world, Given&&... given)
      : optimizer_{take_policy<Optimizer, Given...>(world, given...)},
        clipping_{take_policy<typename Chosen::Clipping, Given...>(world, given...)},
        schedule_{take_policy<typename Chosen::Schedule, Given...>(world, given...)},
        observers_{take_policy<Observers, Given...>(world, given...)...},
        buckets_{take_policy<typename Chosen::BucketPolicy, Given...>(world, given...)},
        pipelining_{take_policy<typename Chosen::Pipelining, Given...>(world, given...)} {
    Groups::for_each(optimizer_, [&](std::size_t /*group*/, auto& optimizer) {
      hyperparameters_.emplace_back(optimizer);
    });
  }

  /// Turns the policies that never change into plain values and function pointers.
  template <class... Given>
  static TrainerSetup setup(ModelRef model, World& world, Given&&... given) {
    return {
        .model = model,
        .policy_names = names_of(typename Chosen::Common{}),
        .formats = formats_of<Value, Wire>(),
        .stage = {Stage::shards_state, Stage::shards_gradients, Stage::shards_values,
                  overlaps_gather(take_policy<Stage, Given...>(world, given...))},
        .copies = take_policy<Stage, Given...>(world, given...).copies,
        .loss_scaling = loss_scaling_of(take_policy<Precision, Given...>(world, given...)),
        .reproducible = is_reproducible
                            ? std::optional{take_policy<Reproducible, Given...>(world, given...)}
                            : std::nullopt,
        .average_decay = averages ? std::optional{take_policy<Ema, Given...>(world, given...).decay}
                                  : std::nullopt,
        .optimizers = kernels_of(typename Groups::Optimizers{}),
        .stream = take_policy<Stream, Given...>(world, given...),
        .make_backend = Device::template make_backend<Value, Wire>,
        .make_store = &make_store<Stage>,
        .has_observers = has_observers,
        .needs_whole_buckets = ErasedCommunicator::has_reduce_bucket,
        .uses_shared_memory = ErasedCommunicator::uses_shared_memory};
  }
  // NOLINTEND(*-missing-std-forward)

  /// Collective. A tensor group gets a communicator of the trainer's type, if a world is enough to
  /// build one.
  static std::unique_ptr<AnyCommunicator> make_tensor_communicator(World& group) {
    using Given = typename Chosen::Communicator;
    constexpr bool is_buildable = std::constructible_from<Given, World&>;
    static_assert(is_buildable || !Device::has_streams,
                  "ddp: on a mesh, a communicator for CUDA needs a constructor that takes only a "
                  "ddp::World&, since the trainer builds another for the tensor group.");
    using C = std::conditional_t<is_buildable, Given, Host>;
    return std::make_unique<TypedCommunicator<C, Value, Wire, true>>([&] { return C(group); });
  }

  [[nodiscard]] Optimizer& optimizer() { return optimizer_; }
  [[nodiscard]] const Optimizer& optimizer() const { return optimizer_; }

  template <OneOf<Observers...> O>
  [[nodiscard]] O& observer() {
    return std::get<O>(observers_);
  }

  [[nodiscard]] std::span<const Selector> selectors() const override {
    return Groups::selectors(optimizer_);
  }

  void check_tensor(std::size_t group, std::string_view name, const Shape& shape) const override {
    Groups::for_each(optimizer_, [&]([[maybe_unused]] std::size_t index, const auto& optimizer) {
      if constexpr (requires { optimizer.check_tensor(name, shape); }) {
        if (index == group) optimizer.check_tensor(name, shape);
      }
    });
  }

  [[nodiscard]] double lr(std::size_t group) const override {
    double rate = 0;
    Groups::for_each(optimizer_, [&](std::size_t index, const auto& optimizer) {
      if (index == group) rate = optimizer.lr;
    });
    return rate;
  }

  [[nodiscard]] double schedule_factor(std::int64_t steps) const override {
    return schedule_.factor(steps);
  }
  [[nodiscard]] double max_norm() const override { return clipping_.max_norm(); }

  void coefficients(std::size_t group, const UpdateContext& context,
                    std::span<double> to) const override {
    Groups::for_each(optimizer_, [&](std::size_t index, const auto& optimizer) {
      if (index != group) return;
      for (std::size_t i = 0; const double number : optimizer.coefficients(context))
        to[i++] = number;
    });
  }

  [[nodiscard]] BucketPlan plan_buckets(const BucketContext& context) const override {
    return buckets_.plan(context);
  }

  [[nodiscard]] std::int64_t learning_steps() const override {
    if constexpr (tunes_buckets) return buckets_.learning_steps();
    return 0;
  }

  [[nodiscard]] std::vector<PipelineAction> actions(const PipelineContext& context) const override {
    return pipelining_.actions(context);
  }

  /// Call it once the communicator has chosen the device.
  void prepare_tensor_optimizers() {
    Groups::for_each(optimizer_, [&]<class O>(std::size_t /*index*/, O& /*optimizer*/) {
      if constexpr (TensorOptimizer<O>)
        TensorUpdateOn<O, typename Chosen::Communicator::Device>::prepare(workspace_);
    });
  }

  /// Gives one tensor to the `TensorOptimizer` of its group.
  void update_tensor(const TrainerCore& core, const AnyWholeTensor& any) {
    Groups::for_each(optimizer_, [&]<class O>(std::size_t index, [[maybe_unused]] O& optimizer) {
      if (index != any.group) return;
      if constexpr (FrameworkOptimizer<O>) {
        core.run_in_framework([&] { update_tensor_with(optimizer, any); });
      } else if constexpr (TensorOptimizer<O>) {
        update_tensor_with(optimizer, any);
      }
    });
  }

  /// Lets each `FrameworkOptimizer` apply the gradients that it has been given.
  void finish_tensors(const TrainerCore& core) {
    Groups::for_each(optimizer_, [&]<class O>(std::size_t /*index*/,
                                              [[maybe_unused]] O& optimizer) {
      if constexpr (FrameworkOptimizer<O>)
        core.run_in_framework([&] { optimizer.apply_gradients(schedule_.factor(core.steps())); });
    });
  }

  /// Returns what the observers want measured in the step that follows `steps` updates.
  [[nodiscard]] StepNeeds needs([[maybe_unused]] std::int64_t steps) const {
    StepNeeds all;
    ((all |= needs_of(std::get<Observers>(observers_), steps)), ...);
    return all;
  }

  void notify_observers([[maybe_unused]] const FinishedStep& step) {
    (defer_regrouping(step.world, [&] { std::get<Observers>(observers_).after_step(step); }), ...);
  }

  /// Saves or loads the hyperparameters, and the state of each policy that has `visit_state`.
  void emit(const Scope& scope, std::span<const std::int64_t> group_checksums,
            typename Chosen::Communicator& communicator) {
    Groups::for_each(optimizer_, [&](std::size_t group, auto& optimizer) {
      // The first group has the names of a single optimizer, so either can load the other's.
      const Scope own = group == 0 ? scope : scope.child(concat("group_", group));
      hyperparameters_[group].emit(own, optimizer,
                                   {group, group_checksums[group], group_checksums.size() > 1});
      emit_if_stateful(own, "optimizer", optimizer);
    });
    emit_if_stateful(scope, "clipping", clipping_);
    emit_if_stateful(scope, "schedule", schedule_);
    emit_if_stateful(scope, "communicator", communicator);
  }

 private:
  template <class... Policies>
  static std::span<const std::string_view> names_of(TypeList<Policies...> /*policies*/) {
    static constexpr std::array<std::string_view, sizeof...(Policies)> names{
        type_name<Policies>()...};
    return names;
  }

  /// A communicator's `after_step` may communicate, so no gather can be in flight then.
  static bool overlaps_gather([[maybe_unused]] const Stage& stage) {
    using Communicator = typename Chosen::Communicator;
    constexpr bool has_after_step =
        requires(Communicator& communicator) { communicator.after_step(StepReport{}); };
    if constexpr (requires { stage.overlap_gather; })
      return stage.overlap_gather && !has_after_step;
    return false;
  }

  static std::optional<LossScaling> loss_scaling_of([[maybe_unused]] const Precision& precision) {
    if constexpr (requires { precision.loss_scaling(); }) return precision.loss_scaling();
    return std::nullopt;
  }

  template <class P>
  static void emit_if_stateful([[maybe_unused]] const Scope& scope,
                               [[maybe_unused]] std::string_view name, [[maybe_unused]] P& policy) {
    if constexpr (HasMemberState<P> || HasFreeState<P>) visitor_in(scope)(name, policy);
  }

  template <class... Optimizers>
  static std::span<const OptimizerKernels> kernels_of(TypeList<Optimizers...> /*optimizers*/) {
    static const std::array all{kernels_of<Optimizers>()...};
    return all;
  }

  /// The kernels that are named here are the only device code that a program's own file compiles.
  template <class O>
  static OptimizerKernels kernels_of() {
    check_same_device<O, typename Chosen::Communicator::Device>();
    static_assert(!FrameworkOptimizer<O> || !Stage::shards_state,
                  "ddp: a torch::optim optimizer cannot be sharded. Use ddp::Replicated, or one of "
                  "ddp's optimizers, such as ddp::AdamW.");
    static_assert(
        !FrameworkOptimizer<O> || !Narrow<Value>,
        "ddp: a torch::optim optimizer keeps no master weights. Use float parameters with "
        "autocast, or one of ddp's optimizers, such as ddp::AdamW.");
    using Rule = KernelRuleOf<O>;
    using Target = std::conditional_t<TensorOptimizer<O>, Wide<Value>, Value>;
    static const auto names = [] {  // nvcc does not take this loop for a constant expression.
      std::array<std::string_view, RuleOf<O>::states> all{};
      for (std::size_t i = 0; std::string_view & name : all) name = O::state_names[i++];
      return all;
    }();
    OptimizerKernels kernels{names, RuleOf<O>::coefficients, TensorOptimizer<O>,
                             FrameworkOptimizer<O>};
    kernels.update[0] = Device::template update<Rule, Target, Wire, averages>;
    if constexpr (Narrow<Value>)
      kernels.update[1] = Device::template update<Rule, float, FloatWire<Value, Wire>, averages>;
    return kernels;
  }

  template <class O>
  void update_tensor_with(O& optimizer, const AnyWholeTensor& any) {
    using T = Wide<Value>;
    WholeTensorOf<O, T> tensor{.name = any.name,
                               .shape = any.shape,
                               .order = any.order,
                               .value = view_as<T>(any.value),
                               .grad = view_as<T>(any.grad),
                               .stream = any.stream};
    for (std::size_t i = 0; std::span<T> & state : tensor.state) state = view_as<T>(any.state(i++));
    for (std::size_t i = 0; double& number : tensor.coefficients) number = any.coefficients[i++];
    TensorUpdateOn<O, typename Chosen::Communicator::Device>::run(optimizer, tensor,
                                                                  workspace_.get());
  }

  template <class O>
  static StepNeeds needs_of([[maybe_unused]] const O& observer,
                            [[maybe_unused]] std::int64_t steps) {
    if constexpr (requires { observer.needs(steps); }) {
      return observer.needs(steps);
    } else {
      static_assert(
          !requires { &O::needs; },
          "ddp: an observer's needs must be `ddp::StepNeeds needs(std::int64_t steps) const`.");
      return {};
    }
  }

  Optimizer optimizer_;
  std::vector<SavedHyperparameters> hyperparameters_;  // One for each group.
  std::shared_ptr<void> workspace_;                    // See `TensorUpdateOn`.
  typename Chosen::Clipping clipping_;
  typename Chosen::Schedule schedule_;
  std::tuple<Observers...> observers_;
  typename Chosen::BucketPolicy buckets_;
  typename Chosen::Pipelining pipelining_;
};

}  // namespace ddp::detail

/// A trainer's policies without their types. `PolicySet` makes these, and `TrainerCore` reads them.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string_view>
#include <vector>

#include "ddp/detail/function_ref.hpp"
#include "ddp/device/backend.hpp"
#include "ddp/device/context.hpp"
#include "ddp/device/rule.hpp"
#include "ddp/model/selector.hpp"
#include "ddp/model/shape.hpp"
#include "ddp/model/tensor.hpp"
#include "ddp/policy/buckets.hpp"
#include "ddp/policy/optimizer/concept.hpp"
#include "ddp/policy/pipelining/concept.hpp"
#include "ddp/policy/precision.hpp"
#include "ddp/policy/stream.hpp"
#include "ddp/policy/summation.hpp"
#include "ddp/step/formats.hpp"
#include "ddp/world/mesh.hpp"

namespace ddp::detail {

class AnyCommunicator;
class FixedPointSum;
class ParameterStore;
struct StepContext;

/// The policies whose values may change during a run. The core asks them again in each step.
class AnyPolicies {
 public:
  /// Returns the selector of each group, or none if one optimizer has all tensors.
  [[nodiscard]] virtual std::span<const Selector> selectors() const = 0;
  /// Throws if the group's optimizer cannot update such a tensor.
  virtual void check_tensor(std::size_t group, std::string_view name, const Shape& shape) const = 0;
  [[nodiscard]] virtual double lr(std::size_t group) const = 0;
  [[nodiscard]] virtual double schedule_factor(std::int64_t steps) const = 0;
  [[nodiscard]] virtual double max_norm() const = 0;
  /// Writes a group's coefficients to `to`, which has room for exactly those.
  virtual void coefficients(std::size_t group, const UpdateContext& context,
                            std::span<double> to) const = 0;
  [[nodiscard]] virtual BucketPlan plan_buckets(const BucketContext& context) const = 0;
  /// Returns 0 for a bucket policy that does not learn.
  [[nodiscard]] virtual std::int64_t learning_steps() const = 0;
  [[nodiscard]] virtual std::vector<PipelineAction> actions(
      const PipelineContext& context) const = 0;

 protected:
  AnyPolicies() = default;
  AnyPolicies(const AnyPolicies&) = default;
  AnyPolicies& operator=(const AnyPolicies&) = default;
  ~AnyPolicies() = default;
};

/// What the sharding policy divides among the ranks.
struct ZeroStage {
  bool shards_state = false;
  bool shards_gradients = false;
  bool shards_values = false;
  /// See `Zero1::overlap_gather`.
  bool overlaps_gather = false;
};

/// What the core must know to run an optimizer.
struct OptimizerKernels {
  std::span<const std::string_view> state_names;
  std::size_t coefficients = 0;
  /// Whether it is a `TensorOptimizer`. Its kernels then only write out the mean gradient.
  bool sees_whole_tensors = false;
  /// Whether it is a `FrameworkOptimizer`.
  bool is_frameworks = false;
  PerKind<UpdateFunction> update{};
};

/// A `WholeTensor` whose arrays are bytes.
struct AnyWholeTensor {  // NOLINT(*-pro-type-member-init): a FunctionRef has no default.
  std::size_t group = 0;
  std::string_view name;
  Shape shape;
  Order order = Order::row_major;
  std::span<std::byte> value;
  std::span<std::byte> grad;
  /// Returns one of the optimizer's state arrays by its number.
  FunctionRef<std::span<std::byte>(std::size_t)> state;
  /// It starts with the tensor's coefficients.
  std::span<const double> coefficients;
  Stream stream;
};

/// Collective. Builds the store for one stage of ZeRO. See `make_store`.
using StoreFactory = std::unique_ptr<ParameterStore> (*)(const StepContext&, const FixedPointSum*);

/// The ranks that a trainer runs on.
struct Placement {
  World* all_ranks = nullptr;
  /// It is null for a trainer that was given a world.
  const Mesh* mesh = nullptr;
  /// Collective. It is set with `mesh`, so that only a program with a mesh compiles it.
  std::unique_ptr<AnyCommunicator> (*make_tensor_communicator)(World&) = nullptr;

  [[nodiscard]] World& data_group() const { return mesh != nullptr ? mesh->data() : *all_ranks; }

  /// Returns null unless the group has several ranks.
  [[nodiscard]] World* tensor_group() const {
    return mesh != nullptr && mesh->tensor().size() > 1 ? &mesh->tensor() : nullptr;
  }
  /// Returns null unless the pipeline has several ranks.
  [[nodiscard]] World* pipeline_group() const {
    return mesh != nullptr && mesh->pipeline().size() > 1 ? &mesh->pipeline() : nullptr;
  }
  [[nodiscard]] int stages() const { return mesh != nullptr ? mesh->stages() : 1; }
};

/// The model, and the choices that are fixed when a trainer is built.
struct TrainerSetup {  // NOLINT(*-pro-type-member-init): a ModelRef has no default.
  ModelRef model;
  /// The names of the policies' types, which must be the same on every rank.
  std::span<const std::string_view> policy_names;
  std::span<const Format> formats;
  ZeroStage stage;
  /// See `Zero1::copies`.
  std::int64_t copies = 0;
  std::optional<LossScaling> loss_scaling;
  std::optional<Reproducible> reproducible;
  /// It is set under `Ema`.
  std::optional<double> average_decay;
  /// One for each group of tensors.
  std::span<const OptimizerKernels> optimizers;
  Stream stream;
  std::unique_ptr<Backend> (*make_backend)(const DeviceContext&) = nullptr;
  StoreFactory make_store = nullptr;
  bool has_observers = false;
  /// Whether the communicator's `reduce_bucket` treats a bucket as a whole, as compression does.
  bool needs_whole_buckets = false;
  /// Whether the communicator shows that the ranks of a machine can share memory.
  bool uses_shared_memory = false;
};

}  // namespace ddp::detail

#pragma once

#include <array>
#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "ddp/detail/function_ref.hpp"
#include "ddp/detail/meta.hpp"
#include "ddp/detail/text.hpp"
#include "ddp/model/parameter_table.hpp"
#include "ddp/model/tensor.hpp"
#include "ddp/policy/buckets.hpp"
#include "ddp/policy/sharding.hpp"
#include "ddp/policy/summation.hpp"
#include "ddp/step/books/loss_scale.hpp"
#include "ddp/step/books/step_plan.hpp"
#include "ddp/step/books/summing.hpp"
#include "ddp/step/books/usage.hpp"
#include "ddp/step/loss.hpp"
#include "ddp/step/setup/blueprint.hpp"
#include "ddp/step/setup/formats.hpp"
#include "ddp/step/setup/gradients.hpp"
#include "ddp/world/call.hpp"
#include "ddp/world/collective_error.hpp"
#include "ddp/world/supervisor.hpp"
#include "ddp/world/world.hpp"

namespace ddp::detail {

template <class... Policies>
std::span<const std::string_view> names_of(TypeList<Policies...> /*policies*/) {
  static constexpr std::array<std::string_view, sizeof...(Policies)> names{
      type_name<Policies>()...};
  return names;
}

/// A trainer's model and policies, without their types.
// NOLINTNEXTLINE(cppcoreguidelines-pro-type-member-init): a function has no default.
struct Design {
  ModelRef model;
  std::span<const Format> formats;
  std::span<const std::string_view> policies;
  FunctionRef<BucketPlan(const Gradients&)> plan_buckets;
  FunctionRef<void(StepPlan&, const Usage&)> propose_first_step;
};

/// What a trainer settles before it has a communicator: ranks that differ in that would wait for
/// each other while building it.
template <Sharding Stage, Summation S>
struct Groundwork {
  /// Collective. Throws on every rank if the model or a setting is wrong, or differs between ranks.
  Groundwork(World& own_world, LossScale scale, S summation, const Design& design)
      : world{&own_world},
        object{supervisor_of(own_world).next_object()},
        loss_scale{scale},
        summing{summation},
        blueprint{run_on_all_ranks(own_world, call("Trainer"), [&] { return draft(design); })} {
    std::string text;
    for (const std::string_view name : design.policies) text += concat("the policy ", name, "\n");
    require_same_text(
        own_world, call("Trainer"),
        concat(text, loss_scale.describe(), summing.describe(), blueprint.describe()));
    plan.agree(own_world, call("Trainer"), Loss{}, {});
    agree_on_fixed_values();
  }

  [[nodiscard]] Call call(CallName name) const { return {.name = name, .object = object}; }

  World* world;
  std::int32_t object;
  LossScale loss_scale;
  Summing<S> summing;
  StepPlan plan;
  Blueprint blueprint;

 private:
  /// Collective. A value that must stay where it is on one rank does so on all, since the ranks'
  /// arenas must be alike.
  void agree_on_fixed_values() const {
    if (blueprint.layout.hooks().empty()) return;
    std::vector<std::uint8_t> own;
    for (const TensorInfo& tensor : blueprint.layout.tensors())
      own.push_back(tensor.is_value_movable() ? 0 : 1);
    for (std::size_t index = 0; const std::uint8_t is_fixed : world->max(own)) {
      if (ParameterMemory* memory = blueprint.layout.tensors()[index++].memory)
        memory->is_value_fixed = is_fixed != 0;
    }
  }

  Blueprint draft(const Design& design) {
    Blueprint own{ParameterTable{design.model}, design.formats, {}};
    require_types(own.layout.tensors(), own.formats);
    if (Stage::shards_gradients) require_parameters(own.layout.tensors());
    if (Stage::shards_values) require_no_attendant(own.layout.tensors());
    if (Stage::shards_state) own.share = {world->rank(), world->size()};
    loss_scale.validate();
    summing.validate();
    own.placement = own.place(design.plan_buckets(own.gradients()));
    design.propose_first_step(plan, Usage{own.layout.tensors()});
    return own;
  }
};

}  // namespace ddp::detail

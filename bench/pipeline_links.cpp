// This is the pipeline that `bench/scaling --only pipeline` compares with the planner. Its stages
// sleep in place of computing, and send real activations and gradients.
// `pipeline_links NAME=VALUE...` takes the planner's flags, and prints the seconds of a step.
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <iostream>
#include <map>
#include <optional>
#include <ranges>
#include <span>
#include <string>
#include <thread>
#include <vector>

#include <ddp/ddp.hpp>

#include "bench/timing.hpp"

namespace {

using Milliseconds = std::chrono::duration<double, std::milli>;

class Flags {
 public:
  explicit Flags(std::span<char*> words) {
    for (const std::string word : words) {
      const std::size_t sign = word.find('=');
      values_[word.substr(0, sign)] = word.substr(sign + 1);
    }
  }

  [[nodiscard]] const std::string& text(const std::string& name) const { return values_.at(name); }
  [[nodiscard]] std::int64_t count(const std::string& name) const { return std::stoll(text(name)); }

 private:
  std::map<std::string, std::string> values_;
};

/// Each layer is one tensor, and the layers take equal times.
struct Model {
  using Layers = std::vector<ddp::Parameter<float>>;

  Model(const ddp::Mesh& mesh, const Flags& flags) {
    const std::int64_t layers = flags.count("layers");
    const std::int64_t size = (flags.count("parameters") - flags.count("tied")) / layers;
    for (int stage = 0; stage < mesh.stages(); ++stage) {
      for (std::int64_t i = 0; mesh.holds(stage) && i < layers / mesh.stages(); ++i)
        stages[stage].emplace_back(ddp::Shape{size});
    }
    if (flags.count("tied") > 0 && (mesh.holds(0) || mesh.holds(mesh.stages() - 1)))
      tied.emplace(ddp::Shape{flags.count("tied")});
  }

  void visit_parameters(auto&& visit) {
    if (tied) visit("tied", *tied, ddp::tied);
    for (auto& [stage, layers] : stages) {
      for (std::size_t i = 0; i < layers.size(); ++i)
        visit(std::to_string(stage) + "." + std::to_string(i), layers[i]);
    }
  }

  std::map<int, Layers> stages;
  std::optional<ddp::Parameter<float>> tied;
};

/// A schedule that the flags choose, so that one type of trainer serves both.
struct Schedule {
  using Role = ddp::role::Pipelining;

  [[nodiscard]] std::vector<ddp::PipelineAction> actions(
      const ddp::PipelineContext& context) const {
    return is_zero_bubble ? ddp::ZeroBubble::actions(context)
                          : ddp::OneForwardOneBackward::actions(context);
  }

  bool is_zero_bubble = false;
};

template <class Sharding>
double step_seconds(ddp::World& world, const Flags& flags) {
  const ddp::Mesh mesh{world,
                       {.pipeline = flags.count("pipeline"), .stages = flags.count("stages")}};
  Model model{mesh, flags};
  const std::int64_t bucket = flags.count("bucket-mib") << 20;
  ddp::Trainer trainer{model,
                       mesh,
                       ddp::Sgd{.lr = 1e-6},
                       Sharding{},
                       Schedule{flags.text("schedule") == "zero-bubble"},
                       ddp::SizedBuckets{.bytes = bucket, .first_bytes = bucket}};
  const Milliseconds forward_time = Milliseconds{flags.count("forward-ms")} / mesh.stages();
  const Milliseconds half_layer =
      Milliseconds{flags.count("backward-ms")} / flags.count("layers") / 2;
  std::vector<float> x(static_cast<std::size_t>(flags.count("tokens") * flags.count("width")));

  const auto backward = [&](ddp::Backward& back) {
    if (!back.is_last()) back.receive(x);
    Model::Layers& layers = model.stages.at(back.stage());
    for (ddp::Parameter<float>& layer : std::views::reverse(layers)) {
      std::this_thread::sleep_for(half_layer);
      back.later([&] {
        std::this_thread::sleep_for(half_layer);
        layer.grad()[0] += 1;
      });
      back.ready(layer);
    }
    if (model.tied && (back.is_first() || back.is_last()))
      back.later([&] { model.tied->grad()[0] += 1; });
    if (!back.is_first()) back.send(x);
  };
  const auto forward = [&](ddp::Forward& pass) {
    if (!pass.is_first()) pass.receive(x);
    std::this_thread::sleep_for(forward_time);
    pass.is_last() ? pass.report({.sum = 1, .count = 1}) : pass.send(x);
    return backward;
  };
  const auto trial = [&] {
    world.barrier();
    return world.max(
        bench::seconds_of([&] { trainer.step(flags.count("micro-batches"), forward); }));
  };
  return bench::median_of_trials(trial, 5);
}

}  // namespace

int main(int argc, char** argv) {
  return ddp::launch(1, [&](ddp::World& world) {
    const Flags flags{{argv + 1, argv + argc}};
    const double seconds = flags.text("sharding") == "zero2"
                               ? step_seconds<ddp::Zero2>(world, flags)
                               : step_seconds<ddp::Replicated>(world, flags);
    if (world.rank() == 0) std::cout << seconds << '\n';
  });
}

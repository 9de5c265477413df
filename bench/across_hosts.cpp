// ddp's side of bench/links: one rank of an MLP of 8 x 1024^2. `across_hosts WORK...` prints the
// seconds that each WORK takes on the slower rank.
#include <cstddef>
#include <functional>
#include <iostream>
#include <map>
#include <span>
#include <string>
#include <vector>

#include <Eigen/Core>

#include <ddp/ddp.hpp>

#include "bench/timing.hpp"

namespace {

constexpr std::size_t depth = 8;
constexpr int width = 1024;
constexpr int batch = 1024;

/// Linear layers with ReLUs. The loss is half the squared output.
class Mlp {
 public:
  Mlp() {
    for (auto& layer : layers_)
      matrix(layer.value()) = Eigen::MatrixXf::Random(width, width) * 0.07F;
  }

  void visit_parameters(auto&& visit) { visit("layers", layers_); }

  void forward() {
    for (std::size_t i = 0; i < depth; ++i) {
      signals_[i + 1].noalias() = matrix(layers_[i].value()) * signals_[i];
      signals_[i + 1] = signals_[i + 1].cwiseMax(0);
    }
  }

  /// Announces each gradient to `pass`, if there is one.
  void backward(ddp::Backward* pass) {
    error_ = signals_.back();
    for (std::size_t i = depth; i-- > 0;) {
      masked_ = error_.array() * (signals_[i + 1].array() > 0).cast<float>();
      matrix(layers_[i].grad()).noalias() += masked_ * signals_[i].transpose();
      if (pass != nullptr) pass->ready(layers_[i]);
      if (i > 0) error_.noalias() = matrix(layers_[i].value()).transpose() * masked_;
    }
  }

 private:
  static Eigen::Map<Eigen::MatrixXf> matrix(std::span<float> elements) {
    return {elements.data(), width, width};
  }

  std::vector<ddp::Parameter<float>> layers_{depth, ddp::Parameter<float>{{width, width}}};
  std::vector<Eigen::MatrixXf> signals_{depth + 1, Eigen::MatrixXf::Random(width, batch)};
  Eigen::MatrixXf error_;
  Eigen::MatrixXf masked_;
};

void measure(ddp::World& world, std::span<char*> names) {
  Mlp model;
  ddp::Trainer trainer{model, world, ddp::AdamW{.lr = 1e-6}, ddp::SizedBuckets{.bytes = 4 << 20}};
  const ddp::Memory gradients =
      trainer.communicator().allocate(depth * width * width * sizeof(float));
  const auto step = [&](bool announces) {
    trainer.step([&](ddp::Backward& pass) {
      model.forward();
      model.backward(announces ? &pass : nullptr);
      return ddp::Loss{.count = batch};
    });
  };
  const std::map<std::string, std::function<void()>> works{
      {"backward", [&] { model.backward(nullptr); }},
      {"all_reduce", [&] { trainer.communicator().all_reduce(gradients.as<float>()); }},
      {"step", [&] { step(true); }},
      {"step_without_overlap", [&] { step(false); }}};
  model.forward();
  // The works take turns, since the machine's speed drifts.
  std::vector<std::vector<double>> results(names.size());
  for (int trial = 0; trial < 10; ++trial) {
    for (std::size_t i = 0; i < names.size(); ++i) {
      world.barrier();
      const double seconds = world.max(bench::seconds_of(works.at(names[i])));
      if (trial > 0) results[i].push_back(seconds);
    }
  }
  for (const std::vector<double>& times : results) {
    if (world.rank() == 0) std::cout << bench::median_of(times) << '\n';
  }
}

}  // namespace

int main(int argc, char** argv) {
  return ddp::launch(1, [&](ddp::World& world) { measure(world, {argv + 1, argv + argc}); });
}

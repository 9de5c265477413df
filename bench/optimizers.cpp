// Times steps with groups, an average and Muon for bench/compare. The size is the width of a model
// of square matrices, whose closure only writes the gradients.
#include <algorithm>
#include <cstddef>
#include <random>
#include <stdexcept>
#include <vector>

#include <ddp/ddp.hpp>
#include <ddp/muon.hpp>

#include "bench/program.hpp"
#include "bench/timing.hpp"

namespace {

struct Matrices {
  explicit Matrices(std::size_t width)
      : w(16, ddp::Parameter<float>{{width, width}}), gradient(width * width) {
    std::mt19937 engine;  // NOLINT(cert-msc*): every run times the same numbers.
    std::ranges::generate(gradient, [&] { return std::normal_distribution<float>{}(engine); });
  }

  void visit_parameters(auto&& visit) { visit("w", w); }

  void write_gradients() {
    for (ddp::Parameter<float>& matrix : w) std::ranges::copy(gradient, matrix.grad().begin());
  }

  std::vector<ddp::Parameter<float>> w;
  std::vector<float> gradient;
};

/// Returns the work that times a step with these policies, less its closure.
bench::Work step_with(bool has_halves, std::size_t trials, const auto&... policies) {
  return [=](ddp::World& world, std::size_t width) {
    Matrices model{width};
    ddp::Trainer trainer{model, world, ddp::ClipNorm{}, policies...};
    double in_closure = 0;
    const auto closure = [&](ddp::Backward& /*pass*/) {
      in_closure = bench::seconds_of([&] { model.write_gradients(); });
      return ddp::Loss{.count = 1};
    };
    const auto step = [&] {
      if (has_halves) trainer.reduce(closure);
      if (!(has_halves ? trainer.step() : trainer.step(closure)).updated)
        throw std::runtime_error{"no update"};
    };
    return bench::median_of_trials(
        [&] {
          world.barrier();
          const double seconds = world.max(bench::seconds_of(step));
          return seconds + world.max(-in_closure);
        },
        trials);
  };
}

}  // namespace

int main(int argc, char** argv) {
  const ddp::ParameterGroups groups{ddp::group("w.1*", ddp::AdamW{.beta1 = 0.8}),
                                    ddp::group("w.0", ddp::AdamW{.lr = 0.1}), ddp::AdamW{}};
  return bench::run_program(argc, argv,
                            {{"one", step_with(false, 21, ddp::AdamW{})},
                             {"groups", step_with(false, 21, groups)},
                             {"halves", step_with(true, 21, ddp::AdamW{})},
                             {"ema", step_with(false, 21, ddp::Ema{})},
                             {"muon", step_with(false, 5, ddp::Muon{}, ddp::Zero1{})}});
}

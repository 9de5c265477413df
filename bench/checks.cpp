// `checks WORK RANKS SIZE` prints the share of a step that the trainer's checks take. SIZE counts
// the parameters of a step without a model, or the GPT's sequences on each rank.
//
// The checks cannot be switched off, so a custom device times their kernels. A run has two periods
// of 256 steps, so it includes the usual share of steps with a full check.
#include <cstddef>
#include <cstdint>
#include <random>

#include <ddp/ddp.hpp>

#include "bench/program.hpp"
#include "bench/tensors.hpp"
#include "bench/timed_cpu.hpp"
#include "bench/timing.hpp"
#include "examples/gpt/model.hpp"

namespace {

using bench::TimedCpu;

/// Returns the checks' time divided by the rest of the steps' time. That rest includes the closure
/// if `counts` is true.
template <class Sharding>
double share_of_checks(ddp::World& world, auto& model, bool counts, const auto& closure) {
  ddp::Trainer trainer{model, world, bench::TimedHost{world}, Sharding{}, ddp::ClipNorm{}};
  double left_out = 0;
  const auto run_to = [&](std::int64_t steps) {
    while (trainer.steps() < steps) {
      trainer.step([&](ddp::Backward& pass) {
        ddp::Loss loss;
        const double seconds = bench::seconds_of([&] { loss = closure(pass); });
        left_out += counts ? 0 : seconds;
        return loss;
      });
    }
  };
  run_to(4);
  left_out = TimedCpu::seconds = 0;
  const double seconds = bench::seconds_of([&] { run_to(4 + 512); });
  return world.max(TimedCpu::seconds / (seconds - left_out - TimedCpu::seconds));
}

template <std::size_t Tensors, class Sharding = ddp::Replicated>
double without_model(ddp::World& world, std::size_t elements) {
  bench::Parameters<float> model{elements, Tensors};
  return share_of_checks<Sharding>(world, model, false, [&](ddp::Backward& /*pass*/) {
    model.write_gradients();
    return ddp::Loss{.count = 1};
  });
}

double small_gpt(ddp::World& world, std::size_t sequences) {
  const gpt::Sizes sizes{.vocabulary = 65};
  gpt::Gpt model{sizes, 0};
  common::Batch batch{.length = sizes.context};
  std::minstd_rand random(static_cast<unsigned>(world.rank()) + 1);
  batch.inputs.resize(sequences * static_cast<std::size_t>(sizes.context));
  for (common::Token& token : batch.inputs) token = static_cast<common::Token>(random() % 65);
  batch.targets = batch.inputs;
  return share_of_checks<ddp::Replicated>(
      world, model, true, [&](ddp::Backward& pass) { return model.backward(batch, pass); });
}

}  // namespace

int main(int argc, char** argv) {
  return bench::run_program(argc, argv,
                            {{"flat", without_model<1>},
                             {"zero1", without_model<1, ddp::Zero1>},
                             {"small_tensors", without_model<10'000>},
                             {"gpt", small_gpt}});
}

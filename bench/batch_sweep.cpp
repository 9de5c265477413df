// Trains a small GPT until its held-out loss reaches a target, as one run of bench/scaling's sweep
// over batch sizes. It prints a JSON object for each evaluation of that loss.
#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstdlib>
#include <iostream>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include <ddp/ddp.hpp>

#include "examples/common/command_line.hpp"
#include "examples/common/corpus.hpp"
#include "examples/gpt/model.hpp"

namespace {

constexpr std::int64_t context = 16;
constexpr std::int64_t held_out_windows = 512;
constexpr std::size_t micro_batch = 32;

struct Run {
  std::string data{};
  std::int64_t batch = 4;
  std::int64_t base_batch = 4;
  double lr = 0.01;
  double target = 2.4;
  std::int64_t warmup = 20;
  std::int64_t steps = 10'000;
  std::int64_t seed = 0;
};

double held_out_loss(gpt::Gpt& model, const common::Corpus& corpus) {
  ddp::Loss total;
  const std::int64_t stride =
      std::max<std::int64_t>(1, corpus.held_out_windows() / held_out_windows);
  for (std::int64_t window = 0; window < corpus.held_out_windows(); window += stride) {
    const ddp::Loss loss = model.loss(corpus.held_out_window(window));
    total.sum += loss.sum;
    total.count += loss.count;
  }
  return total.sum / total.count;
}

/// A step has at least two micro-batches, because the noise scale needs two.
void step(auto& trainer, gpt::Gpt& model, const common::Corpus& corpus,
          std::span<const std::int64_t> ids) {
  for (const std::size_t most = std::min(micro_batch, (ids.size() + 1) / 2); !ids.empty();) {
    const common::Batch batch = corpus.training_batch(ids.first(std::min(most, ids.size())));
    trainer.accumulate([&](ddp::Backward& pass) { return model.backward(batch, pass); });
    ids = ids.subspan(std::min(most, ids.size()));
  }
  trainer.step();
}

void train(const Run& run, const common::Corpus& corpus, ddp::World& world) {
  gpt::Gpt model{
      {.vocabulary = corpus.vocabulary(), .context = context, .layers = 2, .heads = 2, .width = 32},
      static_cast<std::uint64_t>(run.seed)};
  const std::int64_t window = std::clamp<std::int64_t>(4096 / run.batch, 20, 1000);
  ddp::Trainer trainer{model,
                       world,
                       ddp::Sgd{.lr = run.lr, .momentum = 0.9},
                       ddp::ClipNorm{10.0},
                       ddp::LinearScaling{run.batch, run.base_batch, run.warmup},
                       ddp::NoiseScale{{.window = window, .log = nullptr}}};
  ddp::Sampler sampler{
      world, {.samples = corpus.training_samples(), .global_batch = run.batch, .seed = run.seed}};

  // The evaluations are 4% of the steps apart.
  for (std::int64_t next_look = 10; trainer.steps() < run.steps; next_look += next_look / 25 + 1) {
    while (trainer.steps() < next_look) step(trainer, model, corpus, sampler.next());
    const double loss = held_out_loss(model, corpus);
    const std::optional<ddp::NoiseReport> noise = trainer.observer<ddp::NoiseScale>().report();
    std::cout << R"({"step":)" << trainer.steps() << R"(,"loss":)"
              << (std::isfinite(loss) ? loss : 1e9) << R"(,"critical_batch":)"
              << (noise ? noise->critical_batch : 0) << "}\n";
    if (loss <= run.target || !std::isfinite(loss)) return;
  }
}

int measure(common::Arguments arguments) {
  using common::add_integer;
  Run run;
  CLI::App app{"Trains a small GPT to a target loss."};
  common::add_path(app, "--data", "FILE", run.data, "a text")->required();
  add_integer(app, "--batch", run.batch, 2, 1 << 20, "sequences in a step");
  add_integer(app, "--base-batch", run.base_batch, 1, 1 << 20, "the batch that the rate is for");
  common::add_real(app, "--lr", run.lr, 0, 100, "the rate");
  common::add_real(app, "--target", run.target, 0, 100, "the held-out loss to reach");
  add_integer(app, "--warmup", run.warmup, 0, 1 << 20, "steps in which the rate rises");
  add_integer(app, "--steps", run.steps, 1, 1 << 30, "when to give up");
  add_integer(app, "--seed", run.seed, 0, 1 << 30, "decides the weights and the batches");
  if (!common::parse(app, arguments)) return EXIT_SUCCESS;
  const common::Corpus corpus{run.data, context};
  return ddp::launch(1, [&](ddp::World& world) { train(run, corpus, world); });
}

}  // namespace

int main(int argc, char** argv) { return common::run_program(argc, argv, measure); }

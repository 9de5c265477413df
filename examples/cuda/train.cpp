// Trains a small language model with one process per GPU. Run it with --help for the flags.
#include <cmath>
#include <cstdint>
#include <cstdlib>
#include <iomanip>
#include <iostream>
#include <optional>
#include <stdexcept>

#include <ddp/nccl.hpp>

#include "examples/common/corpus.hpp"
#include "examples/common/program.hpp"
#include "examples/cuda/flags.hpp"
#include "examples/cuda/model.hpp"

namespace mlp {
namespace {

/// Returns the mean loss over one prediction for each whole held-out window. The ranks divide the
/// windows among them.
double validation_loss(Model& model, const common::Corpus& corpus, const Flags& flags,
                       ddp::World& world) {
  ddp::Loss own;
  for (std::int64_t next = world.rank(); next < corpus.held_out_windows();) {
    common::Batch batch{.length = flags.sizes.context};
    for (std::int64_t i = 0; i < flags.batch && next < corpus.held_out_windows();
         ++i, next += world.size()) {
      const common::Batch window = corpus.held_out_window(next);
      if (window.length < batch.length) continue;
      batch.inputs.insert(batch.inputs.end(), window.inputs.begin(), window.inputs.end());
      batch.targets.insert(batch.targets.end(), window.targets.begin(), window.targets.end());
    }
    const ddp::Loss loss = model.loss(batch);
    own.sum += loss.sum;
    own.count += loss.count;
  }
  const double total = world.sum(own.sum);
  return total / world.sum(own.count);
}

void run_rank(const common::Corpus& corpus, const Flags& flags, ddp::World& world) {
  ddp::select_gpu(world);
  Model model{flags.sizes, flags.batch, static_cast<std::uint64_t>(flags.seed)};
  ddp::Trainer<Model, ddp::Nccl, ddp::AdamW, ddp::ClipNorm, ddp::Cosine, ddp::Progress> trainer{
      model,
      world,
      ddp::Stream{model.stream()},
      ddp::AdamW{.lr = flags.lr},
      ddp::Cosine{.total_steps = flags.steps},
      ddp::Progress{{.total_steps = flags.steps, .unit = "tokens"}}};
  ddp::Sampler sampler{
      world,
      {.samples = corpus.training_samples(), .global_batch = flags.batch, .seed = flags.seed}};

  while (trainer.steps() < flags.steps) {
    const common::Batch batch = corpus.training_batch(sampler.next());
    trainer.step([&](ddp::Backward& pass) { return model.backward(batch, pass); });
  }

  const double loss = validation_loss(model, corpus, flags, world);
  if (!std::isfinite(loss)) throw std::runtime_error{"training has diverged; try a lower --lr"};
  if (world.rank() == 0)
    std::cout << "validation loss " << std::fixed << std::setprecision(4) << loss << '\n';
}

int run(common::Arguments arguments) {
  const std::optional<Flags> parsed = parse_flags(arguments);
  if (!parsed) return EXIT_SUCCESS;
  Flags flags = *parsed;
  const common::Corpus corpus{flags.data, flags.sizes.context};
  if (corpus.held_out_window(0).length < flags.sizes.context) {
    throw common::UsageError{"the last tenth of the text must be longer than --context"};
  }
  flags.sizes.vocabulary = corpus.vocabulary();
  return ddp::launch(flags.ranks, [&](ddp::World& world) { run_rank(corpus, flags, world); });
}

}  // namespace
}  // namespace mlp

int main(int argc, char** argv) { return common::run_program(argc, argv, mlp::run); }

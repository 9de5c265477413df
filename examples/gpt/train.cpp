// Trains a GPT on a text across processes. Run it with --help for the flags.
#include <unistd.h>

#include <array>
#include <cmath>
#include <cstdint>
#include <cstdlib>
#include <iomanip>
#include <iostream>
#include <optional>
#include <stdexcept>
#include <string>

#include <ddp/ddp.hpp>

#include "examples/common/batch.hpp"
#include "examples/common/command_line.hpp"
#include "examples/common/corpus.hpp"
#include "examples/common/printable.hpp"
#include "examples/common/progress.hpp"
#include "examples/gpt/flags.hpp"
#include "examples/gpt/generate.hpp"
#include "examples/gpt/model.hpp"
#include "examples/gpt/recipe.hpp"

namespace gpt {
namespace {

/// The ranks share the windows, and add sums and counts, so no token is padded or counted twice.
double validation_loss(Gpt& model, const common::Corpus& corpus, ddp::World& world) {
  ddp::Loss own;
  for (std::int64_t i = world.rank(); i < corpus.held_out_windows(); i += world.size()) {
    const ddp::Loss loss = model.loss(corpus.held_out_window(i));
    own.sum += loss.sum;
    own.count += loss.count;
  }
  const double total = world.sum(own.sum);
  return total / world.sum(own.count);
}

void evaluate(Gpt& model, const common::Corpus& corpus, const Flags& flags, ddp::World& world) {
  const double loss = validation_loss(model, corpus, world);
  if (!std::isfinite(loss)) throw std::runtime_error{"training has diverged; try a lower --lr"};
  if (world.rank() != 0) return;
  std::cout << "validation loss " << std::fixed << std::setprecision(4) << loss << '\n'
            << std::flush;
  if (flags.sample == 0) return;
  const auto sample = generate(model, corpus.held_out_window(0).inputs, flags.sample,
                               static_cast<std::uint64_t>(flags.seed));
  std::cout << '\n' << common::printable(corpus.decode(sample)) << '\n';
}

template <class Numbers, class Sharding>
void train(Gpt& model, const common::Corpus& corpus, const Flags& flags, ddp::World& world) {
  ddp::Trainer<Gpt, Numbers, Sharding, ddp::ClipNorm, ddp::Cosine> trainer{
      model, world, recipe::optimizer(flags.lr), recipe::clipping, recipe::schedule(flags.steps)};
  ddp::Sampler sampler{
      world,
      {.samples = corpus.training_samples(), .global_batch = flags.batch, .seed = flags.seed}};
  common::Progress progress{flags.steps, std::cout, ::isatty(STDOUT_FILENO) == 1};

  while (trainer.steps() < flags.steps) {
    const common::Batch batch = corpus.training_batch(sampler.next());
    const ddp::StepReport report =
        trainer.step([&](ddp::Backward& pass) { return model.backward(batch, pass); });
    if (report.updated && world.rank() == 0) progress.show(trainer.steps(), report);
  }
  trainer.with_values([&] { evaluate(model, corpus, flags, world); });
}

template <class Numbers>
constexpr std::array by_sharding{train<Numbers, ddp::Replicated>, train<Numbers, ddp::Zero1>,
                                 train<Numbers, ddp::Zero2>, train<Numbers, ddp::Zero3>};

void run_rank(const common::Corpus& corpus, const Flags& flags, ddp::World& world) {
  constexpr std::array by_precision{by_sharding<ddp::Fp32>, by_sharding<ddp::Bf16>,
                                    by_sharding<ddp::Fp16>};
  // NOLINTNEXTLINE(misc-const-correctness): the call through a pointer writes to it.
  Gpt model{flags.sizes, static_cast<std::uint64_t>(flags.seed),
            static_cast<Precision>(flags.precision)};
  by_precision.at(flags.precision).at(flags.sharding)(model, corpus, flags, world);
}

/// Refuses sizes that would end in the kernel killing a rank.
void require_memory(const Flags& flags) {
  const double machine =
      static_cast<double>(::sysconf(_SC_PHYS_PAGES)) * static_cast<double>(::sysconf(_SC_PAGESIZE));
  // Each rank draws all the weights before they are sharded, so those are whole even under Zero3.
  const std::int64_t weight = static_cast<Precision>(flags.precision) == Precision::fp32 ? 4 : 2;
  const std::array<std::int64_t, 4> whole{16, 2 * weight, weight, weight};
  const double needed =
      flags.sizes.training_bytes(flags.ranks, flags.batch, whole.at(flags.sharding));
  if (needed <= machine) return;
  throw common::UsageError{"these sizes need about " + std::to_string(std::llround(needed / 1e9)) +
                           " GB of memory, and this machine has " +
                           std::to_string(std::llround(machine / 1e9)) + " GB"};
}

int run(common::Arguments arguments) {
  const std::optional<Flags> parsed = parse_flags(arguments);
  if (!parsed) return EXIT_SUCCESS;
  Flags flags = *parsed;
  const common::Corpus corpus{common::locate(flags.data), flags.sizes.context};
  flags.sizes.vocabulary = corpus.vocabulary();
  require_memory(flags);
  std::cout << "training " << flags.sizes.parameters() << " parameters on " << corpus.size()
            << " bytes of text (" << corpus.vocabulary() << " distinct), on " << flags.ranks
            << (flags.ranks == 1 ? " rank\n" : " ranks\n");
  return ddp::launch(flags.ranks, [&](ddp::World& world) { run_rank(corpus, flags, world); });
}

}  // namespace
}  // namespace gpt

int main(int argc, char** argv) { return common::run_program(argc, argv, gpt::run); }

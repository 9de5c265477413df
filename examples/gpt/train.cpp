// Trains a GPT on a text or on token files across processes. Run it with --help for the flags.
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdint>
#include <cstdlib>
#include <functional>
#include <iomanip>
#include <iostream>
#include <memory>
#include <optional>
#include <stdexcept>
#include <string>
#include <vector>

#include <ddp/ddp.hpp>

#include "examples/common/batch.hpp"
#include "examples/common/command_line.hpp"
#include "examples/common/corpus.hpp"
#include "examples/common/dataset.hpp"
#include "examples/common/printable.hpp"
#include "examples/common/progress.hpp"
#include "examples/common/token_files.hpp"
#include "examples/gpt/flags.hpp"
#include "examples/gpt/generate.hpp"
#include "examples/gpt/model.hpp"
#include "examples/gpt/pretrained.hpp"
#include "examples/gpt/recipe.hpp"

namespace gpt {
namespace {

/// The ranks share the windows, and add sums and counts, so no token is padded or counted twice.
double validation_loss(Gpt& model, const common::Dataset& data, const Flags& flags,
                       ddp::World& world) {
  const std::int64_t windows =
      std::min(data.held_out_windows(), (flags.evaluate - 1) / flags.context + 1);
  const ddp::Sampler sampler{world, {.samples = windows, .global_batch = world.size()}};
  ddp::Loss own;
  for (const std::vector<std::int64_t>& ids : sampler.evaluation_pass()) {
    if (ids.empty()) continue;
    const ddp::Loss loss = model.loss(data.held_out_window(ids.front()));
    own.sum += loss.sum;
    own.count += loss.count;
  }
  const double total = world.sum(own.sum);
  return total / world.sum(own.count);
}

void evaluate(Gpt& model, const common::Dataset& data, const Flags& flags, ddp::World& world) {
  const double loss = validation_loss(model, data, flags, world);
  if (!std::isfinite(loss)) throw std::runtime_error{"training has diverged; try a lower --lr"};
  if (world.rank() != 0) return;
  std::cout << "validation loss " << std::fixed << std::setprecision(4) << loss << '\n'
            << std::flush;
  if (flags.sample == 0) return;
  const auto sample = generate(model, data.held_out_window(0).inputs, flags.sample,
                               static_cast<std::uint64_t>(flags.seed));
  std::cout << '\n' << common::printable(data.decode(sample)) << '\n';
}

/// All that a rank has beside its model and trainer.
struct Feed {
  using Fetch = std::function<common::Batch(const std::vector<std::int64_t>&)>;

  Feed(const common::Dataset& data, const Flags& flags, ddp::World& world)
      : heads{flags.sizes.heads},
        sampler{
            world,
            {.samples = data.training_samples(), .global_batch = flags.batch, .seed = flags.seed}},
        loader{sampler, [&data](const auto& ids) { return data.training_batch(ids); }} {}

  void visit_state(ddp::StateVisitor& visit) {
    visit.expect("heads", heads);  // No shape would show that it has changed.
    visit("sampler", sampler);
  }

  std::int64_t heads;
  ddp::Sampler sampler;
  ddp::Loader<Fetch> loader;
};

void announce(const ddp::World& world, const char* event, std::int64_t step) {
  if (world.rank() == 0) std::cout << event << " step " << step << '\n' << std::flush;
}

template <class Numbers, class Sharding>
void train(Gpt& model, const common::Dataset& data, const Flags& flags, ddp::World& world) {
  ddp::Trainer<Gpt, Numbers, Sharding, ddp::ClipNorm, ddp::Cosine> trainer{
      model, world, recipe::optimizer(flags.lr), recipe::clipping, recipe::schedule(flags.steps)};
  Feed feed{data, flags, world};
  std::optional<ddp::Checkpoints> checkpoints;
  if (!flags.checkpoint.empty()) {
    checkpoints.emplace(
        ddp::CheckpointOptions{.directory = flags.checkpoint, .every_steps = flags.save_every},
        trainer, feed);
  }
  if (checkpoints && checkpoints->resume()) {
    announce(world, "resumed from", trainer.steps());
  } else if (!flags.init.empty()) {
    // GPT-2's file also holds its attention masks.
    trainer.import_weights(flags.init,
                           {.prefix = Pretrained{flags.init}.prefix, .allow_unused = true});
  }

  common::Progress progress{flags.steps, std::cout, ::isatty(STDOUT_FILENO) == 1, trainer.steps()};
  while (trainer.steps() < flags.steps) {
    const common::Batch batch = feed.loader.next();
    const ddp::StepReport report =
        trainer.step([&](ddp::Backward& pass) { return model.backward(batch, pass); });
    if (report.updated && world.rank() == 0) progress.show(trainer.steps(), report);
    if (checkpoints && checkpoints->after_step().should_stop)
      return announce(world, "\nsaved and stopped at", trainer.steps());
  }
  if (checkpoints) checkpoints->finish();
  checkpoints.reset();  // From here on a signal simply ends the job.

  if (!flags.export_to.empty())
    trainer.export_weights(flags.export_to,
                           {.metadata = {{"heads", std::to_string(flags.sizes.heads)}}});
  trainer.with_values([&] { evaluate(model, data, flags, world); });
}

template <class Numbers>
constexpr std::array by_sharding{train<Numbers, ddp::Replicated>, train<Numbers, ddp::Zero1>,
                                 train<Numbers, ddp::Zero2>, train<Numbers, ddp::Zero3>};

/// Refuses sizes that would end in the kernel killing a rank.
void require_memory(const Flags& flags, const ddp::World& world) {
  const double machine =
      static_cast<double>(::sysconf(_SC_PHYS_PAGES)) * static_cast<double>(::sysconf(_SC_PAGESIZE));
  // Each rank draws all the weights before they are sharded, so those are whole even under Zero3.
  const std::int64_t weight = static_cast<Precision>(flags.precision) == Precision::fp32 ? 4 : 2;
  const std::array<std::int64_t, 4> whole{16, 2 * weight, weight, weight};
  const double needed = flags.sizes.training_bytes(world.size(), flags.batch, flags.context,
                                                   whole.at(flags.sharding)) *
                        world.local_size() / world.size();
  if (needed <= machine) return;
  throw common::UsageError{"these sizes need about " + std::to_string(std::llround(needed / 1e9)) +
                           " GB of memory, and this machine has " +
                           std::to_string(std::llround(machine / 1e9)) + " GB"};
}

void run_rank(const common::Dataset& data, const Flags& flags, ddp::World& world) {
  require_memory(flags, world);
  if (world.rank() == 0 && world.restarts() == 0) {
    std::cout << "training " << flags.sizes.parameters() << " parameters on " << data.describe()
              << ", on " << world.size() << (world.size() == 1 ? " rank\n" : " ranks\n");
  }
  constexpr std::array by_precision{by_sharding<ddp::Fp32>, by_sharding<ddp::Bf16>,
                                    by_sharding<ddp::Fp16>};
  // NOLINTNEXTLINE(misc-const-correctness): the call through a pointer writes to it.
  Gpt model{flags.sizes, static_cast<std::uint64_t>(flags.seed),
            static_cast<Precision>(flags.precision)};
  by_precision.at(flags.precision).at(flags.sharding)(model, data, flags, world);
}

std::unique_ptr<const common::Dataset> open_data(const Flags& flags) {
  if (!flags.tokens.empty())
    return std::make_unique<common::TokenFiles>(flags.tokens, flags.held_out, flags.context,
                                                flags.sizes.vocabulary);
  auto text = std::make_unique<common::Corpus>(common::locate(flags.data), flags.context);
  if (!flags.init.empty() && text->vocabulary() != flags.sizes.vocabulary) {
    throw common::UsageError{"the weights of --init are for " +
                             std::to_string(flags.sizes.vocabulary) + " tokens, and do not fit " +
                             text->describe() + "; see --tokens"};
  }
  return text;
}

int run(common::Arguments arguments) {
  const std::optional<Flags> parsed = parse_flags(arguments);
  if (!parsed) return EXIT_SUCCESS;
  Flags flags = *parsed;
  const std::unique_ptr<const common::Dataset> data = open_data(flags);
  flags.sizes.vocabulary = data->vocabulary();
  return ddp::launch({.ranks = flags.ranks, .max_restarts = flags.max_restarts},
                     [&](ddp::World& world) { run_rank(*data, flags, world); });
}

}  // namespace
}  // namespace gpt

int main(int argc, char** argv) { return common::run_program(argc, argv, gpt::run); }

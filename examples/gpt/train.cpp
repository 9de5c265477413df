// Trains a GPT on a text or on token files across processes. Run it with --help for the flags.
#include <unistd.h>

#include <algorithm>
#include <array>
#include <chrono>
#include <cmath>
#include <cstdint>
#include <cstdlib>
#include <functional>
#include <iostream>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include <ddp/ddp.hpp>

#include "examples/common/batch.hpp"
#include "examples/common/command_line.hpp"
#include "examples/common/corpus.hpp"
#include "examples/common/dataset.hpp"
#include "examples/common/token_files.hpp"
#include "examples/gpt/evaluate.hpp"
#include "examples/gpt/flags.hpp"
#include "examples/gpt/model.hpp"
#include "examples/gpt/monitors.hpp"
#include "examples/gpt/pretrained.hpp"
#include "examples/gpt/recipe.hpp"

namespace gpt {
namespace {

/// All that a rank has beside its model and trainer.
struct Feed {
  using Batches = std::vector<common::Batch>;
  using Fetch = std::function<Batches(const std::vector<std::int64_t>&, const ddp::BatchContext&)>;

  Feed(const common::Dataset& data, const Flags& flags, ddp::World& world)
      : heads{flags.sizes.heads},
        sampler{world,
                {.samples = data.training_samples(),
                 .global_batch = flags.batch,
                 .seed = flags.seed,
                 .micro_batch = std::max<std::int64_t>(flags.micro_batch, 1)}},
        loader{sampler, [&](const auto& ids, const ddp::BatchContext& context) {
                 if (flags.micro_batch == 0) return Batches{data.training_batch(ids)};
                 Batches batches;
                 for (const ddp::MicroBatch& piece : context.micro_batches())
                   batches.push_back(data.training_batch(piece.ids));
                 return batches;
               }} {}

  void visit_state(ddp::StateVisitor& visit) {
    visit.expect("heads", heads);  // No shape would show that it has changed.
    visit("sampler", sampler);
    if (controller) visit("controller", *controller);
  }

  std::int64_t heads;
  ddp::Sampler sampler;
  ddp::Loader<Fetch> loader;
  std::optional<ddp::BatchController> controller;
};

void announce(const ddp::World& world, const char* event, std::int64_t step) {
  if (world.rank() == 0) std::cout << event << " step " << step << '\n' << std::flush;
}

/// A rank may have no micro-batch. Its last one overlaps with the reduction.
ddp::StepReport step(auto& trainer, Gpt& model, const Feed::Batches& batches) {
  if (batches.empty()) return trainer.step();
  auto next = batches.begin();
  const auto closure = [&](ddp::Backward& pass) { return model.backward(*next++, pass); };
  while (next + 1 != batches.end()) trainer.accumulate(closure);
  return trainer.step(closure);
}

template <class... Policies>
void train(Gpt& model, const common::Dataset& data, const Flags& flags, ddp::World& world) {
  ddp::Trainer<Gpt, Policies..., ddp::ClipNorm, ddp::Cosine, ddp::TunedBuckets, Monitors> trainer{
      model,
      world,
      recipe::optimizer(flags.lr),
      recipe::clipping,
      recipe::schedule(flags.steps),
      ddp::TunedBuckets{.steps = flags.tune_buckets ? 5 : 0, .log = &std::cerr},
      Monitors{world, flags}};
  auto& monitors = trainer.template observer<Monitors>();
  Feed feed{data, flags, world};
  if (flags.max_batch > 0) {
    feed.controller.emplace(feed.sampler, trainer.optimizer(), *monitors.noise(),
                            ddp::BatchControllerOptions{.max_batch = flags.max_batch});
  }
  std::optional<ddp::LiveState> live;
  std::optional<ddp::Checkpoints> checkpoints;
  if (flags.checkpoint.empty()) {
    live.emplace(trainer, feed);
  } else {
    checkpoints.emplace(
        ddp::CheckpointOptions{.directory = flags.checkpoint, .every_steps = flags.save_every},
        trainer, feed);
  }
  if (live ? live->was_restored() : checkpoints->resume()) {
    announce(world, "resumed from", trainer.steps());
  } else if (!flags.init.empty()) {
    // GPT-2's file also holds its attention masks.
    trainer.import_weights(flags.init,
                           {.prefix = Pretrained{flags.init}.prefix, .allow_unused = true});
  }

  while (trainer.steps() < flags.steps) {
    const ddp::StepReport report = step(trainer, model, feed.loader.next());
    if (feed.controller && feed.controller->after_step(report) && world.rank() == 0)
      std::cerr << "the batch grows to " << feed.sampler.global_batch() << " sequences\n";
    if (checkpoints && checkpoints->after_step().should_stop)
      return announce(world, "\nsaved and stopped at", trainer.steps());
  }
  if (checkpoints) checkpoints->finish();
  checkpoints.reset();  // From here on a signal simply ends the job.

  if (!flags.export_to.empty())
    trainer.export_weights(flags.export_to,
                           {.metadata = {{"heads", std::to_string(flags.sizes.heads)}}});
  const double loss = trainer.with_values([&] { return evaluate(model, data, flags, world); });
  monitors.log(trainer.steps(), "validation_loss", loss);
}

template <class... Policies>
constexpr std::array by_sharding{train<Policies..., ddp::Replicated>,
                                 train<Policies..., ddp::Zero1>, train<Policies..., ddp::Zero2>,
                                 train<Policies..., ddp::Zero3>};

template <class Summation>
constexpr std::array by_precision{by_sharding<Summation, ddp::Fp32>,
                                  by_sharding<Summation, ddp::Bf16>,
                                  by_sharding<Summation, ddp::Fp16>};

/// Refuses sizes that would end in the kernel killing a rank.
void require_memory(const Flags& flags, const ddp::World& world) {
  const double machine =
      static_cast<double>(::sysconf(_SC_PHYS_PAGES)) * static_cast<double>(::sysconf(_SC_PAGESIZE));
  // Each rank draws all the weights before they are sharded, so those are whole even under Zero3.
  const std::int64_t weight = static_cast<Precision>(flags.precision) == Precision::fp32 ? 4 : 2;
  const std::array<std::int64_t, 4> whole{16, 2 * weight, weight, weight};
  const std::int64_t batch = std::max(flags.batch, flags.max_batch);
  const std::int64_t at_once =
      flags.micro_batch == 0 ? batch : std::min(batch, flags.micro_batch * world.size());
  const std::int64_t integers = flags.reproducible && flags.sharding < 2 ? 8 : 0;
  const double needed = flags.sizes.training_bytes(world.size(), at_once, flags.context,
                                                   whole.at(flags.sharding) + integers) *
                        world.local_size() / world.size();
  if (needed <= machine) return;
  throw common::UsageError{"these sizes need about " + std::to_string(std::llround(needed / 1e9)) +
                           " GB of memory, and this machine has " +
                           std::to_string(std::llround(machine / 1e9)) + " GB"};
}

void run_rank(const common::Dataset& data, const Flags& flags, ddp::World& world) {
  require_memory(flags, world);
  if (world.rank() == 0 && world.restarts() == 0 && world.generation() == 0) {
    std::cout << "training " << flags.sizes.parameters() << " parameters on " << data.describe()
              << ", on " << world.size() << (world.size() == 1 ? " rank\n" : " ranks\n");
  }
  const auto& trainers =
      flags.reproducible ? by_precision<ddp::Reproducible> : by_precision<ddp::Fastest>;
  // NOLINTNEXTLINE(misc-const-correctness): the call through a pointer writes to it.
  Gpt model{flags.sizes, static_cast<std::uint64_t>(flags.seed),
            static_cast<Precision>(flags.precision)};
  trainers.at(flags.precision).at(flags.sharding)(model, data, flags, world);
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
  return ddp::launch({.ranks = flags.ranks,
                      .timeout = std::chrono::duration<double>{flags.timeout},
                      .max_restarts = flags.max_restarts,
                      .min_ranks = flags.min_ranks,
                      .replacements = flags.replacements},
                     [&](ddp::World& world) { run_rank(*data, flags, world); });
}

}  // namespace
}  // namespace gpt

int main(int argc, char** argv) { return common::run_program(argc, argv, gpt::run); }

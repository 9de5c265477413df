/// The GPT and the Llama share this training loop and evaluation.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <iostream>
#include <optional>
#include <vector>

#include <ddp/ddp.hpp>

#include "examples/common/batch.hpp"
#include "examples/common/dataset.hpp"
#include "examples/common/training_flags.hpp"

namespace common {

/// Fetches this rank's micro-batches ahead of each step.
struct Batches {
  using Step = std::vector<Batch>;
  using Fetch = std::function<Step(const std::vector<std::int64_t>&, const ddp::BatchContext&)>;

  /// The arguments must outlive this object. On a mesh, `world` is the data group.
  Batches(const Dataset& data, const TrainingFlags& flags, ddp::World& world);

  ddp::Sampler sampler;
  ddp::Loader<Fetch> loader;
};

/// The schedule that `--schedule` has chosen.
struct Schedule {
  using Role = ddp::role::Pipelining;

  explicit Schedule(const TrainingFlags& flags);

  std::vector<ddp::PipelineAction> (*actions)(const ddp::PipelineContext&);
};

/// Runs `forward(batch, pass)` and its backward function on each micro-batch and each of this
/// rank's stages, and updates the model. All ranks must call it, even those without a micro-batch.
ddp::StepReport step(auto& trainer, const Batches::Step& batches, const auto& forward) {
  return trainer.step(batches.size(), [&](ddp::Forward& pass) {
    return forward(batches[static_cast<std::size_t>(pass.micro_batch())], pass);
  });
}

/// A forward function without a backward pass, and a trainer's `evaluate` for one.
using Forward = std::function<void(ddp::Forward&)>;
using Evaluate = std::function<ddp::Loss(std::size_t micro_batches, const Forward&)>;

Evaluate evaluator_of(auto& trainer) {
  return
      [&](std::size_t count, const Forward& forward) { return trainer.evaluate(count, forward); };
}

/// Calls `take_step` until the trainer has made `--steps` updates. All ranks must call it. The
/// trainer and `extras` resume from a checkpoint or from the survivors of an elastic job if they
/// can, and otherwise `start` is called first. Returns false if a signal has stopped the run early.
bool run_steps(auto& trainer, const TrainingFlags& flags, const ddp::World& world,
               const std::function<void()>& start, const std::function<void()>& take_step,
               auto&... extras) {
  const auto announce = [&](const char* event) {
    if (world.rank() == 0) std::cout << event << " step " << trainer.steps() << '\n' << std::flush;
  };
  std::optional<ddp::LiveState> live;
  std::optional<ddp::Checkpoints> checkpoints;
  if (flags.checkpoint.empty()) {
    live.emplace(trainer, extras...);
  } else {
    checkpoints.emplace(
        ddp::CheckpointOptions{.directory = flags.checkpoint, .every_steps = flags.save_every},
        trainer, extras...);
  }
  const bool has_resumed = live ? live->was_restored() : checkpoints->resume();
  has_resumed ? announce("resumed from") : start();

  while (trainer.steps() < flags.steps) {
    take_step();
    if (checkpoints && checkpoints->after_step().should_stop) {
      announce("\nsaved and stopped at");
      return false;
    }
  }
  if (checkpoints) checkpoints->finish();
  return true;
}

/// Collective. Prints and returns the mean loss of the held-out tokens, none of which is padded or
/// counted twice. `forward` gets up to `at_once` windows in a batch. Throws if it is not finite.
double report_validation_loss(const Dataset& data, const TrainingFlags& flags,
                              const ddp::Mesh& mesh, std::int64_t at_once, const Evaluate& evaluate,
                              const std::function<void(const Batch&, ddp::Forward&)>& forward);

/// A run exits with this status after it has saved and stopped on a signal, so that `train && next`
/// stops too. It is `EX_TEMPFAIL` from `<sysexits.h>`, which asks the caller to retry.
inline constexpr int stopped_early = 75;

/// Runs `train` on each rank, and returns the program's status. `train` returns false if it has
/// stopped early.
int launch(const TrainingFlags& flags, const std::function<bool(ddp::World&)>& train);

/// Throws if the job needs so much memory that the kernel would kill a rank. `bytes` is the total
/// over all ranks.
void require_memory(double bytes, const ddp::World& world);

}  // namespace common

#include "examples/common/training.hpp"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <iomanip>
#include <iostream>
#include <new>
#include <span>
#include <stdexcept>
#include <string>
#include <vector>

#include "examples/common/program.hpp"
#include "examples/policies/gpipe.hpp"

namespace common {
namespace {

/// Joins windows into batches. Only the very last window can be short, and it gets its own batch.
std::vector<Batch> held_out_batches(const Dataset& data, std::span<const std::int64_t> windows,
                                    std::int64_t at_once) {
  std::vector<Batch> batches;
  for (const std::int64_t number : windows) {
    const Batch window = data.held_out_window(number);
    if (batches.empty() || batches.back().length != window.length ||
        std::ssize(batches.back().inputs) == at_once * window.length)
      batches.push_back({.length = window.length});
    Batch& batch = batches.back();
    batch.inputs.insert(batch.inputs.end(), window.inputs.begin(), window.inputs.end());
    batch.targets.insert(batch.targets.end(), window.targets.begin(), window.targets.end());
  }
  return batches;
}

}  // namespace

Batches::Batches(const Dataset& data, const TrainingFlags& flags, ddp::World& world)
    : sampler{world,
              {.samples = data.training_samples(),
               .global_batch = flags.batch,
               .seed = flags.seed,
               .shuffle = flags.shuffle,
               .micro_batch = std::max<std::int64_t>(flags.micro_batch_on(world.size()), 1)}},
      loader{sampler, [&](const auto& ids, const ddp::BatchContext& context) {
               if (flags.micro_batch_on(world.size()) == 0 && !ids.empty())
                 return Step{data.training_batch(ids)};
               Step batches;
               for (const ddp::MicroBatch& piece : context.micro_batches())
                 batches.push_back(data.training_batch(piece.ids));
               return batches;
             }} {}

Schedule::Schedule(const TrainingFlags& flags)
    : actions{std::array{ddp::OneForwardOneBackward::actions, ddp::OneForwardOneBackward::actions,
                         ddp::ZeroBubble::actions, GPipe::actions}
                  .at(flags.schedule)} {}

double report_validation_loss(const Dataset& data, const TrainingFlags& flags,
                              const ddp::Mesh& mesh, std::int64_t at_once, const Evaluate& evaluate,
                              const std::function<void(const Batch&, ddp::Forward&)>& forward) {
  std::int64_t windows = data.held_out_windows();
  if (flags.evaluate > 0) windows = std::min(windows, (flags.evaluate - 1) / flags.context + 1);
  constexpr std::int64_t batches_in_memory = 256;
  const ddp::Sampler sampler{
      mesh.data(),
      {.samples = windows, .global_batch = batches_in_memory * at_once * mesh.data().size()}};
  ddp::Loss total;
  for (const std::vector<std::int64_t>& ids : sampler.evaluation_pass()) {
    const std::vector<Batch> batches = held_out_batches(data, ids, at_once);
    const ddp::Loss part = evaluate(batches.size(), [&](ddp::Forward& pass) {
      forward(batches[static_cast<std::size_t>(pass.micro_batch())], pass);
    });
    total.sum += part.sum;
    total.count += part.count;
  }
  const double loss = total.sum / total.count;
  if (!std::isfinite(loss)) throw std::runtime_error{"training has diverged; try a lower --lr"};
  if (mesh.world().rank() == 0)
    std::cout << "validation loss " << std::fixed << std::setprecision(4) << loss << '\n';
  return loss;
}

int launch(const TrainingFlags& flags, const std::function<bool(ddp::World&)>& train) {
  // A nonzero exit status from a rank would fail the job, so forked ranks report an early stop
  // through a flag in shared memory.
  void* shared = ::mmap(nullptr, sizeof(std::atomic<bool>), PROT_READ | PROT_WRITE,
                        MAP_SHARED | MAP_ANONYMOUS, -1, 0);
  if (shared == MAP_FAILED) throw std::bad_alloc{};
  auto& has_stopped = *new (shared) std::atomic<bool>{false};
  const int status =
      ddp::launch(flags.launch_options(), [&](ddp::World& world) { has_stopped = !train(world); });
  return status == 0 && has_stopped ? stopped_early : status;
}

void require_memory(double bytes, const ddp::World& world) {
  const double machine =
      static_cast<double>(::sysconf(_SC_PHYS_PAGES)) * static_cast<double>(::sysconf(_SC_PAGESIZE));
  const double needed = bytes * world.local_size() / world.size();
  if (needed <= machine) return;
  throw UsageError{"these sizes need about " + std::to_string(std::llround(needed / 1e9)) +
                   " GB of memory, and this machine has " +
                   std::to_string(std::llround(machine / 1e9)) + " GB"};
}

}  // namespace common

#include "examples/common/training.hpp"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cmath>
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

namespace common {
namespace {

/// Joins windows into batches. Only the very last window can be short, and it gets its own batch.
std::vector<Batch> held_out_batches(const Dataset& data, std::span<const std::int64_t> windows) {
  std::vector<Batch> batches;
  for (const std::int64_t number : windows) {
    const Batch window = data.held_out_window(number);
    if (batches.empty() || batches.back().length != window.length)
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
               .micro_batch = std::max<std::int64_t>(flags.micro_batch, 1)}},
      loader{sampler, [&](const auto& ids, const ddp::BatchContext& context) {
               if (flags.micro_batch == 0 && !ids.empty()) return Step{data.training_batch(ids)};
               Step batches;
               for (const ddp::MicroBatch& piece : context.micro_batches())
                 batches.push_back(data.training_batch(piece.ids));
               return batches;
             }} {}

ddp::Loss held_out_loss(const Dataset& data, const TrainingFlags& flags, const ddp::World& world,
                        std::int64_t at_once,
                        const std::function<ddp::Loss(const Batch&)>& loss_of) {
  std::int64_t windows = data.held_out_windows();
  if (flags.evaluate > 0) windows = std::min(windows, (flags.evaluate - 1) / flags.context + 1);
  const ddp::Sampler sampler{world, {.samples = windows, .global_batch = at_once * world.size()}};
  ddp::Loss own;
  for (const std::vector<std::int64_t>& ids : sampler.evaluation_pass()) {
    for (const Batch& batch : held_out_batches(data, ids)) {
      const ddp::Loss loss = loss_of(batch);
      own.sum += loss.sum;
      own.count += loss.count;
    }
  }
  return own;
}

double report_validation_loss(const ddp::Loss& own, const ddp::Mesh& mesh) {
  ddp::World& world = mesh.data();
  const double total = world.sum(own.sum);
  const double loss = total / world.sum(own.count);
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

#pragma once

#include <algorithm>
#include <array>
#include <chrono>
#include <cmath>
#include <cstdint>
#include <optional>
#include <string_view>

#include "ddp/count.hpp"
#include "ddp/detail/numeric.hpp"
#include "ddp/error.hpp"
#include "ddp/policy/buckets.hpp"

namespace ddp::scaling {

/// The sharding policies, as values.
enum class Stage : std::uint8_t { replicated, zero1, zero2, zero3 };

inline constexpr std::array stages{Stage::replicated, Stage::zero1, Stage::zero2, Stage::zero3};

/// The schedules of a pipeline, as values.
enum class Pipelining : std::uint8_t { one_forward_one_backward, zero_bubble };

/// The memory that one parameter takes.
struct BytesPerParameter {
  double value = 2;
  double gradient = 2;
  /// This includes the master weights.
  double optimizer = 12;
};

inline constexpr BytesPerParameter adam_16_bit{2, 2, 12};
inline constexpr BytesPerParameter adam_32_bit{4, 4, 8};

/// A training job, on any number of ranks. Each rank's share of the batch stays the same.
struct Job {
  FractionalCount parameters = 0;
  BytesPerParameter bytes{};
  Stage stage = Stage::replicated;

  /// The tokens in one rank's micro-batch. Each token costs 6 FLOPs per parameter, as in a dense
  /// model.
  FractionalCount tokens = 8192;
  Count micro_batches = 1;
  /// This is the model FLOPs utilization (MFU) of the passes. Llama 3 reports 38% to 43%.
  double utilization = 0.4;

  SizedBuckets buckets{};
  /// How many tensors of equal size there are. With 0, buckets can be cut anywhere.
  Count tensors = 0;

  /// Measured times replace the estimates. They are for one micro-batch, and an unsharded update.
  std::optional<std::chrono::duration<double>> forward{};
  std::optional<std::chrono::duration<double>> backward{};
  std::optional<std::chrono::duration<double>> update{};
  /// The ranks over which each layer is split. They share one micro-batch of `tokens`, and each
  /// does its share of the measured times.
  Count tensor = 1;
  /// A transformer's blocks and the width of its activations, which only a split job and
  /// the memory of the activations need.
  Count layers = 0;
  Count width = 0;
  /// The ranks over which the stages are spread. Each micro-batch passes through all of them.
  Count pipeline = 1;
  /// The number of stages, which is a multiple of `pipeline`. 0 means one for each of those ranks.
  Count stages = 0;
  Pipelining schedule = Pipelining::one_forward_one_backward;
  /// How many of the parameters both the first and the last stage hold.
  FractionalCount tied = 0;
  /// The values that a layer keeps for its backward pass, for each token and each unit of `width`.
  /// A transformer that keeps no attention scores has 17, and a layer that is recomputed has 1.
  double activations = 17;
};

}  // namespace ddp::scaling

namespace ddp::detail {

inline void require_above_zero(std::string_view figure, double value) {
  if (!is_finite(value) || value <= 0)
    throw_error("a plan's ", figure, " must be above 0, not ", value);
}

inline void require_at_least_zero(std::string_view figure, double value) {
  if (!is_non_negative(value)) throw_error("a plan's ", figure, " must be at least 0, not ", value);
}

/// The time to simulate a pipeline grows with the square of its stages.
inline constexpr std::int64_t most_planned_stages = 512;

inline std::int64_t stages_of(const scaling::Job& job) {
  return job.stages > 0 ? job.stages : job.pipeline;
}

/// Returns whether the trainer accepts the job's stage of ZeRO.
inline bool can_shard(const scaling::Job& job) {
  return job.stage != scaling::Stage::zero3 || stages_of(job) == 1;
}

/// Returns the share of the layers that the largest stage has. The planner gives it to all stages.
inline double stage_share(const scaling::Job& job) {
  if (stages_of(job) == 1) return 1;
  const auto layers = static_cast<double>(job.layers);
  return std::ceil(layers / static_cast<double>(stages_of(job))) / layers;
}

inline double stages_per_rank(const scaling::Job& job) {
  return static_cast<double>(stages_of(job)) / static_cast<double>(job.pipeline);
}

/// Returns the parameters of the first rank, which no other rank exceeds.
inline double parameters_per_rank(const scaling::Job& job) {
  double share = stage_share(job) * stages_per_rank(job);
  if (const std::int64_t stages = stages_of(job); stages > 1) {
    // Only this many stages have one layer more than the others.
    const std::int64_t larger = job.layers % stages;
    const std::int64_t layers = job.layers / stages * (stages / job.pipeline) + larger;
    share = std::min(share, static_cast<double>(layers) / static_cast<double>(job.layers));
  }
  return ((job.parameters - job.tied) * share + job.tied) / static_cast<double>(job.tensor);
}

inline std::int64_t replicas_of(const scaling::Job& job, std::int64_t ranks) {
  return ranks / job.tensor / job.pipeline;
}

inline void require_transformer(const scaling::Job& job) {
  require_above_zero("layers", static_cast<double>(job.layers));
  require_above_zero("width", static_cast<double>(job.width));
}

inline void require_plannable_mesh(const scaling::Job& job, std::int64_t ranks) {
  require_above_zero("tensor ranks", static_cast<double>(job.tensor));
  require_above_zero("pipeline ranks", static_cast<double>(job.pipeline));
  require_at_least_zero("stages", static_cast<double>(job.stages));
  const std::int64_t stages = stages_of(job);
  if (job.tensor == 1 && job.pipeline == 1 && stages == 1) return;
  require_transformer(job);
  if (stages % job.pipeline != 0)
    throw_error("a plan's stages (", stages, ") must be a multiple of its pipeline ranks (",
                job.pipeline, ")");
  if (stages > job.layers)
    throw_error("a plan's stages (", stages, ") cannot exceed its layers (", job.layers, ")");
  if (stages > most_planned_stages)
    throw_error("a plan has at most ", most_planned_stages, " stages, not ", stages);
  if (ranks % job.tensor != 0 || ranks / job.tensor % job.pipeline != 0)
    throw_error("a plan's ranks (", ranks, ") must be a multiple of its tensor ranks (", job.tensor,
                ") times its pipeline ranks (", job.pipeline, ")");
  if (!can_shard(job)) throw_error("Zero3 does not work with a pipeline of several stages");
}

inline void require_plannable(const scaling::Job& job, std::int64_t ranks) {
  require_above_zero("ranks", static_cast<double>(ranks));
  require_above_zero("parameters", job.parameters);
  require_above_zero("bytes for a value", job.bytes.value);
  require_above_zero("bytes for a gradient", job.bytes.gradient);
  require_at_least_zero("bytes for the optimizer", job.bytes.optimizer);
  require_above_zero("tokens", job.tokens);
  require_above_zero("micro-batches", static_cast<double>(job.micro_batches));
  require_above_zero("utilization", job.utilization);
  require_above_zero("bucket size", static_cast<double>(job.buckets.bytes.value_or(1)));
  require_above_zero("first bucket's size", static_cast<double>(job.buckets.first_bytes));
  require_at_least_zero("tensors", static_cast<double>(job.tensors));
  for (const auto& time : {job.forward, job.backward, job.update})
    require_at_least_zero("measured time", time ? time->count() : 0);
  require_at_least_zero("activations", job.activations);
  require_at_least_zero("tied parameters", job.tied);
  if (job.tied > job.parameters)
    throw_error("a plan's tied parameters cannot exceed its parameters");
  require_plannable_mesh(job, ranks);
}

}  // namespace ddp::detail

namespace ddp::scaling {

/// Returns the bytes of a rank's values, gradients and optimizer state, as in ZeRO
/// (arXiv:1910.02054). Micro-batches of 16-bit gradients add a `float` sum. Activations and buckets
/// in flight are left out. In a pipeline this is the first rank, which no other exceeds.
[[nodiscard]] inline double state_bytes(const Job& job, Count ranks) {
  detail::require_plannable(job, ranks);
  const auto share = [&](Stage sharded_from) {
    return job.stage >= sharded_from ? 1 / static_cast<double>(detail::replicas_of(job, ranks)) : 1;
  };
  const double sum = job.micro_batches > 1 && job.bytes.gradient < 4 ? 4 : 0;
  return detail::parameters_per_rank(job) *
         (job.bytes.optimizer * share(Stage::zero1) +
          (job.bytes.gradient + sum) * share(Stage::zero2) + job.bytes.value * share(Stage::zero3));
}

/// Returns the lowest stage whose state fits in `memory` bytes, whatever the job's own stage is.
[[nodiscard]] inline std::optional<Stage> lowest_fitting_stage(Job job, Count ranks,
                                                               double memory) {
  for (const Stage stage : stages) {
    job.stage = stage;
    if (detail::can_shard(job) && state_bytes(job, ranks) <= memory) return stage;
  }
  return std::nullopt;
}

}  // namespace ddp::scaling

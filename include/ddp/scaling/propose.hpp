#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <limits>
#include <optional>
#include <vector>

#include "ddp/count.hpp"
#include "ddp/detail/text.hpp"
#include "ddp/error.hpp"
#include "ddp/scaling/activations.hpp"
#include "ddp/scaling/hardware.hpp"
#include "ddp/scaling/job.hpp"
#include "ddp/scaling/step_time.hpp"
#include "ddp/world/mesh.hpp"

namespace ddp {
namespace scaling {

/// A way to run a job on a cluster.
struct Proposal {
  /// The job, with its `tensor`, `pipeline`, `stages`, `micro_batches` and `stage` filled in.
  Job job{};
  /// The number of data-parallel replicas.
  Count data = 1;
  /// The bytes of state and activations on the rank that has the most.
  double memory = 0;
  Prediction time{};

  /// Returns the options with which to build the `Mesh`.
  [[nodiscard]] MeshOptions mesh() const { return {job.tensor, job.pipeline, job.stages}; }
};

}  // namespace scaling

namespace detail {

/// Returns the meshes to try, with the smaller splits first. A tensor group stays within a node.
inline std::vector<MeshOptions> meshes_for(std::int64_t layers, std::int64_t ranks,
                                           std::int64_t ranks_per_node) {
  constexpr std::int64_t most_stages_per_rank = 4;
  const std::int64_t node = std::min(ranks, ranks_per_node);
  std::vector<MeshOptions> meshes;
  for (std::int64_t pipeline = 1; pipeline <= std::min(layers, most_planned_stages); ++pipeline) {
    const std::int64_t most_stages =
        std::min({layers, most_planned_stages, pipeline > 1 ? most_stages_per_rank * pipeline : 1});
    for (std::int64_t tensor = 1; tensor <= node; ++tensor) {
      if (node % tensor != 0 || ranks % (tensor * pipeline) != 0) continue;
      for (std::int64_t stages = pipeline; stages <= most_stages; stages += pipeline)
        meshes.push_back({tensor, pipeline, stages});
    }
  }
  return meshes;
}

/// Returns the job on a mesh, where the replicas share `micro_batches` as evenly as they can.
inline scaling::Job on_mesh(scaling::Job job, const MeshOptions& mesh, std::int64_t ranks,
                            double micro_batches) {
  job.tensor = mesh.tensor;
  job.pipeline = mesh.pipeline;
  job.stages = mesh.stages;
  job.micro_batches =
      std::llround(std::ceil(micro_batches / static_cast<double>(replicas_of(job, ranks))));
  return job;
}

}  // namespace detail

namespace scaling {

/// Returns the fastest way to train on `batch` tokens in each step, among those whose state and
/// activations fit in a GPU's memory. It chooses the mesh, the number of micro-batches and the
/// stage of ZeRO, and keeps the job's other fields. Throws if nothing fits.
[[nodiscard]] inline Proposal propose(Job job, const Cluster& cluster, Count ranks,
                                      FractionalCount batch) {
  job = detail::on_mesh(job, {}, 1, 1);
  detail::require_plannable(job, ranks);
  detail::require_transformer(job);
  detail::require_plannable(cluster);
  detail::require_above_zero("memory", cluster.gpu.memory);
  const double micro_batches = std::ceil(batch / job.tokens);
  if (!detail::is_finite(micro_batches) || batch < job.tokens || micro_batches > 1e12) {
    detail::throw_error("a plan's batch (", double{batch},
                        " tokens) must hold 1 to 1e12 micro-batches (of ", double{job.tokens},
                        " tokens)");
  }

  std::optional<Proposal> best;
  double least_memory = std::numeric_limits<double>::max();
  for (const MeshOptions& mesh :
       detail::meshes_for(job.layers, ranks, cluster.network.ranks_per_node)) {
    job = detail::on_mesh(job, mesh, ranks, micro_batches);
    for (const Stage stage : stages) {
      job.stage = stage;
      if (!detail::can_shard(job)) continue;
      const double memory = state_bytes(job, ranks) + activation_bytes(job);
      least_memory = std::min(least_memory, memory);
      if (memory > cluster.gpu.memory) continue;
      const Prediction time = predict(job, cluster, ranks);
      // The simpler of two ways wins if only rounding tells them apart.
      if (!best || time.step() < best->time.step() * (1 - 1e-9))
        best = Proposal{job, detail::replicas_of(job, ranks), memory, time};
    }
  }
  if (best) return *best;
  detail::throw_error("no mesh of ", ranks, " ranks fits in ", cluster.gpu.memory / 1e9,
                      " GB a rank; the smallest needs ", detail::Decimals{least_memory / 1e9, 1},
                      " GB. Use more ranks, smaller micro-batches or recomputation");
}

}  // namespace scaling
}  // namespace ddp

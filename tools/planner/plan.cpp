#include "tools/planner/plan.hpp"

#include <array>
#include <cstddef>
#include <cstdint>
#include <set>
#include <string_view>
#include <utility>

#include <ddp/scaling/activations.hpp>
#include <ddp/scaling/job.hpp>

namespace planner {
namespace {

namespace scaling = ddp::scaling;

Point point_at(const Request& request, std::int64_t ranks, scaling::Stage highest) {
  scaling::Job job = request.job;
  const double memory = request.cluster.gpu.memory;
  if (!request.is_stage_chosen)
    job.stage = lowest_fitting_stage(job, ranks, memory).value_or(highest);
  const double state = state_bytes(job, ranks);
  const scaling::Prediction prediction = predict(job, request.cluster, ranks);
  const std::int64_t replicas = ddp::detail::replicas_of(job, ranks);
  double tokens = job.tokens * static_cast<double>(job.micro_batches * replicas);
  if (request.batch && ranks == request.ranks)
    tokens = *request.batch;  // Some replicas may have less.
  return {ranks, job.stage, state, state <= memory, prediction, tokens / prediction.step().count()};
}

}  // namespace

Plan::Plan(Request asked) : request{std::move(asked)} {
  if (request.batch) {
    proposal = propose(request.job, request.cluster, request.ranks, *request.batch);
    request.job = proposal->job;
    request.is_stage_chosen = true;
  }
  lowest_stage = lowest_fitting_stage(request.job, request.ranks, request.cluster.gpu.memory);
  for (scaling::Job job = request.job; const scaling::Stage stage : scaling::stages) {
    job.stage = stage;
    if (ddp::detail::can_shard(job))
      state_bytes.emplace_back(stage, scaling::state_bytes(job, request.ranks));
  }
  if (request.job.layers > 0 && request.job.width > 0) {
    for (std::int64_t rank = 0; rank < request.job.pipeline; ++rank)
      activation_bytes.push_back(scaling::activation_bytes(request.job, rank));
  }
  std::set<std::int64_t> sizes{request.ranks};
  for (std::int64_t ranks = request.job.tensor * request.job.pipeline; ranks <= 4096; ranks *= 2)
    sizes.insert(ranks);
  for (const std::int64_t ranks : sizes)
    curve.push_back(point_at(request, ranks, state_bytes.back().first));
}

std::string_view name_of(scaling::Stage stage) {
  constexpr std::array names{"Replicated", "Zero1", "Zero2", "Zero3"};
  return names.at(static_cast<std::size_t>(stage));
}

}  // namespace planner

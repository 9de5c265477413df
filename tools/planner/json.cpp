#include <string>

#include <ddp/detail/json.hpp>
#include <ddp/detail/text.hpp>

#include "tools/planner/plan.hpp"

namespace planner {
namespace {

namespace scaling = ddp::scaling;
using ddp::detail::concat;
using ddp::detail::JsonNumber;
using ddp::detail::JsonString;

std::string object_of(const scaling::Gpu& gpu) {
  return concat(R"({"memory":)", gpu.memory, R"(,"memory_bandwidth":)", gpu.memory_bandwidth,
                R"(,"flops":)", gpu.flops, R"(,"source":)", JsonString{gpu.source}, "}");
}

std::string object_of(const scaling::Link& link) {
  return concat(R"({"latency":)", link.latency.count(), R"(,"bandwidth":)", link.bandwidth,
                R"(,"source":)", JsonString{link.source}, "}");
}

std::string object_of(const scaling::Network& network) {
  return concat(R"({"ranks_per_node":)", network.ranks_per_node, R"(,"collectives":)",
                JsonString{network.collectives == scaling::Collectives::nccl ? "nccl" : "host"},
                R"(,"within":)", object_of(network.within), R"(,"between":)",
                object_of(network.between), "}");
}

std::string object_of(const Point& point) {
  const scaling::Prediction& time = point.prediction;
  return concat(R"({"ranks":)", point.ranks, R"(,"sharding":)", JsonString{name_of(point.stage)},
                R"(,"state_bytes":)", point.state_bytes, R"(,"fits":)",
                point.fits ? "true" : "false", R"(,"step":)", time.step().count(), R"(,"compute":)",
                time.compute.count(), R"(,"update":)", time.update.count(), R"(,"exposed":)",
                time.exposed.count(), R"(,"bubble":)", time.bubble.count(), R"(,"efficiency":)",
                time.efficiency(), R"(,"tokens_per_second":)", JsonNumber{point.tokens_per_second},
                "}");
}

std::string object_of(const scaling::Proposal& proposal) {
  return concat(R"({"data":)", proposal.data, R"(,"micro_batches":)", proposal.job.micro_batches,
                R"(,"sharding":)", JsonString{name_of(proposal.job.stage)}, R"(,"memory":)",
                proposal.memory, R"(,"step":)", proposal.time.step().count(), "}");
}

}  // namespace

std::string as_json(const Plan& plan) {
  const Request& request = plan.request;
  std::string states;
  for (const auto& [stage, bytes] : plan.state_bytes)
    states += concat(states.empty() ? "" : ",", JsonString{name_of(stage)}, ":", bytes);
  std::string activations;
  for (const double bytes : plan.activation_bytes)
    activations += concat(activations.empty() ? "" : ",", bytes);
  std::string curve;
  for (const Point& point : plan.curve)
    curve += concat(curve.empty() ? "\n" : ",\n", object_of(point));

  return concat(R"({"parameters":)", double{request.job.parameters}, R"(,"ranks":)", request.ranks,
                R"(,"tensor":)", request.job.tensor, R"(,"pipeline":)", request.job.pipeline,
                R"(,"stages":)", ddp::detail::stages_of(request.job),
                ",\n\"proposal\":", plan.proposal ? object_of(*plan.proposal) : "null",
                ",\n\"activation_bytes\":[", activations, "]", ",\n\"state_bytes\":{", states,
                "},\n\"lowest_fitting_sharding\":",
                plan.lowest_stage ? concat(JsonString{name_of(*plan.lowest_stage)}) : "null",
                R"(,"includes_activations":false)", ",\n\"gpu\":", object_of(request.cluster.gpu),
                ",\n\"network\":", object_of(request.cluster.network), ",\n\"predictions\":[",
                curve, "\n]}\n");
}

}  // namespace planner

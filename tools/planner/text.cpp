#include <cstddef>
#include <iomanip>
#include <ostream>
#include <sstream>
#include <string>

#include <ddp/detail/text.hpp>

#include "tools/planner/numbers.hpp"
#include "tools/planner/plan.hpp"

namespace planner {
namespace {

namespace scaling = ddp::scaling;
using std::setw;

void print_memory(std::ostream& out, const Plan& plan) {
  const Request& request = plan.request;
  const double memory = request.cluster.gpu.memory;
  out << "Model state on each rank, for " << abbreviated(request.job.parameters)
      << " parameters on " << request.ranks << (request.ranks == 1 ? " rank\n\n" : " ranks\n\n");
  for (const auto& [stage, bytes] : plan.state_bytes) {
    out << "  " << std::left << setw(11) << name_of(stage) << std::right << setw(9)
        << rounded(bytes / 1e9) << " GB" << (bytes <= memory ? "\n" : "  does not fit\n");
  }
  if (plan.lowest_stage) {
    const double spare =
        memory - plan.state_bytes.at(static_cast<std::size_t>(*plan.lowest_stage)).second;
    out << "\nThe lowest stage that fits in " << memory / 1e9 << " GB is "
        << name_of(*plan.lowest_stage) << ". Activations are extra: it leaves "
        << rounded(spare / 1e9) << " GB for them.\n";
  } else {
    out << "\nNo stage fits in " << memory / 1e9 << " GB, and activations are extra.\n";
  }
  if (plan.activation_bytes.empty()) return;
  out << "The activations take " << rounded(plan.activation_bytes.front() / 1e9) << " GB";
  if (request.job.pipeline > 1) {
    out << " on the first rank of a pipeline, and " << rounded(plan.activation_bytes.back() / 1e9)
        << " GB on the last";
  }
  out << ".\n";
}

void print_proposal(std::ostream& out, const Plan& plan, const scaling::Proposal& proposal) {
  const scaling::Job& job = proposal.job;
  const scaling::Prediction& time = proposal.time;
  const double activations = plan.activation_bytes.front();
  out << "The fastest mesh that fits, for " << abbreviated(job.parameters) << " parameters on "
      << plan.request.ranks << (plan.request.ranks == 1 ? " rank" : " ranks")
      << ". It is predicted, not measured.\n\n  Mesh:     data " << proposal.data << " x tensor "
      << job.tensor << " x pipeline " << job.pipeline;
  if (job.stages > 1) out << ", in " << job.stages << " stages";
  out << "\n  Sharding: " << name_of(job.stage) << "\n  Batch:    up to " << job.micro_batches
      << " x " << job.tokens
      << " tokens on each replica\n  Memory:   " << rounded(proposal.memory / 1e9) << " of "
      << plan.request.cluster.gpu.memory / 1e9 << " GB, with " << rounded(activations / 1e9)
      << " GB of activations\n  Step:     " << rounded(time.step().count() * 1e3) << " ms, with "
      << rounded(time.bubble.count() * 1e3) << " ms of bubble and "
      << rounded(time.exposed.count() * 1e3) << " ms of exposed communication\n";
}

std::string name_of_replica(const scaling::Job& job) {
  using ddp::detail::concat;
  if (job.pipeline > 1) return concat("replica of ", job.tensor * job.pipeline, " ranks");
  return job.tensor > 1 ? concat("tensor group of ", job.tensor) : "rank";
}

void print_curve(std::ostream& out, const Plan& plan) {
  const scaling::Job& job = plan.request.job;
  out << "\nPredicted, not measured, with " << job.micro_batches << " x " << job.tokens
      << " tokens a step on each " << name_of_replica(job) << "\n\n"
      << "    Ranks  Sharding     State GB    Step ms  Exposed ms"
      << (job.pipeline > 1 ? "  Bubble ms" : "") << "  Efficiency   Tokens/s\n";
  for (const Point& point : plan.curve) {
    const scaling::Prediction& time = point.prediction;
    out << (point.ranks == plan.request.ranks ? '>' : ' ') << setw(8) << point.ranks << "  "
        << std::left << setw(10) << name_of(point.stage) << std::right << setw(11)
        << rounded(point.state_bytes / 1e9) << setw(11) << rounded(time.step().count() * 1e3)
        << setw(12) << rounded(time.exposed.count() * 1e3);
    if (job.pipeline > 1) out << setw(11) << rounded(time.bubble.count() * 1e3);
    out << setw(11) << ddp::detail::concat(ddp::detail::Decimals{100 * time.efficiency(), 1}) << '%'
        << setw(11) << abbreviated(point.tokens_per_second)
        << (point.fits ? "\n" : "  does not fit\n");
  }
}

void print_link(std::ostream& out, const char* name, const scaling::Link& link) {
  out << name << rounded(link.bandwidth / 1e9) << " GB/s, " << rounded(link.latency.count() * 1e6)
      << " us a hop (" << link.source << ")\n";
}

void print_figures(std::ostream& out, const Request& request) {
  const auto& [gpu, network] = request.cluster;
  out << "\nIt rests on\n\n  Passes:   ";
  if (request.job.forward || request.job.backward) {
    out << "the times that were given\n";
  } else {
    out << "6 operations a parameter and token, at " << 100 * request.job.utilization
        << (request.job.bytes.value > 2 ? "% of TF32's peak, which is half of this GPU's\n"
                                        : "% of the peak\n");
  }
  out << "  GPU:      " << rounded(gpu.flops / 1e12) << " TFLOP/s, "
      << rounded(gpu.memory_bandwidth / 1e9) << " GB/s (" << gpu.source
      << ")\n  Node:     " << network.ranks_per_node << " ranks, with the collectives of "
      << (network.collectives == scaling::Collectives::nccl ? "ddp::Nccl\n" : "ddp::Host\n");
  print_link(out, "  Within:   ", network.within);
  print_link(out, "  Between:  ", network.between);
}

}  // namespace

std::string as_text(const Plan& plan) {
  std::ostringstream out;
  if (plan.proposal) {
    print_proposal(out, plan, *plan.proposal);
  } else {
    print_memory(out, plan);
    print_curve(out, plan);
  }
  print_figures(out, plan.request);
  return out.str();
}

}  // namespace planner

#include "tools/planner/request.hpp"

#include <array>
#include <chrono>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include <ddp/scaling/presets.hpp>

namespace planner {
namespace {

namespace scaling = ddp::scaling;
using Words = std::string_view;

constexpr auto gpu_names = std::to_array<Words>({"a100", "h100"});
constexpr std::array clusters{scaling::dgx_a100, scaling::dgx_h100};
constexpr auto network_names = std::to_array<Words>({"infiniband", "ethernet", "nvlink"});
constexpr auto collectives_names = std::to_array<Words>({"nccl", "host"});
constexpr auto precision_names = std::to_array<Words>({"bf16", "fp16", "fp32"});
constexpr std::array precisions{scaling::adam_16_bit, scaling::adam_16_bit, scaling::adam_32_bit};
constexpr auto stage_names =
    std::to_array<Words>({"auto", "replicated", "zero1", "zero2", "zero3"});

/// The flags in their own units. A figure that is empty comes from a preset.
struct Flags {
  using Figure = std::optional<double>;

  Figure parameters;
  std::int64_t ranks = 8;
  std::size_t precision = 0;
  Figure optimizer_bytes;
  std::size_t stage = 0;
  double tokens = scaling::Job{}.tokens;
  std::int64_t micro_batches = 1;
  double utilization = scaling::Job{}.utilization;
  double bucket_mib = 25;
  double first_bucket_mib = 1;
  std::int64_t tensors = 0;
  Figure forward_ms, backward_ms, update_ms;

  std::size_t gpu = 1;
  Figure memory, memory_bandwidth, tflops;
  std::size_t network = 0;
  std::size_t collectives = 0;
  std::int64_t ranks_per_node = scaling::Network{}.ranks_per_node;
  Figure within_bandwidth, within_latency, between_bandwidth, between_latency;

  bool measures = false;
  bool as_json = false;
  std::string svg;
};

auto table_for(Flags& flags) {
  using common::Choice;
  using common::Integer;
  using Real = common::Number<double>;
  using Optional = common::OptionalNumber;
  constexpr double tiny = 1e-6;
  return std::to_array<common::Flag>({
      {"--parameters", "X", "the model's size, such as 7.5e9; it is needed",
       Optional{&flags.parameters, 1, 1e15}},
      {"--ranks", "N", "the size of the job", Integer{&flags.ranks, 1, 1'000'000}},
      {"--precision", "P", "bf16, fp16 or fp32", Choice{&flags.precision, precision_names}},
      {"--optimizer-bytes", "X", "a parameter's state and master weight, if not Adam's",
       Optional{&flags.optimizer_bytes, 0, 1000}},
      {"--sharding", "S", "replicated, zero1, zero2, zero3, or auto: the lowest that fits",
       Choice{&flags.stage, stage_names}},
      {"--tokens", "X", "in a micro-batch of one rank", Real{&flags.tokens, 1, 1e12}},
      {"--micro-batches", "N", "of one rank in a step",
       Integer{&flags.micro_batches, 1, 1'000'000}},
      {"--utilization", "X", "the share of the GPU's peak that the passes reach",
       Real{&flags.utilization, tiny, 1}},
      {"--forward-ms", "X", "a measured forward pass, in place of the estimate",
       Optional{&flags.forward_ms, 0, 1e9}},
      {"--backward-ms", "X", "a measured backward pass", Optional{&flags.backward_ms, 0, 1e9}},
      {"--update-ms", "X", "a measured update of the whole model on one rank",
       Optional{&flags.update_ms, 0, 1e9}},
      {"--bucket-mib", "X", "the size of a bucket", Real{&flags.bucket_mib, tiny, 1e9}},
      {"--first-bucket-mib", "X", "of the first", Real{&flags.first_bucket_mib, tiny, 1e9}},
      {"--tensors", "N", "how many of equal size, which no bucket splits; 0 is very many",
       Integer{&flags.tensors, 0, 1'000'000'000}},
      {"--gpu", "G", "a100 or h100, with its NVLink and InfiniBand", Choice{&flags.gpu, gpu_names}},
      {"--memory", "X", "of a GPU in GB, in place of the preset's",
       Optional{&flags.memory, tiny, 1e9}},
      {"--memory-bandwidth", "X", "in GB/s", Optional{&flags.memory_bandwidth, tiny, 1e9}},
      {"--tflops", "X", "its peak for 16 bits", Optional{&flags.tflops, tiny, 1e9}},
      {"--network", "N", "between nodes: infiniband, ethernet or nvlink",
       Choice{&flags.network, network_names}},
      {"--collectives", "C", "whose algorithms: nccl or host",
       Choice{&flags.collectives, collectives_names}},
      {"--ranks-per-node", "N", "which share the fast level",
       Integer{&flags.ranks_per_node, 1, 1'000'000}},
      {"--within-bandwidth", "X", "of a rank in a node, in GB/s one way",
       Optional{&flags.within_bandwidth, tiny, 1e9}},
      {"--within-latency", "X", "of a hop there, in microseconds",
       Optional{&flags.within_latency, 0, 1e9}},
      {"--between-bandwidth", "X", "of a whole node to the others, in GB/s one way",
       Optional{&flags.between_bandwidth, tiny, 1e9}},
      {"--between-latency", "X", "of a hop there, in microseconds",
       Optional{&flags.between_latency, 0, 1e9}},
      {"--measure", "", "times ddp::Host in the job that it is started in, or on 2 ranks here",
       common::Switch{&flags.measures}},
      {"--json", "", "prints JSON", common::Switch{&flags.as_json}},
      {"--svg", "FILE", "where to draw the scaling curve", common::Path{&flags.svg}},
  });
}

std::optional<Flags> parse_flags(common::Arguments arguments) {
  Flags flags;
  if (!common::parse(arguments, table_for(flags),
                     "Tells whether a model's state fits, and predicts how its training scales."))
    return std::nullopt;
  return flags;
}

std::optional<std::chrono::duration<double>> milliseconds(Flags::Figure figure) {
  if (!figure) return std::nullopt;
  return std::chrono::duration<double, std::milli>{*figure};
}

scaling::Job job_of(const Flags& flags) {
  if (!flags.parameters) throw common::UsageError{"--parameters is needed; see --help"};
  scaling::BytesPerParameter bytes = precisions.at(flags.precision);
  bytes.optimizer = flags.optimizer_bytes.value_or(bytes.optimizer);
  return {.parameters = *flags.parameters,
          .bytes = bytes,
          .stage = scaling::stages.at(flags.stage > 0 ? flags.stage - 1 : 0),
          .tokens = flags.tokens,
          .micro_batches = flags.micro_batches,
          .utilization = flags.utilization,
          .buckets = {.bytes = std::llround(std::ldexp(flags.bucket_mib, 20)),
                      .first_bytes = std::llround(std::ldexp(flags.first_bucket_mib, 20))},
          .tensors = flags.tensors,
          .forward = milliseconds(flags.forward_ms),
          .backward = milliseconds(flags.backward_ms),
          .update = milliseconds(flags.update_ms)};
}

template <class T>
void replace(T& figure, std::string_view& source, Flags::Figure given, double unit) {
  if (!given) return;
  figure = T{*given * unit};
  source = "changed by flags";
}

scaling::Cluster cluster_of(const Flags& flags) {
  scaling::Cluster cluster = clusters.at(flags.gpu);
  scaling::Gpu& gpu = cluster.gpu;
  if (flags.memory) gpu.memory = *flags.memory * 1e9;
  replace(gpu.memory_bandwidth, gpu.source, flags.memory_bandwidth, 1e9);
  replace(gpu.flops, gpu.source, flags.tflops, 1e12);

  scaling::Link& between = cluster.network.between;
  if (network_names.at(flags.network) == "ethernet") between = scaling::ethernet;
  if (network_names.at(flags.network) == "nvlink") {
    between = cluster.network.within;
    between.bandwidth *= static_cast<double>(flags.ranks_per_node);
    between.source = "the GPU's NVLink, for each rank of a node";
  }
  return cluster;
}

}  // namespace

std::optional<Request> parse_request(common::Arguments arguments) {
  const std::optional<Flags> flags = parse_flags(arguments);
  if (!flags) return std::nullopt;
  Request request{job_of(*flags),  cluster_of(*flags), flags->ranks, flags->stage > 0,
                  flags->measures, flags->as_json,     flags->svg};
  override_network(arguments, request);
  return request;
}

void override_network(common::Arguments arguments, Request& request) {
  const Flags flags = parse_flags(arguments).value_or(Flags{});
  auto& [within, between, ranks_per_node, collectives] = request.cluster.network;
  replace(within.bandwidth, within.source, flags.within_bandwidth, 1e9);
  replace(within.latency, within.source, flags.within_latency, 1e-6);
  replace(between.bandwidth, between.source, flags.between_bandwidth, 1e9);
  replace(between.latency, between.source, flags.between_latency, 1e-6);
  if (common::is_given(arguments, "--ranks-per-node")) ranks_per_node = flags.ranks_per_node;
  if (common::is_given(arguments, "--collectives"))
    collectives = static_cast<scaling::Collectives>(flags.collectives);
}

}  // namespace planner

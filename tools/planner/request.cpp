#include "tools/planner/request.hpp"

#include <array>
#include <chrono>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <utility>

#include <ddp/scaling/presets.hpp>

#include "examples/common/command_line.hpp"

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
constexpr auto schedule_names = std::to_array<Words>({"1f1b", "zero-bubble"});

constexpr common::Scale in_ms{common::Unit::seconds, 1e-3};
constexpr common::Scale in_us{common::Unit::seconds, 1e-6};
constexpr common::Scale in_mib{common::Unit::bytes, 0x1p20};
constexpr common::Scale in_gb{common::Unit::bytes, 1e9};

/// The flags in their own units. A figure that is empty comes from a preset.
struct Flags {
  using Figure = std::optional<double>;

  double parameters = 0;
  std::int64_t ranks = 8;
  std::int64_t tensor = 1;
  std::int64_t pipeline = 1;
  std::int64_t stages = 0;
  std::size_t schedule = 0;
  double tied = 0;
  double activations = scaling::Job{}.activations;
  Figure batch;
  std::int64_t layers = 0;
  std::int64_t width = 0;
  std::size_t precision = 0;
  Figure optimizer_bytes;
  std::size_t stage = 0;
  double tokens = scaling::Job{}.tokens;
  std::int64_t micro_batches = 1;
  double utilization = scaling::Job{}.utilization;
  Figure bucket_mib;
  double first_bucket_mib = 1;
  std::int64_t tensors = 0;
  Figure forward_ms, backward_ms, update_ms;

  std::size_t gpu = 1;
  Figure memory, memory_bandwidth, tflops;
  std::size_t network = 0;
  std::size_t collectives = 0;
  std::int64_t ranks_per_node = scaling::Network{}.ranks_per_node;
  Figure within_bandwidth, within_latency, between_bandwidth, between_latency;
  bool has_collectives = false;
  bool has_ranks_per_node = false;

  bool measures = false;
  bool as_json = false;
  std::string svg;
};

void add_flags(CLI::App& app, Flags& flags) {
  using common::add_choice;
  using common::add_integer;
  using common::add_real;
  constexpr double tiny = 1e-6;
  add_real(app, "--parameters", flags.parameters, 1, 1e15, "the model's size, such as 7.5B")
      ->required()
      ->default_str("");
  add_integer(app, "--ranks", flags.ranks, 1, 1'000'000, "the size of the job");
  add_integer(app, "--layers", flags.layers, 1, 1'000'000, "the transformer's blocks")
      ->default_str("");
  add_integer(app, "--width", flags.width, 1, 1'000'000'000, "of its activations")->default_str("");
  add_integer(app, "--tensor", flags.tensor, 1, 4096,
              "ranks that split each layer, and share their tokens");
  add_integer(app, "--pipeline", flags.pipeline, 1, 4096, "ranks over which the stages are spread");
  add_integer(app, "--stages", flags.stages, 0, 4096, "a multiple of those; 0 is one for each");
  add_choice(app, "--schedule", flags.schedule, schedule_names, "of the pipeline");
  add_real(app, "--tied", flags.tied, 0, 1e15, "parameters of both the first and the last stage");
  add_real(app, "--activations", flags.activations, 0, 1e6,
           "values that a layer keeps for each token and unit of width");
  add_real(app, "--propose", flags.batch, 1, 1e15,
           "finds the fastest mesh that fits, for this many tokens a step");
  add_choice(app, "--precision", flags.precision, precision_names, "of the weights");
  add_real(app, "--optimizer-bytes", flags.optimizer_bytes, 0, 1000,
           "a parameter's state and master weight, if not Adam's");
  add_choice(app, "--sharding", flags.stage, stage_names,
             "the stage, where auto is the lowest that fits");
  add_real(app, "--tokens", flags.tokens, 1, 1e12, "in a micro-batch of one rank");
  add_integer(app, "--micro-batches", flags.micro_batches, 1, 1'000'000, "of one rank in a step");
  add_real(app, "--utilization", flags.utilization, tiny, 1,
           "the share of the GPU's peak that the passes reach");
  add_real(app, "--forward-ms", flags.forward_ms, 0, 1e9,
           "a measured forward pass, in place of the estimate", in_ms);
  add_real(app, "--backward-ms", flags.backward_ms, 0, 1e9, "a measured backward pass", in_ms);
  add_real(app, "--update-ms", flags.update_ms, 0, 1e9,
           "a measured update of the whole model on one rank", in_ms);
  add_real(app, "--bucket-mib", flags.bucket_mib, tiny, 1e9,
           "the size of a bucket [an eighth of the gradients, from 4 to 25]", in_mib);
  add_real(app, "--first-bucket-mib", flags.first_bucket_mib, tiny, 1e9, "of the first", in_mib);
  add_integer(app, "--tensors", flags.tensors, 0, 1'000'000'000,
              "how many of equal size, which no bucket splits; 0 is very many");
  add_choice(app, "--gpu", flags.gpu, gpu_names, "the GPU, with its NVLink and InfiniBand");
  add_real(app, "--memory", flags.memory, tiny, 1e9, "of a GPU in GB, in place of the preset's",
           in_gb);
  add_real(app, "--memory-bandwidth", flags.memory_bandwidth, tiny, 1e9, "in GB/s");
  add_real(app, "--tflops", flags.tflops, tiny, 1e9, "its peak for 16 bits");
  add_choice(app, "--network", flags.network, network_names, "between nodes");
  add_choice(app, "--collectives", flags.collectives, collectives_names, "whose algorithms");
  add_integer(app, "--ranks-per-node", flags.ranks_per_node, 1, 1'000'000,
              "which share the fast level");
  add_real(app, "--within-bandwidth", flags.within_bandwidth, tiny, 1e9,
           "of a rank in a node, in GB/s one way");
  add_real(app, "--within-latency", flags.within_latency, 0, 1e9, "of a hop there, in microseconds",
           in_us);
  add_real(app, "--between-bandwidth", flags.between_bandwidth, tiny, 1e9,
           "of a whole node to the others, in GB/s one way");
  add_real(app, "--between-latency", flags.between_latency, 0, 1e9,
           "of a hop there, in microseconds", in_us);
  app.add_flag("--measure", flags.measures,
               "times ddp::Host in the job that it is started in, or on 2 ranks here");
  app.add_flag("--json", flags.as_json, "prints JSON");
  common::add_path(app, "--svg", "FILE", flags.svg, "where to draw the scaling curve");
}

std::optional<Flags> parse_flags(common::Arguments arguments) {
  Flags flags;
  CLI::App app{"Tells whether a model's state fits, and predicts how its training scales."};
  add_flags(app, flags);
  if (!common::parse(app, arguments)) return std::nullopt;
  for (const auto& [name, is_used] :
       {std::pair{"--tensor", flags.tensor > 1}, std::pair{"--pipeline", flags.pipeline > 1},
        std::pair{"--stages", flags.stages > 1}, std::pair{"--propose", flags.batch.has_value()}}) {
    if (is_used && (flags.layers == 0 || flags.width == 0))
      throw common::UsageError{std::string{name} + " needs --layers and --width"};
  }
  for (const char* name : {"--tensor", "--pipeline", "--stages", "--micro-batches", "--sharding"}) {
    if (flags.batch && app.count(name) > 0)
      throw common::UsageError{std::string{name} + " cannot go with --propose, which chooses it"};
  }
  flags.has_ranks_per_node = app.count("--ranks-per-node") > 0;
  flags.has_collectives = app.count("--collectives") > 0;
  return flags;
}

std::optional<std::chrono::duration<double>> milliseconds(Flags::Figure figure) {
  if (!figure) return std::nullopt;
  return std::chrono::duration<double, std::milli>{*figure};
}

scaling::Job job_of(const Flags& flags) {
  scaling::BytesPerParameter bytes = precisions.at(flags.precision);
  bytes.optimizer = flags.optimizer_bytes.value_or(bytes.optimizer);
  ddp::SizedBuckets buckets{.first_bytes = std::llround(std::ldexp(flags.first_bucket_mib, 20))};
  if (flags.bucket_mib) buckets.bytes = std::llround(std::ldexp(*flags.bucket_mib, 20));
  return {.parameters = flags.parameters,
          .bytes = bytes,
          .stage = scaling::stages.at(flags.stage > 0 ? flags.stage - 1 : 0),
          .tokens = flags.tokens,
          .micro_batches = flags.micro_batches,
          .utilization = flags.utilization,
          .buckets = buckets,
          .tensors = flags.tensors,
          .forward = milliseconds(flags.forward_ms),
          .backward = milliseconds(flags.backward_ms),
          .update = milliseconds(flags.update_ms),
          .tensor = flags.tensor,
          .layers = flags.layers,
          .width = flags.width,
          .pipeline = flags.pipeline,
          .stages = flags.stages,
          .schedule = static_cast<scaling::Pipelining>(flags.schedule),
          .tied = flags.tied,
          .activations = flags.activations};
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
                  flags->measures, flags->as_json,     flags->svg,   flags->batch};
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
  if (flags.has_ranks_per_node) ranks_per_node = flags.ranks_per_node;
  if (flags.has_collectives) collectives = static_cast<scaling::Collectives>(flags.collectives);
}

}  // namespace planner

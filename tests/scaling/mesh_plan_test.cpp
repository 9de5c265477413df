#include <chrono>
#include <cstdint>

#include <doctest/doctest.h>

#include "ddp/scaling.hpp"

#include "tests/support/checks.hpp"

namespace {

using namespace std::chrono_literals;
using doctest::Approx;
namespace scaling = ddp::scaling;
using scaling::Pipelining;
using scaling::Stage;

/// A model of 8 layers, each with passes of 1 s and 2 s, 200 bytes of gradients, and an output of
/// 100 bytes.
scaling::Job pipeline_of(int ranks, int stages, std::int64_t micro_batches) {
  return {.parameters = 800,
          .tokens = 5,
          .micro_batches = micro_batches,
          .buckets = {200, 200},
          .forward = 8s,
          .backward = 16s,
          .update = 0s,
          .layers = 8,
          .width = 10,
          .pipeline = ranks,
          .stages = stages};
}

/// Nodes between which 100 bytes take `seconds`. Messages within a node take almost no time.
scaling::Cluster nodes(double seconds, int ranks_per_node = 1) {
  return {scaling::h100, {{.bandwidth = 1e30}, {.bandwidth = 100 / seconds}, ranks_per_node}};
}

double idle_share(const scaling::Job& job) {
  const scaling::Prediction time = predict(job, nodes(1e-12), job.pipeline);
  CHECK(time.exposed.count() < 1e-3);
  return time.bubble / time.step();
}

TEST_CASE("the idle share of 1F1B is (p - 1) / (v m + p - 1)") {
  for (const int p : {1, 2, 4}) {
    for (const int v : {1, 2}) {
      for (const int m : {4, 16, 1000, 1'000'000})
        CHECK(idle_share(pipeline_of(p, v * p, m)) * (v * m + p - 1) == Approx(p - 1));
    }
  }
  CHECK(idle_share(pipeline_of(4, 4, 1)) == Approx(0.75));
}

TEST_CASE("a zero-bubble schedule waits only for the first forward passes, except under Zero2") {
  scaling::Job job = pipeline_of(4, 4, 16);
  job.schedule = Pipelining::zero_bubble;
  CHECK(idle_share(job) == Approx(3.0 / (3 * 16 + 3)));
  job.stages = 8;
  CHECK(idle_share(job) == Approx(3.0 / (3 * 32 + 3)));
  job.stage = Stage::zero2;
  CHECK(idle_share(job) > 0.08);
}

TEST_CASE("one micro-batch crosses each link twice, and the pipelines of a node share its link") {
  const scaling::Job job = pipeline_of(4, 4, 1);
  scaling::Cluster cluster = nodes(1);
  cluster.network.between.latency = 0.5s;
  CHECK(predict(job, cluster, 4).step().count() == Approx(24 + 6 * 1.5));
  CHECK(predict(job, nodes(1, 2), 4).exposed.count() == Approx(2));
  CHECK(predict(job, nodes(1, 2), 8).exposed.count() == Approx(6 * 2));
  CHECK(predict(pipeline_of(1, 4, 3), cluster, 1).step().count() == Approx(72));
}

TEST_CASE("a fast link is hidden by interleaving, and a slow one sets the pace") {
  const auto per_micro_batch = [](int stages, double seconds) {
    return predict(pipeline_of(2, stages, 100'000), nodes(seconds), 2).step().count() / 100'000;
  };
  // Without interleaving, only two micro-batches are in flight, and each crosses the link twice.
  CHECK(per_micro_batch(2, 1) == Approx(12 + 1).epsilon(1e-3));
  CHECK(per_micro_batch(4, 1) == Approx(12).epsilon(1e-3));
  // With four stages, each rank sends three messages for a micro-batch.
  CHECK(per_micro_batch(4, 100) == Approx(300).epsilon(1e-3));
}

TEST_CASE("the extrapolation of a long schedule is close to its simulation") {
  for (const Pipelining schedule :
       {Pipelining::one_forward_one_backward, Pipelining::zero_bubble}) {
    for (const int stages : {4, 8}) {
      for (const double seconds : {0.1, 1.0, 2.0, 10.0}) {
        scaling::Job job = pipeline_of(4, stages, 203);
        job.schedule = schedule;
        const ddp::detail::PipelineLinks links{nodes(seconds).network, 1};
        const ddp::detail::PassTimes times = ddp::detail::pass_times(job, 1, 2, 0);
        CHECK(ends_of_passes(job, times, &links).front() ==
              Approx(ddp::detail::PipelineSimulation{job, times, &links, 203}.run().front())
                  .epsilon(0.01));
      }
    }
  }
}

TEST_CASE("only the last backward pass hides a reduction, and Zero2 reduces in each") {
  // Two replicas have four buckets on each rank, which become ready 2 s apart. Each takes 5 s one
  // way within a node, and the pipeline's own messages take no time.
  const scaling::Cluster cluster{scaling::h100, {{.bandwidth = 20}, {.bandwidth = 1e30}, 2}};
  const auto exposed = [&](Stage stage) {
    scaling::Job job = pipeline_of(2, 2, 6);
    job.stage = stage;
    return predict(job, cluster, 4).exposed.count();
  };
  CHECK(exposed(Stage::replicated) == Approx(2 + 4 * 10 - 8));
  CHECK(exposed(Stage::zero1) == Approx(2 + 4 * 5 - 8 + 4 * 5));
  CHECK(exposed(Stage::zero2) == Approx(6 * (2 + 4 * 5 - 8) + 4 * 5));
}

TEST_CASE("under Zero2, a stage's message and its reduction share a link") {
  // A message and a bucket each take 4 s. The first bucket is ready after 2 s of a pass of 8 s.
  scaling::Job job = pipeline_of(2, 2, 1);
  job.stage = Stage::zero2;
  const double reduction = 2 + 4 * 4 - 8;
  CHECK(predict(job, nodes(4), 4).exposed.count() == Approx(4 + 2 * 4 + reduction + 4 * 4));
}

TEST_CASE("the first and the last rank each hold the tied weights, and exchange their gradients") {
  scaling::Job job = pipeline_of(4, 4, 1);
  CHECK(state_bytes(job, 4) == 16 * 200);
  job.tied = 400;
  CHECK(state_bytes(job, 4) == 16 * (100 + 400));
  CHECK(predict(job, nodes(1), 4).exposed.count() == Approx(6 + 8));
}

TEST_CASE("the largest stage counts if the layers do not divide evenly") {
  const scaling::Job job = pipeline_of(3, 3, 1);
  CHECK(state_bytes(job, 3) == Approx(16 * 300));
  const scaling::Prediction time = predict(job, nodes(1), 3);
  CHECK(time.compute.count() == Approx(8));
  CHECK((time.compute + time.bubble).count() == Approx(27));
  CHECK(state_bytes(pipeline_of(1, 3, 1), 1) == Approx(16 * 800));
}

TEST_CASE("a rank keeps the activations of the passes that it has not finished") {
  const double layer = 17 * 100;
  scaling::Job job = pipeline_of(4, 4, 100);
  for (int rank = 0; rank < 4; ++rank) CHECK(activation_bytes(job, rank) == (4 - rank) * 2 * layer);
  CHECK(activation_bytes(pipeline_of(4, 4, 3)) == 3 * 2 * layer);
  CHECK(activation_bytes(pipeline_of(1, 1, 100)) == 8 * layer);
  // Interleaving multiplies that of the first rank by 1 + (p - 1) / (p v).
  CHECK(activation_bytes(pipeline_of(4, 8, 100)) == 8 * layer * (1 + 3.0 / 8));
  job.schedule = Pipelining::zero_bubble;
  CHECK(activation_bytes(job, 3) == 8 * layer);
  job.tensor = 4;
  CHECK(activation_bytes(job) == 8 * (5 + 12.0 / 4) * 100);
}

TEST_CASE("the proposal is the fastest mesh that fits") {
  const scaling::Job model{.parameters = 8e9, .tokens = 1024, .layers = 32, .width = 4096};
  scaling::Cluster cluster = scaling::dgx_h100;
  cluster.network.between = scaling::ethernet;
  const auto proposed = [&](double memory, int ranks) {
    cluster.gpu.memory = memory;
    const scaling::Proposal best = propose(model, cluster, ranks, 64 * 1024);
    CHECK(best.data * best.mesh().tensor * best.mesh().pipeline == ranks);
    CHECK(best.data * best.job.micro_batches == 64);
    CHECK(best.memory == state_bytes(best.job, ranks) + activation_bytes(best.job));
    CHECK(best.memory <= memory);
    CHECK(best.time.step() == predict(best.job, cluster, ranks).step());
    return best;
  };
  CHECK(proposed(1e12, 1).job.stage == Stage::replicated);

  // Between nodes, activations cost less than gradients do.
  const scaling::Proposal best = proposed(80e9, 32);
  CHECK(best.job.pipeline >= 4);
  for (const int tensor : {1, 2, 4, 8}) {
    for (const int pipeline : {1, 2, 4}) {
      scaling::Job other = model;
      other.tensor = tensor;
      other.pipeline = pipeline;
      other.micro_batches = 2 * tensor * pipeline;
      other.stage = Stage::zero1;
      CHECK(best.time.step() <= predict(other, cluster, 32).step());
    }
  }
  CHECK(proposed(0.9 * best.memory, 32).time.step() > best.time.step());

  // If gradients cost nothing, nothing makes up for a bubble.
  cluster.network.within = {.bandwidth = 1e30};
  CHECK(proposed(1e12, 8).data == 8);
}

TEST_CASE("a mesh that cannot run is an error that names the cause") {
  const auto check = [](const scaling::Job& job, int ranks, const char* words) {
    test::check_mentions(test::error_of([&] { static_cast<void>(predict(job, nodes(1), ranks)); }),
                         {words});
  };
  check(pipeline_of(2, 3, 1), 2, "stages (3) must be a multiple");
  check(pipeline_of(2, 10, 1), 2, "cannot exceed its layers (8)");
  check(pipeline_of(2, 2, 1), 3, "pipeline ranks (2)");
  check(pipeline_of(0, 0, 1), 2, "pipeline ranks must be above 0");
  scaling::Job job = pipeline_of(2, 2, 1);
  job.stage = Stage::zero3;
  check(job, 2, "Zero3");
  CHECK(!lowest_fitting_stage(job, 2048, 100));
  test::check_mentions(
      test::error_of([] { static_cast<void>(activation_bytes(pipeline_of(2, 2, 1), 2)); }),
      {"no rank 2"});

  const auto error_for = [](const scaling::Job& model, double batch) {
    return test::error_of([&] { static_cast<void>(propose(model, scaling::dgx_h100, 8, batch)); });
  };
  const scaling::Job large{.parameters = 1e12, .layers = 8, .width = 1};
  test::check_mentions(error_for(large, 8192), {"no mesh of 8 ranks fits in 80 GB", "2000.0 GB"});
  test::check_mentions(error_for(large, 100), {"batch (100 tokens)"});
  test::check_mentions(error_for({1e9}, 8192), {"layers must be above 0"});
}

}  // namespace

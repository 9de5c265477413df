#include <algorithm>
#include <array>
#include <chrono>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <random>
#include <string_view>
#include <vector>

#include <doctest/doctest.h>

#include "ddp/scaling.hpp"

#include "tests/support/checks.hpp"
#include "tests/support/cluster.hpp"
#include "tests/support/ranks.hpp"

namespace {

using namespace std::chrono_literals;
using doctest::Approx;
namespace scaling = ddp::scaling;
using scaling::Stage;

TEST_CASE("a tensor group divides the state and the passes, and sums four times in each layer") {
  const scaling::Cluster cluster{
      .gpu = scaling::dgx_h100.gpu,
      .network = {.within = {.bandwidth = 1e9}, .between = {.bandwidth = 1e9}}};
  scaling::Job job{
      .parameters = 1e9, .tokens = 1000, .forward = 4s, .tensor = 4, .layers = 10, .width = 500};
  CHECK(state_bytes(job, 4) == 4e9);
  const scaling::Prediction time = predict(job, cluster, 4);
  CHECK(time.compute == 3s);
  // In each layer a rank sends 8 x tokens x width x (t - 1) / t elements, of 2 bytes here.
  CHECK(time.exposed.count() == Approx(10 * 8 * 1000 * 500 * 0.75 * 2 / 1e9));
  job.stage = Stage::zero3;
  CHECK(state_bytes(job, 16) == 1e9);
  test::check_mentions(test::error_of([&] { static_cast<void>(state_bytes(job, 6)); }),
                       {"multiple of"});
}

TEST_CASE("the state is that of table 1 in the ZeRO paper") {
  struct Row {
    double parameters;
    int ranks;
    std::array<double, 3> gigabytes;
  };
  for (const auto& [parameters, ranks, gigabytes] :
       {Row{7.5e9, 1, {120, 120, 120}}, Row{7.5e9, 4, {52.5, 41.3, 30}},
        Row{7.5e9, 16, {35.6, 21.6, 7.5}}, Row{7.5e9, 64, {31.4, 16.6, 1.88}},
        Row{7.5e9, 256, {30.4, 15.4, 0.47}}, Row{7.5e9, 1024, {30.1, 15.1, 0.12}}}) {
    CHECK(state_bytes(scaling::Job{.parameters = parameters}, ranks) == 120e9);
    for (std::size_t i = 0; i < gigabytes.size(); ++i) {
      const scaling::Job job{.parameters = parameters, .stage = scaling::stages.at(i + 1)};
      // Half of the last digit that the paper prints.
      CHECK(std::abs(state_bytes(job, ranks) / 1e9 - gigabytes.at(i)) <=
            (gigabytes.at(i) < 2 ? 0.00501 : 0.0501));
    }
  }
}

TEST_CASE("16-bit micro-batches are added up as floats, which are sharded as the gradients are") {
  const auto bytes = [](scaling::BytesPerParameter each, Stage stage) {
    return state_bytes(
        scaling::Job{.parameters = 1, .bytes = each, .stage = stage, .micro_batches = 2}, 4);
  };
  CHECK(bytes(scaling::adam_16_bit, Stage::zero1) == 2 + 2 + 4 + 12.0 / 4);
  CHECK(bytes(scaling::adam_16_bit, Stage::zero2) == 2 + (2 + 4 + 12.0) / 4);
  CHECK(bytes(scaling::adam_32_bit, Stage::replicated) == 16);
}

TEST_CASE("the lowest stage that fits") {
  const scaling::Job job{.parameters = 7.5e9, .stage = Stage::zero3};
  CHECK(lowest_fitting_stage(job, 64, 120e9) == Stage::replicated);
  CHECK(lowest_fitting_stage(job, 64, 32e9) == Stage::zero1);
  CHECK(lowest_fitting_stage(job, 16, 32e9) == Stage::zero2);
  CHECK(lowest_fitting_stage(job, 4, 32e9) == Stage::zero3);
  CHECK(!lowest_fitting_stage(job, 1, 32e9));
}

/// Nodes of 4 ranks, with 100 bytes a second within and 10 between.
scaling::Cluster slow_cluster(scaling::Collectives collectives, double seconds = 0) {
  const std::chrono::duration<double> latency{seconds};
  return {scaling::h100, {{latency, 100}, {10 * latency, 10}, 4, collectives}};
}

/// 100 bytes of values and of gradients, in ten tensors.
scaling::Job small_job(Stage stage, std::int64_t bucket_bytes, std::chrono::seconds backward) {
  return {.parameters = 50,
          .stage = stage,
          .buckets = {bucket_bytes, bucket_bytes},
          .tensors = 10,
          .forward = backward / 2,
          .backward = backward,
          .update = 8s};
}

TEST_CASE("one bucket is all exposed, and pays for both levels of the network") {
  const auto exposed = [](scaling::Collectives collectives, int ranks) {
    return predict(small_job(Stage::replicated, 100, 2s), slow_cluster(collectives, 0.001), ranks)
        .exposed.count();
  };
  using enum scaling::Collectives;
  CHECK(exposed(host, 1) == 0);
  CHECK(exposed(host, 4) == Approx(2 * (0.003 + 0.75)));
  CHECK(exposed(host, 32) == Approx(2 * (0.003 + 0.07 + 0.75 + 8.75)));
  CHECK(exposed(nccl, 32) == Approx(2 * (0.003 + 0.03 + 8.75)));
}

TEST_CASE("each stage overlaps what the trainer does") {
  // On two ranks a bucket of 10 bytes takes 0.05 s one way.
  const auto predicted = [](Stage stage, std::chrono::seconds backward) {
    scaling::Job job = small_job(stage, 10, backward);
    job.micro_batches = 3;
    return predict(job, slow_cluster(scaling::Collectives::host), 2);
  };
  const scaling::Prediction replicated = predicted(Stage::replicated, 100s);
  CHECK(replicated.step().count() == Approx(450 + 8 + 0.1));
  CHECK(replicated.efficiency() == Approx(458 / 458.1));
  CHECK(predicted(Stage::zero1, 100s).update == 4s);
  CHECK(predicted(Stage::zero1, 100s).exposed.count() == Approx(0.05 + 0.5));
  CHECK(predicted(Stage::zero2, 100s).exposed.count() == Approx(3 * 0.05 + 0.5));
  CHECK(predicted(Stage::zero3, 100s).exposed.count() == Approx(3 * (0.05 + 0.1)));
  // With nothing to hide behind, Zero3 moves one and a half times as much in each micro-batch.
  CHECK(predicted(Stage::replicated, 0s).exposed.count() == Approx(1));
  CHECK(predicted(Stage::zero3, 0s).exposed.count() == Approx(3 * 1.5));
}

TEST_CASE("the formula for overlap agrees with sending the policy's own buckets one by one") {
  std::mt19937 dice{1};
  const auto up_to = [&](int most) {
    return 1 + static_cast<int>(dice() % static_cast<unsigned>(most));
  };
  for (int trial = 0; trial < 300; ++trial) {
    const int tensors = up_to(40);
    const scaling::Job job{
        .parameters = 7 * tensors, .buckets = {up_to(200), up_to(200)}, .tensors = tensors};
    const double backward = up_to(400);
    const auto cost = [latency = up_to(20)](double parameters) { return latency + parameters; };

    const std::vector<ddp::BucketContext::Gradient> gradients(static_cast<std::size_t>(tensors),
                                                              {"", 14});
    double ready = 0;
    double link_free = 0;
    for (const std::vector<std::size_t>& bucket : job.buckets.plan({gradients})) {
      ready += backward * static_cast<double>(bucket.size()) / tensors;
      link_free = std::max(link_free, ready) + cost(7 * static_cast<double>(bucket.size()));
    }
    CHECK(ddp::detail::BucketQueue{job}.finish(backward, cost) == Approx(link_free));
  }
}

TEST_CASE(
    "without measured times, a token takes 6 operations a parameter and the update 32 bytes") {
  const scaling::Prediction one = predict(
      scaling::Job{.parameters = 1e9, .tokens = 1000, .utilization = 0.5}, scaling::dgx_a100, 1);
  CHECK(one.compute.count() == Approx(6e12 / 156e12));
  CHECK(one.update.count() == Approx(32e9 / 2039e9));
  CHECK(one.efficiency() == 1);

  const scaling::Job wide{
      .parameters = 1e9, .bytes = scaling::adam_32_bit, .tokens = 1000, .utilization = 1};
  CHECK(predict(wide, scaling::dgx_a100, 1).compute.count() == Approx(6e12 / 156e12));
}

TEST_CASE("a figure that makes no sense is named") {
  const auto error_for = [](const scaling::Job& job, const scaling::Cluster& cluster, int ranks) {
    return test::error_of([&] { static_cast<void>(predict(job, cluster, ranks)); });
  };
  test::check_mentions(error_for({}, scaling::dgx_h100, 1), {"parameters must be above 0"});
  test::check_mentions(error_for({1}, scaling::dgx_h100, 0), {"ranks must be above 0"});
  test::check_mentions(error_for({1}, {scaling::h100}, 1), {"bandwidth of a link"});
  test::check_mentions(error_for({.parameters = 1, .backward = -1s}, scaling::dgx_h100, 1),
                       {"measured time"});
}

TEST_CASE("measured costs turn back into the links that would have them") {
  const scaling::Network network = slow_cluster(scaling::Collectives::host, 0.001).network;
  const auto cost_on = [&](int ranks) {
    const ddp::detail::CollectiveTime time{network, ranks};
    return ddp::ReductionCost{ddp::detail::Seconds{time.all_reduce(0)},
                              1 / (time.all_reduce(1) - time.all_reduce(0))};
  };
  const scaling::Link within = ddp::detail::link_with(cost_on(4), 4, 3);
  const scaling::Link between = ddp::detail::link_with(
      ddp::detail::cost_beyond(cost_on(4), cost_on(12), network.collectives), 3, 2);
  CHECK(test::distance(
            {within.latency.count(), within.bandwidth, between.latency.count(), between.bandwidth},
            {0.001, 100, 0.01, 10}) < 1e-9);
}

TEST_CASE("a job measures the levels that it has, alike on all ranks") {
  for (const std::string_view hosts : {"aa", "ab", "aab"}) {
    test::on_hosts(hosts, [&](ddp::World& world) {
      const scaling::Network network = measure_network(world, scaling::dgx_h100.network);
      CHECK((network.within.source == "measured") == (hosts != "ab"));
      CHECK((network.between.source == "measured") == (hosts != "aa"));
      CHECK(network.ranks_per_node == (hosts == "ab" ? 1 : 2));
      CHECK(network.collectives == scaling::Collectives::host);
      const double step = scaling::predict({1e6}, {scaling::h100, network}, 64).step().count();
      CHECK(world.broadcast(step) == step);
    });
  }
  test::check_all_throw(
      1, [](ddp::World& world) { return measure_network(world, scaling::Network{}); },
      {"two ranks"});
}

}  // namespace

// The world, data and planning.
#include <array>
#include <concepts>
#include <cstdint>
#include <filesystem>
#include <string>
#include <vector>

#include <doctest/doctest.h>

#include "ddp/ddp.hpp"
#include "ddp/scaling.hpp"

#include "tests/support/files.hpp"

namespace {

namespace scaling = ddp::scaling;
using Ids = std::vector<std::int64_t>;

TEST_CASE("launching, and the world") {
  CHECK(ddp::launch(2, [](ddp::World& world) { return world.restarts() + world.generation(); }) ==
        0);
  CHECK(ddp::launch({.ranks = 2}, [](ddp::World& world) { world.barrier(); }) == 0);
  CHECK(!ddp::was_given_notice());
  CHECK(ddp::World::from_environment().size() == 1);

  ddp::launch_threads({.ranks = 2}, [](ddp::World& world) {
    CHECK((world.local_rank() == world.rank() && world.local_size() == 2));
    CHECK(world.sum(1.5) + world.max(0.5) == 3.5);
    CHECK(world.sum(ddp::Count{2}) + world.max(ddp::Count{1}) == 5);
    CHECK(world.broadcast(world.rank(), 1) == 1);
    CHECK(world.all_gather(world.rank()) == std::vector{0, 1});
    CHECK(world.split(world.rank(), 0).size() == world.split(world.rank() == 0).size());
    world.throw_if_failed();
  });
}

TEST_CASE("samplers and loaders") {
  const test::Scratch scratch;
  ddp::launch_threads(1, [&](ddp::World& world) {
    ddp::Sampler sampler{world, {.samples = 9, .global_batch = 1, .shuffle = false}};
    CHECK(sampler.next() == Ids{0});
    CHECK(sampler.next_micro_batches() == std::vector<ddp::MicroBatch>{{{1}, 1}});
    sampler.set_global_batch(2);
    CHECK((sampler.epoch() == 0 && sampler.samples() == 9 && sampler.global_batch() == 2));
    CHECK(ddp::Sampler{sampler} == sampler);

    const ddp::EvaluationPass pass = sampler.evaluation_pass();
    ddp::EvaluationPass::Iterator part = pass.begin();
    static_assert(std::same_as<ddp::EvaluationPass::Iterator::value_type, Ids> &&
                  std::signed_integral<ddp::EvaluationPass::Iterator::difference_type>);
    part++;
    CHECK(*++part == Ids{4, 5});
    CHECK(!(part == ddp::EvaluationPass::end()));

    const auto fetch = [](const Ids&, const ddp::BatchContext& context) {
      return context.epoch() + context.micro_batches().front().index;
    };
    ddp::Loader loader{sampler, fetch, ddp::LoaderOptions{}};
    const ddp::Loader<decltype(fetch)>::Batch batch = loader.next();
    CHECK(batch == 2);

    ddp::Sgd optimizer;
    ddp::NoiseScale noise;
    ddp::BatchController controller{
        sampler, optimizer, noise, {.max_batch = 4, .rule = ddp::RateRule::linear}};
    CHECK(!controller.after_step({}));
    static_assert(requires(ddp::StateVisitor& visit) {
      sampler.visit_state(visit);
      loader.visit_state(visit);
      noise.visit_state(visit);
      controller.visit_state(visit);
    });
  });
  static_assert(ddp::derive_seed(1, 2) != ddp::derive_seed(2, 1));
}

TEST_CASE("mixtures") {
  ddp::launch_threads(1, [](ddp::World& world) {
    ddp::Sampler sampler{
        world, {.global_batch = 2, .shuffle = false}, {ddp::WeightedSet{5, 0.5}, {3, 0.5}}};
    CHECK(sampler.next() == Ids{0, 5});
    CHECK(sampler.locate(6) == ddp::SampleLocation{1, 1});
    sampler.set_weights({0, 1});
    CHECK((sampler.weights() == std::vector{0.0, 1.0} && sampler.dealt() == Ids{1, 1}));
  });
}

TEST_CASE("token files") {
  const test::Scratch scratch;
  const std::string file = scratch / "tokens.bin";
  test::write_file(file, test::bytes_of(std::vector<std::uint16_t>{5, 6, 7}));
  const ddp::TokenDataset one{file, {.length = 2}};
  CHECK(one.batch(Ids{0}).targets == std::vector{6, 7});
  std::array<std::int32_t, 1> token{};
  one.read(2, token);
  CHECK(token[0] == 7);
  CHECK(ddp::TokenDataset{{file, file}, {.length = 2}}.samples() == 2);
  CHECK(ddp::TokenDataset{std::vector{file}, {.length = 2}}.tokens() == 3);
  CHECK(ddp::TokenDataset{std::vector<std::filesystem::path>{file}, {.length = 2}}.tokens() == 3);
}

TEST_CASE("plans") {
  const scaling::Job job{.parameters = 1e9, .bytes = scaling::adam_32_bit};
  CHECK(scaling::state_bytes(job, 8) == scaling::state_bytes({1e9, scaling::adam_16_bit}, 8));
  CHECK(scaling::lowest_fitting_stage(job, 8, 10e9) == scaling::Stage::zero1);
  CHECK(scaling::stages == std::array{scaling::Stage::replicated, scaling::Stage::zero1,
                                      scaling::Stage::zero2, scaling::Stage::zero3});

  const scaling::Prediction newer = scaling::predict(job, scaling::dgx_h100, 16);
  CHECK(newer.step() < scaling::predict(job, scaling::dgx_a100, 16).step());
  CHECK(newer.efficiency() <= 1);
  CHECK(scaling::a100.flops < scaling::h100.flops);
  CHECK(scaling::nvlink3.bandwidth < scaling::nvlink4.bandwidth);
  CHECK(scaling::infiniband_hdr.bandwidth < scaling::infiniband_ndr.bandwidth);

  const scaling::Job deep{
      .parameters = 1e9, .layers = 8, .width = 8, .schedule = scaling::Pipelining::zero_bubble};
  const scaling::Proposal best = scaling::propose(deep, scaling::dgx_h100, 2, 1e5);
  CHECK(best.data * best.mesh().tensor * best.mesh().pipeline == 2);
  CHECK(scaling::activation_bytes(best.job) < best.memory);

  ddp::launch_threads(2, [](ddp::World& world) {
    const scaling::Network network =
        scaling::measure_network(world, {.between = scaling::ethernet}, 1 << 20);
    CHECK(network.collectives == scaling::Collectives::host);
  });
}

}  // namespace

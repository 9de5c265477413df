// Tensors in collective calls and in checkpoints, and SyncBatchNorm.
#include <cstdint>
#include <vector>

#include "tests/torch/tied_net.hpp"

namespace {

namespace nn = torch::nn;
using Doubles = std::vector<double>;
using test::check_mentions;
using test::elements_of;
using test::error_of;
using test::on_threads;
using torch::Tensor;

nn::Sequential make_normalized(ddp::World& world) {
  nn::Sequential net{
      nn::Conv1d{nn::Conv1dOptions{2, 3, 2}.bias(false)},
      ddp::SyncBatchNorm{world, 3},
      nn::Tanh{},
      nn::Flatten{},
      nn::Linear{nn::LinearOptions{6, 4}.bias(false)},
      ddp::SyncBatchNorm{world, nn::BatchNormOptions{4}.momentum(std::nullopt).affine(false)}};
  test::fill_with_noise(*net);
  return net;
}

TEST_CASE_TEMPLATE(
    "SyncBatchNorm on unequal and empty batches follows Python's BatchNorm on one rank", Stage,
    ddp::Replicated, ddp::Zero3) {
  for (const int ranks : {1, 2, 3}) {
    on_threads(ranks, [&](ddp::World& world) {
      nn::Sequential net = make_normalized(world);
      ddp::TorchModel model{net};
      ddp::Trainer trainer{model,
                           world,
                           ddp::Sgd{.lr = 0.1, .momentum = 0.5},
                           ddp::ClipNorm{1},
                           Stage{},
                           ddp::BucketPerTensor{}};
      test::Record record;
      const Tensor samples = test::own_samples(world);
      while (trainer.steps() < 6) {
        record.add(trainer.step([&](ddp::Backward& /*pass*/) {
          const Tensor inputs =
              test::noise_tensor(100 + trainer.steps(), {5, 2, 3}).index({samples});
          const Tensor scores =
              trainer.steps() < 3 ? ddp::run_block(net, inputs) : ddp::recompute(net, inputs);
          const Tensor loss =
              torch::cross_entropy_loss(scores, samples % 4, {}, at::Reduction::Sum);
          loss.backward();
          return ddp::Loss{.sum = loss.item<double>(), .count = samples.size(0)};
        }));
      }
      std::vector<Tensor> all = net->parameters();
      for (const Tensor& buffer : net->buffers()) all.push_back(buffer);
      CHECK(record.distance_from("batch_norm",
                                 trainer.with_values([&] { return elements_of(all); })) < 5e-5);
    });
  }
}

TEST_CASE("SyncBatchNorm keeps its digits far from zero, and evaluates without its peers") {
  on_threads(2, [](ddp::World& world) {
    ddp::SyncBatchNorm norm{world, nn::BatchNormOptions{1}.eps(0).momentum(1)};
    const Tensor input = torch::full({1, 1}, 1e6 + 2 * world.rank());
    CHECK(norm(input).item<double>() == 2 * world.rank() - 1);
    CHECK(norm(torch::ones({0, 1})).numel() == 0);
    CHECK(elements_of({norm->running_mean, norm->running_var}) == Doubles{1e6 + 1, 2});
    check_mentions(error_of([&] { norm(torch::ones({world.rank(), 1})); }),
                   {"more than one value"});
    check_mentions(error_of([&] { norm(torch::ones({2, 3})); }), {"1 channels"});
    norm->eval();
    norm->options.eps(2);
    if (world.rank() == 0) CHECK(norm(input).item<double>() == -0.5);
  });
}

TEST_CASE("a rank that leaves SyncBatchNorm out is named") {
  const auto body = [](ddp::World& world) {
    if (world.rank() == 0) ddp::SyncBatchNorm{world, 1}(torch::ones({2, 1}));
    world.barrier();
  };
  test::check_all_throw(2, body, {"SyncBatchNorm", "barrier"});
}

TEST_CASE("the world's calls take tensors of any type and layout") {
  on_threads(3, [](ddp::World& world) {
    const Tensor grid = torch::arange(6).view({2, 3}).t();
    for (const auto type :
         {torch::kFloat, torch::kBFloat16, torch::kInt, torch::kByte, torch::kComplexFloat}) {
      const Tensor own = (grid + world.rank()).to(type);
      CHECK(world.sum(own).equal((3 * grid + 3).to(type)));
      CHECK(own.equal((grid + world.rank()).to(type)));
      CHECK(world.broadcast(world.rank() == 1 ? own : Tensor{}, 1).equal((grid + 1).to(type)));
    }
    CHECK(world.max(grid == world.rank()).equal(grid < 3));
    CHECK(world.sum(torch::ones({}, torch::requires_grad())).item<double>() == 3);
    const std::vector<Tensor> all = world.all_gather(grid.narrow(0, 0, world.rank()));
    CHECK(all[0].sizes() == at::IntArrayRef{0, 2});
    CHECK(torch::cat(all).equal(torch::tensor({{0, 3}, {0, 3}, {1, 4}})));
    check_mentions(error_of([&] { static_cast<void>(world.sum(grid > 0)); }), {"bool"});
    check_mentions(error_of([&] { static_cast<void>(world.max(Tensor{})); }), {"undefined"});
  });
}

TEST_CASE("a communicator works on tensors in place, whatever each rank's strides are") {
  on_threads(2, [](ddp::World& world) {
    ddp::Host host{world};
    const Tensor grid = torch::arange(9.0F).view({3, 3});
    const Tensor own = world.rank() == 0 ? grid.clone() : grid.t().contiguous().t();
    const auto version = own._version();
    host.all_reduce(own);
    CHECK(own.equal(2 * grid));
    CHECK(own._version() > version);
    CHECK(host.reduce_scatter(own).equal(
        4 * (world.rank() == 0 ? torch::arange(5.0F) : torch::arange(5.0F, 9.0F))));
    host.all_gather(own);
    CHECK(own.equal(4 * grid));

    const Tensor mask = grid > world.rank();
    host.broadcast(mask, 1);
    CHECK(mask.equal(grid > 1));
    world.rank() == 0 ? host.send(grid.t(), 1) : host.receive(own, 0);
    CHECK(own.equal(world.rank() == 0 ? 4 * grid : grid.t()));
    check_mentions(error_of([&] { host.all_reduce(mask); }), {"cannot sum", "Bool"});
  });
}

TEST_CASE("a tensor is a checkpoint's extra") {
  const test::Scratch scratch;
  on_threads(2, [&](ddp::World& world) {
    test::Pair pair;
    ddp::TorchModel model{pair};
    ddp::Trainer trainer{
        model, world, ddp::Sgd{}, ddp::ClipNorm{1}, ddp::Replicated{}, ddp::BucketPerTensor{}};
    const Tensor queue = torch::arange(6).view({2, 3}).t();
    Tensor own = torch::full({}, world.rank(), torch::kBFloat16);
    trainer.save(scratch.path(), queue, ddp::per_rank(own));

    Tensor loaded = torch::zeros({3, 2}, torch::kLong);
    own.fill_(7);
    trainer.load(scratch.path(), loaded, ddp::per_rank(own));
    CHECK(loaded.equal(queue));
    CHECK(own.item<double>() == world.rank());
    loaded = loaded.t();
    check_mentions(error_of([&] { trainer.load(scratch.path(), loaded, ddp::per_rank(own)); }),
                   {"[3, 2]"});
    check_mentions(error_of([&] { trainer.save(scratch.path(), own); }), {"per_rank"});
  });
}

}  // namespace

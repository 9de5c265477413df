// libtorch's tensors on a real GPU. tools/gpu_check builds and runs this.
#include <c10/core/StreamGuard.h>
#include <c10/core/impl/VirtualGuardImpl.h>

#include <cstddef>
#include <cstdint>
#include <tuple>

#include "ddp/nccl.hpp"

#include "tests/torch/support.hpp"

namespace {

using test::noise_tensor;

/// An LSTM, whose weights cuDNN keeps in one storage, and a layer whose weights are apart.
struct Recurrent : torch::nn::Module {
  explicit Recurrent(torch::Device device) {
    const torch::NoGradGuard no_grad;
    for (std::int64_t stream = 0; const torch::Tensor& tensor : parameters())
      tensor.copy_(noise_tensor(stream++, tensor.sizes()) / 4);
    to(device);
  }

  torch::nn::LSTM lstm = register_module("lstm", torch::nn::LSTM{4, 8});
  torch::nn::Linear head = register_module("head", torch::nn::Linear{8, 1});
};

/// Returns the weights after three steps of two micro-batches. They are a tensor since nvcc 13.0
/// with g++ 13 cannot compile this template if it returns a `std::vector<double>`.
template <class Communicator, class Sharding>
torch::Tensor train_recurrent(ddp::World& world, torch::Device device) {
  Recurrent net{device};
  const void* flat = net.lstm->parameters().front().data_ptr();
  ddp::TorchModel model{net};
  ddp::Trainer<ddp::TorchModel, Communicator, Sharding, ddp::Sgd, ddp::BucketPerTensor> trainer{
      model, world, ddp::Sgd{.lr = 0.01}};
  const auto closure = test::descending([&] {
    const torch::Tensor inputs = noise_tensor(100 + trainer.steps(), {5, 3, 4}).to(device);
    return net.head(std::get<0>(net.lstm(inputs))).square().sum();
  });
  while (trainer.steps() < 3) {
    trainer.accumulate(closure);
    trainer.step(closure);
  }
  if (device.is_cuda()) CHECK(net.lstm->parameters().front().data_ptr() == flat);
  return torch::nn::utils::parameters_to_vector(net.parameters()).detach().cpu();
}

TEST_CASE_TEMPLATE("an LSTM keeps cuDNN's storage, and trains as on the CPU, on any stream",
                   Sharding, ddp::Replicated, ddp::Zero2) {
  test::on_threads(1, [](ddp::World& world) {
    const torch::Device gpu{torch::kCUDA, static_cast<torch::DeviceIndex>(ddp::select_gpu(world))};
    const torch::Tensor expected = train_recurrent<ddp::Host, ddp::Replicated>(world, torch::kCPU);
    // cuDNN multiplies in TF32.
    CHECK(train_recurrent<ddp::Nccl, Sharding>(world, gpu).allclose(expected, 0, 1e-3));
    const c10::StreamGuard side{
        c10::impl::VirtualGuardImpl{torch::kCUDA}.getStreamFromGlobalPool(gpu)};
    CHECK(train_recurrent<ddp::Nccl, Sharding>(world, gpu).allclose(expected, 0, 1e-3));
  });
}

/// Returns the weights and the buffers after three steps, with dropout only if `drops` is set.
template <class Communicator, class Sharding, bool UsesTorchOptim = false>
torch::Tensor train_blocks(ddp::World& world, torch::Device device, bool recomputes,
                           bool drops = false) {
  namespace nn = torch::nn;
  nn::Sequential first{nn::Linear{8, 8}, nn::Tanh{}, ddp::SyncBatchNorm{world, 8},
                       nn::Dropout{drops ? 0.5 : 0}};
  nn::Linear second{8, 8};
  nn::ModuleList net{first, second};
  for (std::int64_t stream = 0; const torch::Tensor& tensor : net->parameters())
    tensor.detach().copy_(noise_tensor(stream++, tensor.sizes()));
  net->to(device);
  torch::optim::SGD sgd{net->parameters(), 0.01};  // NOLINT(misc-const-correctness)
  const auto optimizer = [&] {
    if constexpr (UsesTorchOptim) {
      return ddp::TorchOptimizer{sgd};
    } else {
      return ddp::Sgd{.lr = 0.01};
    }
  };
  ddp::TorchModel model{net};
  ddp::Trainer<ddp::TorchModel, Communicator, Sharding, decltype(optimizer()), ddp::BucketPerTensor>
      trainer{model, world, optimizer()};
  while (trainer.steps() < 3) {
    trainer.step([&](ddp::Backward& /*pass*/) {
      for (std::int64_t pass = 0; pass < 2; ++pass) {
        torch::Tensor x = noise_tensor(100 + pass, {5, 8}).to(device);
        x = recomputes ? ddp::recompute(first, x) : ddp::run_block(first, x);
        ddp::run_block(second, x).tanh().sum().backward();
      }
      return ddp::Loss{.count = 10};
    });
  }
  return trainer.with_values(
      [&] { return nn::utils::parameters_to_vector(net->parameters()).detach().cpu(); });
}

TEST_CASE(
    "Zero3, recompute, torch::optim and a second backward pass give the CPU's result, on any "
    "stream") {
  test::on_threads(1, [](ddp::World& world) {
    const torch::Device gpu{torch::kCUDA, static_cast<torch::DeviceIndex>(ddp::select_gpu(world))};
    const torch::Tensor expected =
        train_blocks<ddp::Host, ddp::Replicated>(world, torch::kCPU, false);
    const auto check_all = [&] {
      for (const bool recomputes : {false, true})
        CHECK(train_blocks<ddp::Nccl, ddp::Zero3>(world, gpu, recomputes)
                  .allclose(expected, 0, 1e-4));
      CHECK(train_blocks<ddp::Nccl, ddp::Replicated, true>(world, gpu, true)
                .allclose(expected, 0, 1e-4));
      const torch::Tensor dropped = train_blocks<ddp::Nccl, ddp::Zero3>(world, gpu, false, true);
      CHECK(train_blocks<ddp::Nccl, ddp::Zero3>(world, gpu, true, true).allclose(dropped, 0, 1e-6));
    };
    check_all();
    const c10::StreamGuard side{
        c10::impl::VirtualGuardImpl{torch::kCUDA}.getStreamFromGlobalPool(gpu)};
    check_all();
  });
}

TEST_CASE("the world's calls and SyncBatchNorm take tensors on a GPU, which two ranks may share") {
  test::on_threads(2, [](ddp::World& world) {
    const torch::Tensor own =
        torch::full({1, 1}, 2.0 * world.rank(), torch::kCUDA).requires_grad_();
    CHECK(world.sum(own).is_cuda());
    CHECK(world.sum(own).item<double>() == 2);
    ddp::SyncBatchNorm norm{world, torch::nn::BatchNormOptions{1}.eps(0)};
    norm->to(torch::kCUDA);
    CHECK(norm(own).item<double>() == 2 * world.rank() - 1);
  });
}

TEST_CASE("Nccl takes tensors on its GPU, and refuses those on the CPU") {
  test::on_threads(1, [](ddp::World& world) {
    ddp::Nccl nccl{world};
    const torch::Tensor grid = torch::arange(6.0F).view({2, 3}).t();
    const torch::Tensor own = grid.to(torch::kCUDA);
    nccl.all_reduce(own);
    nccl.all_gather(own);
    nccl.broadcast(own);
    CHECK(nccl.reduce_scatter(own).cpu().equal(grid.flatten()));
    test::check_mentions(test::error_of([&] { nccl.send(grid, 0); }), {"ddp::Host"});
    test::check_mentions(test::error_of([&] { nccl.receive(grid, 0); }), {"ddp::Host"});
  });
}

/// NCCL refuses two ranks on one GPU, so this takes its place for split layers.
struct ThroughHost {
  explicit ThroughHost(ddp::World& group) : host{group} {}

  void all_reduce(const torch::Tensor& x) {
    const torch::Tensor copy = x.cpu();
    host.all_reduce(copy);
    x.copy_(copy);
  }

  void reduce_scatter(const torch::Tensor& x) { all_reduce(x); }

  void all_gather(const torch::Tensor& x) {
    const torch::Tensor copy = x.cpu();
    host.all_gather(copy);
    x.copy_(copy);
  }

  ddp::Host host;
};

/// Returns the gradient of this rank's part of a tied embedding.
template <class Peers>
torch::Tensor split_gradient(const ddp::Mesh& mesh, torch::Device device) {
  const auto parallel = ddp::TensorParallel::with<Peers>(mesh, {.sequence_dimension = 0});
  const ddp::Split vocabulary{mesh, 7};
  const torch::Tensor table =
      ddp::part_of(noise_tensor(0, {7, 3}).to(device), vocabulary.along(0)).requires_grad_();
  const torch::Tensor ids = torch::arange(5, device);
  const torch::Tensor x = parallel.embedding(table, ids, vocabulary);
  parallel.cross_entropy(torch::linear(parallel.share(x), table), ids + 2, vocabulary).backward();
  return table.grad().cpu();
}

TEST_CASE("split layers give the CPU's gradients on a GPU, which two ranks may share") {
  test::on_threads(2, [](ddp::World& world) {
    const ddp::Mesh mesh{world, {.tensor = 2}};
    CHECK(split_gradient<ThroughHost>(mesh, torch::kCUDA)
              .allclose(split_gradient<ddp::Host>(mesh, torch::kCPU), 0, 1e-5));
  });
}

// This comes last, since libtorch keeps the memory.
TEST_CASE("the library gets memory that libtorch has freed and still caches") {
  test::on_threads(1, [](ddp::World& world) {
    constexpr std::int64_t gibibyte = 1 << 30;
    const ddp::Nccl nccl{world};
    const torch::nn::Linear net{1, 1};
    const ddp::TorchModel model{net};
    std::size_t free = 0;
    std::size_t total = 0;
    REQUIRE(cudaMemGetInfo(&free, &total) == cudaSuccess);
    torch::ones(static_cast<std::int64_t>(free) - gibibyte,
                torch::dtype(torch::kByte).device(torch::kCUDA));
    const ddp::Memory memory = nccl.allocate(2 * gibibyte);
    const torch::Tensor bytes = torch::from_blob(memory.as<std::byte>().data(), {2 * gibibyte},
                                                 torch::dtype(torch::kByte).device(torch::kCUDA));
    CHECK(bytes.max().item<int>() == 0);
  });
}

}  // namespace

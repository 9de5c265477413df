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

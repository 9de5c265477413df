// The guard of compatibility for <ddp/torch.hpp>.
#include <concepts>
#include <cstdint>
#include <functional>
#include <optional>
#include <string>

#include "tests/torch/support.hpp"

// After the above, which must come before doctest.
#include "tests/surface/fields.hpp"

static_assert(requires(ddp::TorchModel model, void (&visit)()) { model.visit_parameters(visit); });

static_assert(std::same_as<ddp::TorchOptimizer::Role, ddp::role::Optimizer>);
static_assert(std::same_as<ddp::TorchOptimizer::Device, ddp::Cpu>);
static_assert(ddp::TorchOptimizer::state_names.empty());
static_assert(requires(ddp::TorchOptimizer policy, ddp::WholeTensor<float, 0, 1> tensor,
                       ddp::StateVisitor visit) {
  policy.coefficients(ddp::UpdateContext{});
  policy.update_tensor(tensor);
  policy.apply_gradients(1.0);
  policy.visit_state(visit);
});
static_assert(requires(torch::Tensor tensor, torch::optim::StepLR steps,
                       torch::optim::ReduceLROnPlateauScheduler plateau, ddp::StateVisitor visit) {
  ddp::visit_state(tensor, visit);
  ddp::visit_state(steps, visit);
  ddp::visit_state(plateau, visit);
});
static_assert(requires(ddp::Trainer<ddp::TorchModel> trainer, int (&function)()) {
  { trainer.evaluate(function) } -> std::same_as<int>;
});
static_assert(requires(ddp::Host host, torch::Tensor tensor) {
  host.all_reduce(tensor);
  host.reduce_scatter(tensor);
  host.all_gather(tensor);
  host.broadcast(tensor, 0);
  host.send(tensor, 0);
  host.receive(tensor, 0);
});

// Only a check of the whole surface has CUDA and libtorch together. cuda_test.cu runs these calls.
#if defined(DDP_TEST_ON_CUDA)
static_assert(requires(ddp::Nccl nccl, torch::Tensor tensor) {
  nccl.all_reduce(tensor);
  nccl.reduce_scatter(tensor);
  nccl.all_gather(tensor);
  nccl.broadcast(tensor, 0);
  nccl.send(tensor, 0);
  nccl.receive(tensor, 0);
});
#endif

static_assert(requires(ddp::Forward& pass, ddp::Backward& back, ddp::TorchStage stage) {
  ddp::TorchStage{pass};
  stage.send(stage.receive());
  stage.report(torch::Tensor{}, 1);
  stage(back);
});

static_assert(requires(const ddp::Mesh& mesh, ddp::TensorParallel parallel, ddp::Split split,
                       torch::Tensor x, torch::nn::LayerNorm norm, int (&function)()) {
  ddp::TensorParallel{mesh, {.sequence_dimension = 1}};
  { ddp::TensorParallel::with<ddp::Host>(mesh) } -> std::same_as<ddp::TensorParallel>;
  { parallel.mesh() } -> std::same_as<const ddp::Mesh&>;
  { parallel.splits_sequences() } -> std::same_as<bool>;
  parallel.sequence_part(parallel.sum(parallel.share(x)));
  parallel.embedding(x, x, split, -1, true);
  parallel.cross_entropy(x, x, split, -100);
  { parallel.with_own_random(torch::kCPU, function) } -> std::same_as<int>;
  ddp::mark(ddp::part_of(x, split.along(0)), ddp::partial_gradient);
  ddp::mark(norm, ddp::partial_gradient);
  ddp::ColumnLinear{parallel, 4, split, false}(x);
  ddp::RowLinear{parallel, split, 4, false}(x);
  ddp::SplitEmbedding{parallel, split, 4} -> logits(x);
});

TEST_CASE("TorchModel's public names") {
  test::fields<ddp::TensorParallelOptions>().next<std::optional<std::int64_t>>(
      &ddp::TensorParallelOptions::sequence_dimension, std::nullopt);
  using Choose = std::function<ddp::ParameterOptions(const std::string&, const at::Tensor&)>;
  test::fields<ddp::TorchOptions>()
      .next<Choose>(&ddp::TorchOptions::parameter_options)
      .next<bool>(&ddp::TorchOptions::overlap, true)
      .next<std::function<void(const std::string&, const at::Tensor&)>>(
          &ddp::TorchOptions::initialize);

  torch::nn::Linear linear{2, 3};
  ddp::TorchModel from_holder{linear};
  ddp::TorchModel from_module{*linear, {.overlap = false}};
  ddp::TorchModel from_pointer{linear.ptr()};
  for (ddp::TorchModel* model : {&from_holder, &from_module, &from_pointer}) {
    test::InlineModel forwarding{[&](auto& visit) { model->visit_parameters(visit); }};
    int count = 0;
    ddp::for_each_parameter(forwarding, [&](const auto&) { ++count; });
    CHECK(count == 2);
  }
}

TEST_CASE("the public names for blocks, optimizers and tensors") {
  static_assert(ddp::Optimizer<ddp::TorchOptimizer>);
  const ddp::TorchModel scripted{torch::jit::Module{"Empty"}};
  test::on_threads(1, [](ddp::World& world) {
    ddp::SyncBatchNorm norm{world, 1};
    const torch::Tensor x = torch::tensor({{0.0F}, {2.0F}});
    CHECK(ddp::recompute(norm, x).equal(ddp::run_block(norm, x)));

    CHECK(world.max(world.sum(world.broadcast(world.all_gather(x).front()))).equal(x));

    torch::optim::SGD sgd{norm->parameters(), 0.5};
    const ddp::TorchOptimizer policy{sgd};
    CHECK(policy.lr == 0.5);
    ddp::to_meta(*norm);
    CHECK(norm->weight.is_meta());
  });
}

// The guard of compatibility for <ddp/torch.hpp>.
#include <functional>
#include <string>
#include <type_traits>

#include "tests/torch/support.hpp"

// After the above, which must come before doctest.
#include "tests/surface/fields.hpp"

static_assert(requires(ddp::TorchModel model, void (&visit)()) { model.visit_parameters(visit); });

TEST_CASE("TorchModel's public names") {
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
  static_assert(std::is_constructible_v<ddp::TorchModel, torch::jit::Module>);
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

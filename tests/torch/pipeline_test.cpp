// A libtorch model that is cut into stages, against plain libtorch.
#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "examples/policies/gpipe.hpp"
#include "tests/torch/support.hpp"

namespace {

using torch::Tensor;
using Doubles = std::vector<double>;

constexpr int parts = 4;

/// Four parts, of which the second has no parameters, and the last uses the first one's table.
struct Chain : torch::nn::Module {
  /// `mesh` may be null.
  explicit Chain(const ddp::Mesh* mesh) {
    const auto add = [&](std::vector<int> users, const std::string& name,
                         torch::IntArrayRef shape) {
      for (const int part : users) {
        if (weights.contains(name) ||
            (mesh != nullptr && !mesh->holds(part * mesh->stages() / parts)))
          continue;
        weights[name] =
            register_parameter(name, test::noise_tensor(name[0], shape).to(torch::kDouble) / 2);
        if (users.size() > 1) ddp::mark(weights[name], ddp::tied);
      }
    };
    add({0, 3}, "table", {7, 4});
    add({0}, "kernel", {4, 4, 1});
    add({2}, "matrix", {4, 4});
    add({2}, "bias", {4});
    add({2}, "unused", {2});
  }

  /// Turns the activation, a residual and a mask into those for the next part.
  void run(int part, Tensor& x, Tensor& residual, Tensor& mask) {
    if (part == 0) {
      mask = x.gt(0).unsqueeze(1);
      residual = torch::embedding(weights["table"], x);
      x = torch::conv1d(residual.t(), weights["kernel"]).t();
    } else if (part == 1) {
      x = x.tanh_() * mask;
    } else if (part == 2) {
      x = torch::linear(x, weights["matrix"], weights["bias"]);
      if (x.requires_grad()) x.register_hook([](const Tensor& gradient) { return gradient * 2; });
      x = ddp::recompute([](const Tensor& y, const Tensor& w) { return y.sin().mm(w); }, x,
                         weights["matrix"]);
    } else {
      x = torch::linear(x + residual, weights["table"]);
    }
  }

  std::map<std::string, Tensor> weights;
};

Tensor ids_of(std::int64_t number) { return torch::arange(2 + number % 3).square() * number % 7; }
Tensor loss_of(const Tensor& logits, std::int64_t number) {
  return torch::cross_entropy_loss(logits, ids_of(number).roll(1), {}, at::Reduction::Sum);
}

Doubles train_plain(Chain& net) {
  Doubles seen;
  torch::optim::SGD sgd{net.parameters(), torch::optim::SGDOptions{0.1}.weight_decay(0.1)};
  for (std::int64_t step = 0; step < 3; ++step) {
    Tensor loss = torch::zeros({}, torch::kDouble);
    for (std::int64_t number = 3 * step; number < 3 * step + 3; ++number) {
      Tensor x = ids_of(number), residual, mask;
      for (int part = 0; part < parts; ++part) net.run(part, x, residual, mask);
      loss = loss + loss_of(x, number) / 9;
    }
    sgd.zero_grad();
    loss.backward();
    seen.insert(seen.end(),
                {loss.item<double>(), torch::nn::utils::clip_grad_norm_(net.parameters(), 1e9)});
    sgd.step();
  }
  return seen;
}

ddp::TorchStage run_stage(Chain& net, int stages, std::int64_t number, ddp::Forward& pass) {
  const c10::AutoGradMode unchanged{c10::GradMode::is_enabled()};  // It ends before the stage does.
  ddp::TorchStage stage{pass};
  Tensor x = ids_of(number), residual, mask;
  if (!pass.is_first()) {
    for (Tensor* input : {&x, &residual, &mask}) *input = stage.receive();
    CHECK(!stage.receive().defined());
  }
  for (int part = 0; part < parts; ++part) {
    if (part * stages / parts == pass.stage()) net.run(part, x, residual, mask);
  }
  CHECK(x.requires_grad() != pass.is_evaluation());
  if (pass.is_last()) {
    stage.report(loss_of(x, number), x.size(0));
  } else {
    for (const Tensor& output : {x, residual, mask, Tensor{}}) stage.send(output);
  }
  return stage;
}

template <class... Policies>
void check_pipeline(int ranks, const ddp::MeshOptions& options) {
  Chain plain{nullptr};
  const Doubles expected = train_plain(plain);
  test::on_threads(ranks, [&](ddp::World& world) {
    const ddp::Mesh mesh{world, options};
    Chain net{&mesh};
    ddp::TorchModel model{net};
    ddp::Trainer trainer{model, mesh, ddp::Fp64{}, ddp::Sgd{.lr = 0.1, .weight_decay = 0.1},
                         Policies{}...};
    const int own = mesh.data().size() == 1 ? 3 : 2 - mesh.data().rank();
    const auto forward = [&](ddp::Forward& pass) {
      return run_stage(net, mesh.stages(),
                       3 * trainer.steps() + 2 * mesh.data().rank() + pass.micro_batch(), pass);
    };
    Doubles seen;
    while (trainer.steps() < 3) {
      const ddp::Loss before = trainer.evaluate(own, forward);
      const ddp::StepReport report = trainer.step(own, forward);
      CHECK(before.sum / before.count == doctest::Approx(report.loss));
      seen.insert(seen.end(), {report.loss, report.grad_norm});
    }
    CHECK(test::distance(seen, expected) < 1e-10);
    for (const auto& [name, weight] : net.weights)
      CHECK(torch::allclose(weight, plain.weights.at(name), 0, 1e-10));
  });
}

}  // namespace

TEST_CASE("libtorch stages give plain libtorch's losses, norms and weights") {
  check_pipeline<ddp::ZeroBubble>(1, {});
  check_pipeline<ddp::ZeroBubble>(1, {.stages = 4});
  check_pipeline<ddp::ZeroBubble>(4, {.pipeline = 4});
  check_pipeline<ddp::ZeroBubble>(4, {.pipeline = 2, .stages = 4});
  check_pipeline<ddp::Zero2>(4, {.pipeline = 2});
  check_pipeline<ddp::Zero2>(2, {.pipeline = 2, .stages = 4});
}

TEST_CASE("a split backward pass leaves only a trainer's weights to its second part") {
  Chain net{nullptr};
  Tensor received;
  const ddp::detail::GradientHook hook{net.weights["matrix"],
                                       [&](const Tensor& gradient) { received = gradient; }};
  const Tensor x = test::noise_tensor(1, {3, 4}).to(torch::kDouble).requires_grad_();
  const Tensor y = torch::linear(x, net.weights["matrix"]).sum();
  ddp::detail::SplitBackward split{
      {{torch::autograd::impl::gradient_edge(y)}, {torch::ones_like(y)}}};
  CHECK(!received.defined());
  const Tensor expected = net.weights["matrix"].sum(0).expand({3, 4});
  CHECK(torch::allclose(x.grad(), expected));
  split.finish();
  CHECK(torch::allclose(x.grad(), expected));
  CHECK(torch::allclose(received, x.sum(0).expand({4, 4})));
}

TEST_CASE("each pass of a pipeline draws its own random numbers, whatever the schedule") {
  const auto drawn_under = [](auto schedule, int stages = 2) {
    std::map<std::int64_t, double> drawn;
    test::on_threads(1, [&](ddp::World& world) {
      const ddp::Mesh mesh{world, {.stages = stages}};
      Chain net{&mesh};
      ddp::TorchModel model{net};
      ddp::Trainer trainer{model, mesh, ddp::Fp64{}, schedule};
      trainer.step(3, [&](ddp::Forward& pass) {
        drawn[2 * pass.micro_batch() + pass.stage()] = torch::rand({}).item<double>();
        return run_stage(net, stages, pass.micro_batch(), pass);
      });
    });
    return drawn;
  };
  const std::map<std::int64_t, double> drawn = drawn_under(ddp::ZeroBubble{});
  CHECK(drawn == drawn_under(GPipe{}));
  CHECK(drawn_under(ddp::ZeroBubble{}, 1) == drawn_under(GPipe{}, 1));
  CHECK(drawn.at(0) != drawn.at(1));
  CHECK(drawn.at(0) != drawn.at(2));
}

// What ddp::TorchModel makes of a module's tensors, and of what autograd does to them.
#include <atomic>
#include <chrono>
#include <concepts>
#include <memory>
#include <string>
#include <thread>
#include <vector>

#include "tests/torch/support.hpp"

namespace {

using Doubles = std::vector<double>;
using test::check_mentions;
using test::descending;
using test::elements_of;
using test::error_of;
using test::on_threads;
using test::Pair;

/// Counts the buckets that have been reduced.
struct Counting : ddp::Host {
  using Host::Host;

  template <class T>
  void reduce_bucket(const ddp::GradientBucket<T>& bucket) {
    all_reduce(bucket.gradients);
    ++*buckets;
  }

  std::shared_ptr<std::atomic<int>> buckets = std::make_shared<std::atomic<int>>(0);
};

template <class M = ddp::TorchModel, class Precision = ddp::Fp32>
using Trainer = ddp::Trainer<M, ddp::Sgd, ddp::BucketPerTensor, Counting, Precision>;
constexpr ddp::Sgd unit_sgd{.lr = 1};

TEST_CASE("a gradient travels while autograd is still at work, on whichever thread that is") {
  on_threads(2, [](ddp::World& world) {
    Pair pair;
    const torch::Tensor head = pair.register_parameter("head", torch::ones(1));
    ddp::TorchModel model{pair};
    Trainer<> trainer{model, world, unit_sgd};
    head.set_requires_grad(false);  // Its bucket goes first, and must not hold up the next.
    pair.a.register_hook([&](const torch::Tensor& gradient) {
      const auto deadline = std::chrono::steady_clock::now() + std::chrono::seconds{30};
      while (*trainer.communicator().buckets < 2 && std::chrono::steady_clock::now() < deadline)
        std::this_thread::yield();
      CHECK(*trainer.communicator().buckets == 2);
      return gradient * 2;
    });
    trainer.step([&](ddp::Backward& /*pass*/) {
      const torch::Tensor first = pair.a.sum();
      const torch::Tensor loss = first * pair.b.sum();
      std::thread{[&] { loss.backward(); }}.join();
      return ddp::Loss{.count = 1};
    });
    CHECK(pair.values() == Doubles{-5, -4, 0});
  });
}

TEST_CASE("micro-batches add up, whatever zero_grad does to the module") {
  for (const bool overlap : {true, false}) {
    on_threads(2, [&](ddp::World& world) {
      Pair pair;
      ddp::TorchModel model{pair, {.overlap = overlap}};
      Trainer<> trainer{model, world, unit_sgd};
      for (const bool set_to_none : {true, false}) {
        if (world.rank() == 0) trainer.accumulate(descending([&] { return 3 * pair.a.sum(); }));
        pair.zero_grad(set_to_none);
        trainer.step(descending([&] {
          pair.zero_grad(set_to_none);
          return pair.a.sum() * 3 + pair.b.sum() * 6;
        }));
      }
      CHECK(pair.values() == Doubles{-5, -4, -5});
    });
  }
}

TEST_CASE("clipping by hand is refused, unless overlap is off") {
  const auto clip = [](ddp::World& world, bool overlap, bool by_norm) {
    Pair pair;
    ddp::TorchModel model{pair, {.overlap = overlap}};
    Trainer<> trainer{model, world, unit_sgd};
    const auto closure = [&](ddp::Backward& /*pass*/) {
      (pair.b.sum() * 8).backward();
      if (by_norm) torch::nn::utils::clip_grad_norm_(pair.parameters(), 2);
      if (!by_norm) torch::nn::utils::clip_grad_value_(pair.parameters(), 2);
      return ddp::Loss{.count = 1};
    };
    trainer.accumulate(closure);
    trainer.step(closure);
    CHECK(test::distance(pair.values(), {1, 2, 1}) < 1e-6);
  };
  for (const bool by_norm : {true, false}) {
    on_threads(2, [&](ddp::World& world) { clip(world, false, by_norm); });
    test::check_all_throw(2, [&](ddp::World& world) { clip(world, true, by_norm); },
                          {"a gradient changed", ".overlap = false"});
  }
}

TEST_CASE("autocast's copies of the weights are never stale, and never cut a gradient off") {
  on_threads(1, [](ddp::World& world) {
    torch::nn::Linear net{torch::nn::LinearOptions{1, 1}.bias(false)};
    torch::nn::init::ones_(net->weight);
    ddp::TorchModel model{net};
    ddp::Trainer trainer{model, world, ddp::Sgd{.lr = 0.25}, ddp::Ema{.decay = 0.5}};
    const auto square = [&] {
      at::autocast::set_autocast_enabled(torch::kCPU, true);
      const torch::Tensor output = net(torch::ones({1, 1}));
      at::autocast::set_autocast_enabled(torch::kCPU, false);
      return output.to(torch::kFloat).square().sum();
    };
    for (const double weight : {0.5, 0.25, 0.125}) {
      trainer.step(descending(square));
      const torch::NoGradGuard evaluating;
      CHECK(square().item<double>() == weight * weight);
    }
    const torch::NoGradGuard evaluating;
    CHECK(trainer.with_average(square).item<double>() == 0.25 * 0.25);
    CHECK(square().item<double>() == 0.125 * 0.125);
    trainer.freeze("*");
    CHECK(trainer.step([](ddp::Backward&) { return ddp::Loss{.count = 1}; }).grad_norm == 0);
  });
}

/// Two parameters in one storage with a gap, as cuDNN keeps an RNN's, and one that is apart.
struct Flattened : torch::nn::Module {
  torch::Tensor flat = torch::tensor({1.0F, 2.0F, 7.0F, 3.0F});
  torch::Tensor b = register_parameter("b", flat.narrow(0, 3, 1).detach());
  torch::Tensor a = register_parameter("a", flat.narrow(0, 0, 2).detach());
  torch::Tensor apart = register_parameter("apart", torch::ones(1));
};

TEST_CASE_TEMPLATE("parameters that share a storage stay in it", Stage, ddp::Replicated, ddp::Zero1,
                   ddp::Zero2) {
  const test::Scratch scratch;
  on_threads(2, [&](ddp::World& world) {
    Flattened net;
    net.flat[0] += world.rank();  // Rank 0's values count.
    ddp::TorchModel model{net};
    const auto closure = descending(
        [&] { return (net.a.sum() + 2 * net.b.sum() + net.apart.sum()) * (2 * world.rank()); });
    {
      ddp::Trainer trainer{model, world, unit_sgd, Stage{},
                           ddp::TunedBuckets{.steps = 1, .log = nullptr}};
      trainer.step(closure);
      trainer.save(scratch.path());
      while (trainer.steps() < 5) trainer.step(closure);
      CHECK(elements_of({net.flat, net.apart}) == Doubles{-4, -3, 7, -7, -4});
    }
    ddp::Trainer trainer{model, world, unit_sgd, Stage{},
                         ddp::TunedBuckets{.steps = 0, .log = nullptr}};
    trainer.load(scratch.path());
    CHECK(elements_of({net.flat, net.apart}) == Doubles{0, 1, 7, 1, 0});
    trainer.step(closure);
    CHECK(elements_of({net.flat, net.apart}) == Doubles{-1, 0, 7, -1, -1});
    CHECK(net.a.is_alias_of(net.flat));
  });
}

TEST_CASE("a libtorch for CUDA has the function that gives its current stream") {
  CHECK((ddp::detail::find_symbol("aoti_torch_get_current_cuda_stream") != nullptr) ==
        at::detail::getCUDAHooks().hasCUDART());
}

TEST_CASE("a module in float16 is trained with a loss scale") {
  on_threads(2, [](ddp::World& world) {
    Pair pair;
    pair.to(torch::kHalf);
    ddp::TorchModel model{pair};
    Trainer<ddp::TorchModel, ddp::Fp16> trainer{model, world, unit_sgd};
    ddp::StepReport report;
    while (trainer.steps() < 1) {
      report = trainer.step([&](ddp::Backward& pass) {
        (pair.a.to(torch::kFloat).sum() * pass.loss_scale()).backward();
        return ddp::Loss{.count = 1};
      });
    }
    CHECK(report.loss_scale == 16384);  // Two ranks' sum of anything more is beyond 65,504.
    CHECK(pair.values() == Doubles{0, 1, 3});
  });
}

TEST_CASE("a parameter is left alone, momentum and decay included, only if no rank used it") {
  on_threads(2, [](ddp::World& world) {
    Pair pair;
    ddp::TorchModel model{pair};
    Trainer<> trainer{model, world, ddp::Sgd{.lr = 1, .momentum = 0.5, .weight_decay = 0.25}};
    const auto step = [&](bool uses_b) {
      trainer.step(descending([&] { return uses_b ? pair.b.sum() / 2 : pair.a.sum(); }));
      return pair.b.item<double>();
    };
    CHECK(step(false) == 3);
    CHECK(step(world.rank() == 1) == 2);  // The velocity is 0.25 + 0.25 * 3.
    CHECK(step(false) == 2);
    CHECK(step(true) == 0.5);  // Now it is 0.5 * 1 + 0.5 + 0.25 * 2.
  });
}

TEST_CASE("a frozen parameter comes from rank 0 and stays, and may thaw if it was trained") {
  on_threads(2, [](ddp::World& world) {
    Pair pair;
    pair.b.detach().add_(world.rank());
    pair.b.set_requires_grad(false);
    ddp::TorchModel model{pair};
    Trainer<> trainer{model, world, ddp::Sgd{.lr = 1, .weight_decay = 0.5}};
    const torch::Tensor other = torch::ones({}, torch::requires_grad());
    const auto closure = descending([&] { return (pair.a * pair.b).sum() * other; });
    pair.a.set_requires_grad(false);
    trainer.step(closure);
    CHECK(pair.values() == Doubles{1, 2, 3});
    pair.a.set_requires_grad(true);
    trainer.step(closure);
    CHECK(pair.values() == Doubles{-2.5, -2, 3});
    pair.b.set_requires_grad(true);
    check_mentions(error_of([&] { trainer.step(closure); }), {"'b' was frozen"});
  });
}

TEST_CASE("tied parameters stay one, whether they are one tensor or two on the same memory") {
  for (const bool is_one_tensor : {true, false}) {
    on_threads(2, [&](ddp::World& world) {
      Pair pair;
      const torch::Tensor twin =
          pair.register_parameter("twin", is_one_tensor ? pair.a : pair.a.detach());
      ddp::TorchModel model{pair};
      Trainer<> trainer{model, world, unit_sgd};
      trainer.step(descending([&] { return pair.a.sum() + 2 * twin.sum(); }));
      CHECK(pair.values() == Doubles{-2, -1, 3});
      trainer.step(descending([&] { return twin.sum(); }));
      trainer.step(descending([&] { return pair.b.sum(); }));
      CHECK(pair.values() == Doubles{-3, -2, 2});
      CHECK(twin.data_ptr() == pair.a.data_ptr());
    });
  }
}

TEST_CASE("changing grad() after a backward pass is refused by name, unless overlap is off") {
  const auto clear_between = [](ddp::World& world, bool overlap) {
    Pair pair;
    ddp::TorchModel model{pair, {.overlap = overlap}};
    Trainer<> trainer{model, world, unit_sgd};
    trainer.step([&](ddp::Backward& /*pass*/) {
      pair.a.sum().backward();
      pair.zero_grad();
      pair.a.sum().backward();
      pair.a.mutable_grad() *= 3;
      pair.b.mutable_grad() = torch::tensor({5.0F});
      return ddp::Loss{.count = 1};
    });
    CHECK(pair.values() == Doubles{-2, -1, -2});
  };
  on_threads(2, [&](ddp::World& world) { clear_between(world, false); });
  test::check_all_throw(2, [&](ddp::World& world) { clear_between(world, true); },
                        {"the gradient of 'a' changed", ".overlap = false"});
}

TEST_CASE_TEMPLATE(
    "a second backward pass adds up on the wire's type, beside hand-written gradients", Policy,
    ddp::Bf16, ddp::Reproducible, ddp::Zero1) {
  on_threads(2, [](ddp::World& world) {
    Pair pair;
    if (std::same_as<Policy, ddp::Bf16>) pair.to(torch::kBFloat16);
    ddp::TorchModel module{pair};
    std::vector<float> w{1, 1};
    std::vector<float> dw(2);
    test::InlineModel model{[&](auto& visit) {
      visit("module", module);
      visit("used", w[0], dw[0]);
      visit("unused", w[1], dw[1]);
    }};
    ddp::Trainer trainer{model, world, ddp::Sgd{.lr = 1, .weight_decay = 1}, Policy{}};
    const auto closure = [&](ddp::Backward& pass) {
      pair.a.sum().backward();
      dw[0] += 2;
      pass.ready(dw[0]);
      pass.unused(dw[1]);
      if (world.rank() == 1) (4 * pair.a.sum() + 8 * pair.b.sum()).backward();
      return ddp::Loss{.count = 1};
    };
    // The decay cancels the old weights, so each step leaves minus the mean gradient.
    for (int step = 0; step < 3; ++step) {
      if (step > 0) trainer.accumulate(closure);
      trainer.step(closure);
      CHECK(pair.values() == Doubles{-3, -3, -4});
      CHECK(w == std::vector<float>{-2, 1});
    }
  });
}

TEST_CASE(
    "buckets leave in the order in which they are complete, and an unused one holds up none") {
  on_threads(2, [](ddp::World& world) {
    Pair pair;
    const torch::Tensor last = pair.register_parameter("last", torch::ones(1));
    pair.register_parameter("unused", torch::ones(1));
    ddp::TorchModel model{pair};
    Trainer<> trainer{model, world, ddp::Sgd{.lr = 0}};
    // The plan has the order unused, last, b, a. The gradient of `last` waits for some of those.
    int expected = 1;
    last.register_hook([&](const torch::Tensor& /*gradient*/) {
      const auto deadline = std::chrono::steady_clock::now() + std::chrono::seconds{30};
      while (*trainer.communicator().buckets < expected &&
             std::chrono::steady_clock::now() < deadline)
        std::this_thread::yield();
      CHECK(*trainer.communicator().buckets == expected);
    });
    const auto closure = descending([&] {
      torch::Tensor x = last.exp();
      x = x * pair.b;
      return (x * pair.a).sum();
    });
    trainer.step(closure);
    expected = 4 + 3;
    trainer.step(closure);
  });
}

TEST_CASE("a gradient penalty, which differentiates twice, adds only the outer gradient") {
  on_threads(2, [](ddp::World& world) {
    Pair pair;
    ddp::TorchModel model{pair};
    Trainer<> trainer{model, world, unit_sgd};
    trainer.step(descending([&] {
      const auto inner = torch::autograd::grad({pair.a.pow(2).sum()}, {pair.a}, {}, true, true);
      return inner.front().pow(2).sum();  // 4 a^2
    }));
    CHECK(pair.values() == Doubles{-7, -14, 3});
  });
}

TEST_CASE("a GAN's two modules each have a trainer, and one's pass goes through the other") {
  on_threads(2, [](ddp::World& world) {
    Pair generator;
    Pair critic;
    ddp::TorchModel g_model{generator};
    ddp::TorchModel c_model{critic};
    Trainer<> g_trainer{g_model, world, unit_sgd};
    Trainer<> c_trainer{c_model, world, unit_sgd};
    const auto closure = descending([&] { return (generator.b * critic.a).sum(); });
    for (int step = 0; step < 2; ++step) {
      c_trainer.step(closure);
      g_trainer.step(closure);
    }
    CHECK(critic.values() == Doubles{-8, -7, 3});
    CHECK(generator.values() == Doubles{1, 2, 21});
  });
}

TEST_CASE("modules may be parts of a larger model, and outlive both it and its trainers") {
  on_threads(2, [](ddp::World& world) {
    Pair left;
    Pair right;
    const auto closure = descending([&] { return left.a.sum() + right.b.sum(); });
    for (int round = 0; round < 2; ++round) {
      struct Both {
        ddp::TorchModel left, right;
      } parts{ddp::TorchModel{left}, ddp::TorchModel{right}};
      test::InlineModel model{[&](auto& visit) {
        visit("left", parts.left);
        visit("right", parts.right);
      }};
      for (int i = 0; i < 2; ++i) Trainer<decltype(model)>{model, world, unit_sgd}.step(closure);
    }
    CHECK(left.values() == Doubles{-3, -2, 3});
    CHECK(right.values() == Doubles{1, 2, -1});
    left.zero_grad();
    left.a.sum().backward();
    CHECK(elements_of({left.a.grad()}) == Doubles{1, 1});
  });
}

TEST_CASE("transposed, strided, complex, empty and 16-bit tensors are trained") {
  on_threads(2, [](ddp::World& world) {
    torch::nn::Module module;
    const torch::Tensor grid = torch::arange(6.0F).view({2, 3});
    const std::vector tensors{module.register_parameter("transposed", grid.clone().t()),
                              module.register_parameter("strided", grid.clone().select(1, 1)),
                              module.register_parameter("narrow", grid.to(torch::kBFloat16)),
                              module.register_parameter("empty", torch::zeros({0, 3}))};
    const torch::Tensor complex = module.register_parameter("z", torch::complex(grid, -grid));
    module.register_buffer("mask", grid > 2);
    ddp::TorchModel model{module};
    Trainer<ddp::TorchModel, ddp::Bf16> trainer{model, world, ddp::Sgd{.lr = 0.25}};
    trainer.step(descending([&] {
      torch::Tensor loss = torch::view_as_real(complex).pow(2).sum();
      for (const torch::Tensor& tensor : tensors) loss = loss + tensor.pow(2).sum();
      return loss;
    }));
    CHECK(elements_of(tensors) == elements_of({grid.t() / 2, grid.select(1, 1) / 2, grid / 2}));
    CHECK(torch::equal(complex, torch::complex(grid, -grid) / 2));
  });
}

TEST_CASE("large gradients arrive whole, in whichever layout autograd makes them") {
  on_threads(2, [](ddp::World& world) {
    torch::nn::Module module;
    const torch::Tensor w = module.register_parameter("w", torch::zeros({300, 300}));
    const torch::Tensor x = torch::arange(90'000.0F).view({300, 300});
    ddp::TorchModel model{module};
    Trainer<> trainer{model, world, unit_sgd};
    trainer.step(descending([&] { return (w * x).sum(); }));
    trainer.step(descending([&] { return (w.t() * x).sum(); }));
    trainer.step(descending([&] { return w.sum(); }));
    const torch::Tensor rows = torch::arange(300);
    trainer.step(
        descending([&] { return torch::embedding(w, rows, -1, false, /*sparse=*/true).sum(); }));
    CHECK(torch::equal(w, -(x + x.t() + 2)));
  });
}

TEST_CASE("options go by name, and a visitor sees the names of a state_dict") {
  on_threads(1, [](ddp::World& world) {
    const auto outer = std::make_shared<torch::nn::Module>();
    const auto pair = outer->register_module("inner", std::make_shared<Pair>());
    const auto options = [](const std::string& name, const torch::Tensor& /*tensor*/) {
      return ddp::ParameterOptions{.lr_scale = name == "inner.b" ? 4.0 : 1.0};
    };
    ddp::TorchModel model{outer, {.parameter_options = options}};
    Trainer<> trainer{model, world, unit_sgd};
    trainer.step(descending([&] { return pair->a.sum() + pair->b.sum(); }));
    CHECK(pair->values() == Doubles{0, 1, -1});
    std::string names;
    ddp::for_each_parameter(model, [&](const auto& parameter) { names += parameter.name; });
    CHECK(names == "inner.ainner.b");
  });
}

}  // namespace

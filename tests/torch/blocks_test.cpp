// Zero3 for libtorch's modules, and activation checkpointing.
#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>
#include <tuple>
#include <vector>

#include "tests/torch/tied_net.hpp"

namespace {

namespace nn = torch::nn;
using Doubles = std::vector<double>;
using test::check_mentions;
using test::descending;
using test::elements_of;
using test::error_of;
using test::on_threads;
using test::TiedNet;
using torch::Tensor;

template <class Stage>
using Trainer = ddp::Trainer<ddp::TorchModel, ddp::Sgd, ddp::ClipNorm, ddp::SizedBuckets, Stage>;
constexpr ddp::Sgd sgd{.lr = 0.1, .momentum = 0.5};
constexpr ddp::ClipNorm clipping{1};
constexpr ddp::SizedBuckets small{.bytes = 1};

TEST_CASE_TEMPLATE(
    "tied and shared weights follow Python, recomputed or not, in any number of backward passes",
    Stage, ddp::Replicated, ddp::Zero1, ddp::Zero2, ddp::Zero3) {
  for (const int ranks : {1, 3}) {
    for (const int variant : {0, 1, 2, 3}) {
      on_threads(ranks, [&](ddp::World& world) {
        TiedNet net;
        net.recomputes = variant % 2 == 1;
        // Two of three ranks then make one backward pass, and the other two.
        if (variant >= 2) net.samples_in_a_backward = 2;
        ddp::TorchModel model{net};
        Trainer<Stage> trainer{model, world, sgd, clipping, small};
        test::Record record;
        while (trainer.steps() < 6) record.add(net.step(trainer, world));
        CAPTURE(variant);
        CHECK(record.distance_from("sgd", trainer.with_values([&] { return net.values(); })) <
              2e-5);
      });
    }
  }
}

TEST_CASE("a sharded run survives new buckets, a checkpoint, and the end of its trainer") {
  const test::Scratch scratch;
  on_threads(2, [&](ddp::World& world) {
    TiedNet net;
    test::Record record;
    {
      ddp::TorchModel model{net};
      ddp::Trainer trainer{model,    world,        sgd,
                           clipping, ddp::Zero3{}, ddp::TunedBuckets{.steps = 1}};
      while (trainer.steps() < 3) record.add(net.step(trainer, world));
      trainer.save(scratch / "run");
    }
    CHECK_THROWS_WITH(static_cast<void>(net.values()),
                      doctest::Contains("'embedding.weight' are sharded"));
    ddp::TorchModel model{net};
    const Doubles saved =
        Trainer<ddp::Zero3>{model, world, clipping}.with_values([&] { return net.values(); });
    CHECK(ddp::run_block(
              [](TiedNet& whole) { return torch::tensor(whole.values(), torch::kDouble); }, net)
              .equal(torch::tensor(saved, torch::kDouble)));
    Trainer<ddp::Replicated> trainer{model, world, sgd, clipping};
    CHECK(net.values() == saved);
    trainer.load(scratch / "run");
    while (trainer.steps() < 6) record.add(net.step(trainer, world));
    CHECK(record.distance_from("sgd", net.values()) < 2e-5);
  });
}

TEST_CASE("ranks evaluate different numbers of batches, and weights that are away throw") {
  on_threads(3, [](ddp::World& world) {
    TiedNet net;
    const auto expected = net.loss(0, torch::arange(5)).item<double>();
    ddp::TorchModel model{net};
    Trainer<ddp::Zero3> trainer{model, world, clipping, small};
    const torch::NoGradGuard no_grad;
    trainer.evaluate([&] {
      for (int batch = 0; batch < world.rank(); ++batch)
        CHECK(net.loss(0, torch::arange(5)).item<double>() == doctest::Approx(expected));
      CHECK_THROWS_WITH(net.first(torch::ones(4)), doctest::Contains("'first."));
    });

    const Tensor& weight = net.first->weight;
    const Tensor view = weight.t();
    CHECK(view.size(0) == 4);
    CHECK_THROWS_WITH(view.sum(), doctest::Contains("'first.weight' are sharded"));
    CHECK_THROWS_WITH(weight.zero_(), doctest::Contains("ddp::run_block"));
    CHECK_THROWS(weight.clone());
    CHECK_THROWS(weight[0][0].item<float>());
    CHECK_THROWS(net.to(torch::kDouble));
    check_mentions(error_of([&] { ddp::run_block(net.first, torch::ones(4)); }),
                   {"'first.weight'", "evaluate()"});

    trainer.with_values([&] { weight.fill_(world.rank() + 2); }, net.first);
    CHECK(trainer.with_values([&] { return view.sum().item<double>(); }, weight) == 32);
  });
}

TEST_CASE("a write to the weights inside a block is refused, since it would be lost") {
  const auto body = [](ddp::World& world) {
    nn::Embedding table{nn::EmbeddingOptions{2, 2}.max_norm(1e-3)};
    ddp::TorchModel model{table};
    Trainer<ddp::Zero3> trainer{model, world, clipping};
    trainer.step(descending([&] { return ddp::run_block(table, torch::arange(2)).sum(); }));
  };
  test::check_all_throw(2, body, {"has written to the weights 'weight'", "with_values"});
}

TEST_CASE("a view from before the trainer cannot be sharded") {
  const auto body = [](ddp::World& world) {
    test::Pair pair;
    const Tensor kept = pair.a.narrow(0, 0, 1);
    ddp::TorchModel model{pair};
    const Trainer<ddp::Zero3> trainer{model, world, clipping};
  };
  test::check_all_throw(2, body, {"'a' must move", "a view"});
}

TEST_CASE("a model is built on the meta device, and a rank holds its share and a few blocks") {
  constexpr std::int64_t width = 64;
  constexpr std::int64_t layers = 24;
  constexpr std::int64_t layer_bytes = 4 * width * width;
  const test::Scratch scratch;
  const auto build = [] {
    nn::ModuleList blocks;
    for (std::int64_t i = 0; i < layers; ++i) {
      blocks->push_back(nn::Linear{nn::LinearOptions{width, width}.bias(false)});
      ddp::to_meta(blocks);
    }
    return blocks;
  };
  const auto identity = [](const std::string& /*name*/, const Tensor& tensor) {
    tensor.set_data(torch::eye(width, torch::kDouble));
  };
  on_threads(4, [&](ddp::World& world) {
    const nn::ModuleList blocks = build();
    REQUIRE(blocks->parameters().front().is_meta());
    ddp::TorchModel model{blocks, {.initialize = identity}};
    Trainer<ddp::Zero3> trainer{model, world, ddp::Sgd{.lr = 1}, ddp::ClipNorm{1e9}, small};
    // The blocks run in the opposite order to that of their registration.
    const auto closure = descending([&] {
      Tensor x = torch::ones({1, width});
      for (std::size_t i = blocks->size(); i-- > 0;)
        x = ddp::run_block(blocks->ptr<nn::LinearImpl>(i), x);
      return x.sum();
    });
    CHECK(trainer.step(closure).loss == width);
    trainer.export_weights(scratch / "weights.safetensors");
    trainer.reduce(closure);
    CHECK(trainer.memory().values == layers * layer_bytes / 4);
    CHECK(trainer.memory().in_flight <= 6 * layer_bytes);
    trainer.skip();
  });
  on_threads(1, [&](ddp::World& world) {
    const nn::ModuleList blocks = build();
    ddp::TorchModel lacking{blocks};
    check_mentions(error_of([&] { Trainer<ddp::Zero1>{lacking, world, clipping}; }),
                   {"'0.weight' is on the meta device", ".initialize"});
    ddp::TorchModel model{blocks, {.initialize = identity}};
    Trainer<ddp::Zero1> trainer{model, world, clipping};
    trainer.import_weights(scratch / "weights.safetensors");
    for (const Tensor& weight : blocks->parameters()) CHECK(weight.equal(torch::eye(width) - 1));
  });
}

TEST_CASE("tied weights stay tied on the meta device, and their first values depend on no layout") {
  const auto first_values = []<class Stage>(Stage /*stage*/, ddp::SizedBuckets buckets) {
    Doubles values;
    on_threads(1, [&](ddp::World& world) {
      TiedNet net;
      ddp::to_meta(net);
      ddp::TorchModel model{net,
                            {.initialize = [](const std::string& /*name*/, const Tensor& tensor) {
                              tensor.normal_();
                            }}};
      Trainer<Stage> trainer{model, world, clipping, buckets};
      trainer.with_values([&] {
        CHECK(net.head->weight.data_ptr() == net.embedding->weight.data_ptr());
        CHECK(!net.first->weight.equal(net.second->weight));
        values = net.values();
      });
    });
    return values;
  };
  CHECK(first_values(ddp::Zero3{}, small) == first_values(ddp::Replicated{}, {}));
}

TEST_CASE("a gradient penalty goes through sharded blocks that are nested") {
  on_threads(2, [](ddp::World& world) {
    test::Pair pair;
    ddp::TorchModel model{pair};
    Trainer<ddp::Zero3> trainer{model, world, ddp::Sgd{.lr = 1}, ddp::ClipNorm{1e9}, small};
    const auto times = [](const Tensor& weight, const Tensor& x) { return weight * x; };
    trainer.step(descending([&] {
      const Tensor x = torch::ones(2, torch::requires_grad());
      const Tensor y =
          ddp::run_block([&](const Tensor& a) { return ddp::run_block(times, a, x); }, pair.a);
      const Tensor z = ddp::run_block(times, pair.b, y);
      return torch::autograd::grad({z.sum()}, {x}, {}, true, true)
          .front()
          .square()
          .sum();  // |ab|^2
    }));
    CHECK(trainer.with_values([&] { return pair.values(); }) == Doubles{-17, -34, -27});
  });
}

/// Returns the weights and the buffers after two steps.
template <class Stage>
Doubles train_with_dropout(bool recomputes, bool autocasts) {
  Doubles result;
  on_threads(1, [&](ddp::World& world) {
    nn::Sequential block{nn::Linear{8, 8}, nn::BatchNorm1d{8}, nn::Dropout{}};
    test::fill_with_noise(*block);
    int hook_calls = 0;
    ddp::TorchModel model{block};
    Trainer<Stage> trainer{model, world, sgd, clipping, small};
    block->parameters().front().register_hook([&](const Tensor& /*gradient*/) { ++hook_calls; });
    while (trainer.steps() < 2) {
      trainer.step(descending([&] {
        Tensor x = test::noise_tensor(9, {6, 8});
        at::autocast::set_autocast_enabled(torch::kCPU, autocasts);
        at::autocast::set_autocast_cache_enabled(false);
        for (int i = 0; i < 2; ++i)
          x = recomputes ? ddp::recompute(block, x) : ddp::run_block(block, x);
        at::autocast::set_autocast_enabled(torch::kCPU, false);
        return torch::dropout(x, 0.5, true).to(torch::kFloat).square().sum();
      }));
    }
    CHECK(hook_calls == 2);
    trainer.with_values([&] { result = elements_of(block->parameters()); });
    for (const double x : elements_of(block->buffers())) result.push_back(x);
  });
  return result;
}

TEST_CASE_TEMPLATE(
    "a recomputed block repeats its dropout and its autocast, and counts its batch once", Stage,
    ddp::Replicated, ddp::Zero3) {
  for (const bool autocasts : {false, true})
    CHECK(train_with_dropout<Stage>(true, autocasts) ==
          train_with_dropout<ddp::Replicated>(false, autocasts));
}

TEST_CASE("a recomputed block frees its activations, and takes any arguments and results") {
  const Tensor x = torch::tensor({1.0, 2.0}, torch::requires_grad());
  const Tensor y = x * 3;
  std::vector<c10::weak_intrusive_ptr<c10::StorageImpl>> activations;
  const auto block = [](const std::vector<Tensor>& inputs, int power, auto& seen) {
    const Tensor inner = inputs[0] * inputs[1];
    seen.push_back(inner.storage().getWeakStorageImpl());
    const Tensor changed = inner.pow(power);
    changed.narrow(0, 0, 1).add_(inputs[0].narrow(0, 0, 1)).view({1}).mul_(2);
    changed.view({2}).add_(inputs[0]);
    return std::tuple{changed, inputs[1], inner.argmax()};
  };
  const auto [changed, same, index] =
      ddp::recompute(block, std::vector{x, y}, 2, std::ref(activations));
  CHECK(activations.front().expired());
  CHECK(same.is_same(y));
  (changed + same)
      .sum()
      .backward();  // The first is 2 (9 x^4 + x) + 4 x, and the second 9 x^4 + 4 x.
  CHECK(activations.size() == 2);
  CHECK(elements_of({x.grad()}) == Doubles{78, 292});
}

TEST_CASE("a recomputed block keeps no copy of a large buffer that it only reads") {
  nn::Module module;
  const Tensor mask = module.register_buffer("mask", torch::ones(100'000));
  std::vector<const void*> seen;
  const auto block = [](const nn::Module& own, const Tensor& x, std::vector<const void*>& places) {
    places.push_back(own.buffers().front().data_ptr());
    return (x * own.buffers().front()).sum();
  };
  ddp::recompute(block, module, torch::ones({}, torch::requires_grad()), std::ref(seen)).backward();
  CHECK(seen == std::vector<const void*>(2, mask.data_ptr()));
}

TEST_CASE("what recompute cannot repeat is an error") {
  const Tensor x = torch::ones(2, torch::requires_grad());
  const auto square = [](const Tensor& input) { return input.square().sum(); };
  const auto in_place = [](const Tensor& input) { return input.relu_(); };
  const auto either = [](const std::vector<Tensor>& inputs, std::size_t& calls) {
    return inputs[calls++].sum();
  };
  std::size_t calls = 0;
  const auto capturing = [&] { return x.sum(); };
  static_assert(!ddp::detail::CapturesNothing<decltype(capturing)>);
  check_mentions(error_of([&] { ddp::recompute(in_place, x * 2); }), {"changed in place"});
  check_mentions(
      error_of([&] { ddp::recompute(either, std::vector{x, x * 2}, std::ref(calls)).backward(); }),
      {"another path"});
  check_mentions(error_of([&] { ddp::recompute(square, x).backward({}, true, true); }),
                 {"differentiated twice"});

  // The block stands in for a loader's thread that draws during only one of the two runs.
  const auto disturbed = [](const Tensor& input, std::size_t& runs, bool drops) {
    if (runs++ == 0) torch::rand(3);
    return torch::dropout(input.repeat(100), 0.5, drops);
  };
  for (const bool drops : {false, true}) {
    calls = 0;
    check_mentions(
        error_of([&] { ddp::recompute(disturbed, x, std::ref(calls), drops).sum().backward(); }),
        {drops ? "another thread draws" : "no error"});
  }

  const Tensor input = x * 2;
  const Tensor loss = ddp::recompute(square, input);
  loss.backward({}, /*retain_graph=*/true);
  input.detach().add_(1);
  check_mentions(error_of([&] { loss.backward(); }), {"changed in place"});
}

TEST_CASE_TEMPLATE("a TorchScript module follows Python", Stage, ddp::Replicated, ddp::Zero3) {
  on_threads(2, [](ddp::World& world) {
    torch::jit::Module net{"Net"};
    for (const auto& item : TiedNet{}.named_parameters()) {
      std::string name = item.key();
      name[name.find('.')] = '_';
      if (name != "head_weight")
        net.register_parameter(name, item.value().detach().clone().requires_grad_(), false);
    }
    net.define(R"(
def forward(self, tokens):
    x = torch.embedding(self.embedding_weight, tokens)
    x = x + torch.linear(x, self.first_weight, self.first_bias).tanh()
    x = x + torch.linear(x, self.second_weight, self.second_bias).tanh()
    x = x + torch.linear(x, self.first_weight, self.first_bias).tanh()
    return torch.linear(x, self.embedding_weight), x
)");
    ddp::TorchModel model{net};
    Trainer<Stage> trainer{model, world, sgd, clipping, small};
    test::Record record;
    while (trainer.steps() < 6) {
      const Tensor tokens = (test::own_samples(world) * 2 + trainer.steps()) % 7;
      record.add(trainer.step([&](ddp::Backward& /*pass*/) {
        const c10::IValue outputs =
            trainer.steps() < 3 ? ddp::run_block(net, tokens) : ddp::recompute(net, tokens);
        const Tensor loss = torch::cross_entropy_loss(outputs.toTupleRef().elements()[0].toTensor(),
                                                      (tokens + 3) % 7, {}, at::Reduction::Sum);
        loss.backward();
        return ddp::Loss{.sum = loss.item<double>(), .count = tokens.size(0)};
      }));
    }
    std::vector<Tensor> parameters;
    for (const Tensor& tensor : net.parameters()) parameters.push_back(tensor);
    CHECK(record.distance_from(
              "sgd", trainer.with_values([&] { return elements_of(parameters); })) < 2e-5);
  });
}

}  // namespace

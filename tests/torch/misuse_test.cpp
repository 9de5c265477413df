// The habits of PyTorch's users that would otherwise give a wrong model in silence.
#include <cstddef>
#include <iostream>
#include <iterator>
#include <limits>
#include <set>
#include <sstream>
#include <string>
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
using Trainer = ddp::Trainer<ddp::TorchModel, ddp::Sgd>;

struct Single : torch::nn::Module {
  torch::Tensor w = register_parameter("w", torch::ones(2));
};

TEST_CASE("a view from before the trainer stays valid, even if only one rank has it") {
  on_threads(2, [](ddp::World& world) {
    Single single;
    const torch::Tensor kept = world.rank() == 1 ? single.w.narrow(0, 0, 1) : torch::Tensor{};
    ddp::TorchModel model{single};
    Trainer trainer{model, world, ddp::Sgd{.lr = 0.5}};
    for (int i = 0; i < 3; ++i)
      trainer.step(descending(
          [&] { return (kept.defined() ? kept : single.w.narrow(0, 0, 1)).square().sum() / 2; }));
    CHECK(elements_of({single.w}) == Doubles{0.125, 1});
  });
}

TEST_CASE("a later view is named when its parameter must move again") {
  on_threads(1, [](ddp::World& world) {
    Single single;
    ddp::TorchModel model{single};
    Trainer{model, world}.step();
    const torch::Tensor kept = single.w.narrow(0, 0, 1);
    check_mentions(error_of([&] { Trainer{model, world}; }), {"'w' must move", "a view"});
  });
}

TEST_CASE("a step that no gradient reaches is an error") {
  for (const bool overlap : {true, false}) {
    test::check_all_throw(
        2,
        [&](ddp::World& world) {
          Single single;
          ddp::TorchModel model{single, {.overlap = overlap}};
          Trainer trainer{model, world};
          single.w.sum().backward();
          trainer.step([](ddp::Backward& /*pass*/) { return ddp::Loss{.sum = 1, .count = 1}; });
        },
        {"no parameter has got a gradient", "inside the closure"});
  }
}

TEST_CASE(
    "a torch::optim optimizer beside the trainer is refused, and is free once that has gone") {
  for (const bool overlap : {true, false}) {
    for (const bool is_in_closure : {false, true}) {
      on_threads(1, [&](ddp::World& world) {
        Single single;
        torch::optim::SGD optimizer{single.parameters(), 1};
        ddp::TorchModel model{single, {.overlap = overlap}};
        const std::string error = error_of([&] {
          Trainer trainer{model, world};
          optimizer.zero_grad();
          trainer.step([&](ddp::Backward& /*pass*/) {
            single.w.sum().backward();
            if (is_in_closure) optimizer.step();
            return ddp::Loss{.count = 1};
          });
          optimizer.step();
        });
        check_mentions(error, {"remove any torch::optim optimizer"});
        CHECK(error_of([&] { optimizer.step(); }) == "no error");
      });
    }
  }
}

TEST_CASE("one infinite input leaves BatchNorm's statistics as they were") {
  const test::CapturedErrors quiet;
  on_threads(2, [](ddp::World& world) {
    torch::nn::BatchNorm1d norm{1};
    ddp::TorchModel model{norm};
    Trainer trainer{model, world};
    const auto step = [&](float input) {
      return trainer.step(descending(
          [&] { return norm(torch::tensor({0.0F, input}).view({2, 1})).square().sum(); }));
    };
    step(world.rank() == 0 ? 20 : 100);
    CHECK(!step(world.rank() == 0 ? std::numeric_limits<float>::infinity() : 1).updated);
    CHECK(elements_of({norm->running_mean, norm->num_batches_tracked}) == Doubles{1, 1});
  });
}

/// The random numbers of four steps with two closures each, rank after rank. A job that `resumes`
/// makes the last two steps from the checkpoint that the other has saved.
template <class Summation>
Doubles draw_in_closures(int ranks, const std::string& directory, bool resumes) {
  const test::JobResult job = test::on_processes({.ranks = ranks}, [&](ddp::World& world) {
    torch::set_num_threads(1);
    torch::manual_seed(0);
    Single single;
    ddp::TorchModel model{single};
    ddp::Trainer<ddp::TorchModel, ddp::Sgd, Summation> trainer{model, world};
    ddp::Sampler sampler{world, {.samples = 100, .global_batch = 4}};
    if (resumes) trainer.load(directory, sampler);
    while (trainer.steps() < 4) {
      Doubles own;
      for (std::size_t closures = sampler.next().size(); closures > 0; --closures) {
        trainer.accumulate(descending([&] {
          own.push_back(torch::rand({}).item<double>());
          return single.w.sum();
        }));
      }
      trainer.step();
      if (!resumes && trainer.steps() == 2) trainer.save(directory, sampler);
      for (const Doubles& numbers : world.all_gather(own)) {
        for (const double number : numbers) {
          if (world.rank() == 0) std::cerr << number << '\n';
        }
      }
    }
    // Outside closures the generator is where the program left it.
    const auto next = torch::rand({}).item<double>();
    torch::manual_seed(0);
    return next == torch::rand({}).item<double>() ? 0 : 1;
  });
  CHECK_MESSAGE(job.status == 0, job.errors);
  std::istringstream lines{job.errors};
  return {std::istream_iterator<double>{lines}, {}};
}

TEST_CASE("random numbers differ by rank, step and closure, and repeat after a restart") {
  const test::Scratch scratch;
  const Doubles unbroken = draw_in_closures<ddp::Fastest>(2, scratch.path(), false);
  REQUIRE(std::set(unbroken.begin(), unbroken.end()).size() == 16);
  CHECK(draw_in_closures<ddp::Fastest>(2, scratch.path(), true) ==
        Doubles(unbroken.begin() + 8, unbroken.end()));

  const Doubles alone = draw_in_closures<ddp::Reproducible>(1, scratch.path(), false);
  CHECK(std::set(alone.begin(), alone.end()).size() == 16);
  CHECK(draw_in_closures<ddp::Reproducible>(3, scratch.path(), false) == alone);
}

TEST_CASE("clipping by hand and a torch::optim optimizer are refused between reduce and step") {
  on_threads(2, [](ddp::World& world) {
    Pair pair;
    torch::optim::SGD optimizer{pair.parameters(), 1};
    ddp::TorchModel model{pair};
    Trainer trainer{model, world, ddp::Sgd{.lr = 1}};
    trainer.reduce(descending([&] { return pair.b.sum(); }));
    pair.zero_grad();
    check_mentions(error_of([&] { torch::nn::utils::clip_grad_norm_(pair.parameters(), 0.5); }),
                   {"between reduce() and step()", "ddp::ClipNorm"});
    check_mentions(error_of([&] { optimizer.step(); }), {"remove any torch::optim optimizer"});
    trainer.step();
    check_mentions(error_of([&] { optimizer.step(); }), {"remove any torch::optim optimizer"});
    CHECK(pair.values() == Doubles{1, 2, 2});
  });
}

TEST_CASE("a parameter that two TorchModels share is refused") {
  const auto body = [](ddp::World& world) {
    Pair pair;
    ddp::TorchModel first{pair};
    ddp::TorchModel second{pair};
    std::vector<ddp::TorchModel*> parts{&first, &second};
    test::InlineModel model{[&](auto& visit) { visit("parts", parts); }};
    ddp::Trainer{model, world};
  };
  test::check_all_throw(2, body, {"'parts.0.a' and 'parts.1.a' are tied"});
}

TEST_CASE("what cannot be trained is refused by name") {
  const auto error_with = [](const auto& spoil_before, const auto& spoil_after) {
    std::string error;
    on_threads(1, [&](ddp::World& world) {
      Pair pair;
      spoil_before(pair);
      error = error_of([&] {
        ddp::TorchModel model{pair};
        Trainer trainer{model, world};
        spoil_after(pair);
        trainer.step(descending([&] { return pair.b.sum(); }));
      });
    });
    return error;
  };
  const auto nothing = [](Pair& /*pair*/) {};
  const auto widen = [](Pair& pair) { pair.to(torch::kDouble); };
  const auto overlap = [](Pair& pair) {
    pair.register_parameter("c", pair.a.detach().slice(0, 1));
  };
  const auto sparse = [](Pair& pair) { pair.register_buffer("c", torch::ones(2).to_sparse()); };
  const auto replace = [](Pair& pair) { pair.a.set_data(torch::zeros(2)); };
  check_mentions(error_with(widen, nothing), {"'a'", "Fp64"});
  check_mentions(error_with(overlap, nothing), {"'a'", "'c'", "overlap"});
  check_mentions(error_with(sparse, nothing), {"'c' must be a dense tensor"});
  check_mentions(error_with(nothing, replace), {"'a' has been replaced"});
  check_mentions(error_of([] { ddp::TorchModel{torch::nn::Linear{nullptr}}; }), {"null"});
}

TEST_CASE("a graph that is kept across an update is refused, as in PyTorch") {
  on_threads(1, [](ddp::World& world) {
    Pair pair;
    ddp::TorchModel model{pair};
    Trainer trainer{model, world};
    const torch::Tensor stale = pair.b.square().sum();
    trainer.step(descending([&] { return pair.b.sum(); }));
    CHECK_THROWS_WITH(stale.backward(), doctest::Contains("modified by an inplace operation"));
  });
}

}  // namespace

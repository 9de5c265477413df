// The optimizers of torch::optim as policies.
#include <unistd.h>

#include <csignal>
#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "tests/torch/tied_net.hpp"

namespace {

namespace optim = torch::optim;
using Doubles = std::vector<double>;
using test::check_mentions;
using test::descending;
using test::elements_of;
using test::error_of;
using test::on_threads;
using test::Pair;
using test::TiedNet;
using Trainer = ddp::Trainer<ddp::TorchModel, ddp::TorchOptimizer, ddp::ClipNorm>;
constexpr ddp::ClipNorm clipping{1};

// tests/compile/mistakes.cpp has the compile errors for such an optimizer.
static_assert(ddp::detail::FrameworkOptimizer<ddp::TorchOptimizer>);

std::unique_ptr<optim::Optimizer> make_optimizer(const std::string& name, TiedNet& net) {
  std::vector<torch::Tensor> all = net.parameters();
  all.pop_back();  // LBFGS would count the head as a parameter whose gradient is zero.
  if (name == "dampened") {
    all.push_back(net.embedding->weight);
    return std::make_unique<optim::SGD>(all, optim::SGDOptions{0.1}.momentum(0.5).dampening(0.25));
  }
  if (name == "amsgrad")
    return std::make_unique<optim::AdamW>(
        net.parameters(), optim::AdamWOptions{0.05}.betas({0.9, 0.5}).amsgrad(true));
  if (name == "adagrad")
    return std::make_unique<optim::Adagrad>(all, optim::AdagradOptions{0.1}.lr_decay(0.1));
  if (name == "lbfgs")
    return std::make_unique<optim::LBFGS>(all, optim::LBFGSOptions{0.1}.max_iter(1));
  const auto options = optim::RMSpropOptions{0.01}.momentum(0.5).centered(true);
  auto rmsprop = std::make_unique<optim::RMSprop>(net.embedding->parameters(), options);
  rmsprop->add_param_group(
      {{all.begin() + 1, all.end()},
       std::make_unique<optim::RMSpropOptions>(optim::RMSpropOptions{options}.lr(0.002))});
  return rmsprop;
}

struct Run {
  Run(const std::string& name, ddp::World& world)
      : optimizer{make_optimizer(name, net)},
        trainer{model, world, ddp::TorchOptimizer{*optimizer}, clipping} {
    scheduler.step();  // Python's schedulers count a step when they are built.
  }

  TiedNet net;
  std::unique_ptr<optim::Optimizer> optimizer;
  optim::StepLR scheduler{*optimizer, 2, 0.5};
  ddp::TorchModel model{net};
  Trainer trainer;
};

TEST_CASE("each optimizer and its scheduler follow Python, through a checkpoint on other ranks") {
  for (const std::string name : {"dampened", "amsgrad", "adagrad", "lbfgs", "rmsprop"}) {
    CAPTURE(name);
    const test::Scratch scratch;
    test::Record record;
    for (const int ranks : {3, 2}) {
      on_threads(ranks, [&](ddp::World& world) {
        Run run{name, world};
        if (ranks == 2) run.trainer.load(scratch.path(), run.scheduler);
        for (int i = 0; i < 3; ++i) {
          const ddp::StepReport report = run.net.step(run.trainer, world);
          run.scheduler.step();
          if (world.rank() == 0) record.add(report);
        }
        run.trainer.save(scratch.path(), run.scheduler);
        if (ranks == 2 && world.rank() == 0)
          CHECK(record.distance_from(name, run.net.values()) < 1e-4);
      });
    }
    on_threads(1, [&](ddp::World& world) {
      Run other{name == "adagrad" ? "dampened" : "adagrad", world};
      const Doubles before = other.net.values();
      check_mentions(error_of([&] { other.trainer.load(scratch.path(), other.scheduler); }),
                     {"another kind of torch::optim"});
      CHECK(other.net.values() == before);
    });
  }
}

TEST_CASE("an elastic job keeps the optimizer's state when a rank dies") {
  const test::JobResult job =
      test::on_processes({.ranks = 3, .min_ranks = 2}, [](ddp::World& world) {
        torch::set_num_threads(1);
        Run run{"amsgrad", world};
        test::Record record;
        ddp::LiveState live{run.trainer, run.scheduler, record.numbers};
        while (run.trainer.steps() < 6) {
          if (world.generation() == 0 && world.rank() == 0 && run.trainer.steps() == 3)
            ::kill(::getpid(), SIGKILL);
          record.add(run.net.step(run.trainer, world));
          run.scheduler.step();
          live.commit();
        }
        return live.was_restored() && record.distance_from("amsgrad", run.net.values()) < 1e-4 ? 0
                                                                                               : 1;
      });
  CHECK_MESSAGE(job.status == 0, job.errors);
}

TEST_CASE("grad() holds the clipped mean, and a schedule and an average apply") {
  on_threads(2, [](ddp::World& world) {
    Pair pair;
    optim::SGD sgd{pair.parameters(), optim::SGDOptions{1}.weight_decay(1)};
    ddp::TorchModel model{pair};
    ddp::Trainer trainer{model,
                         world,
                         ddp::TorchOptimizer{sgd},
                         ddp::ClipNorm{2.5},
                         ddp::Ema{.decay = 0.5},
                         ddp::Schedule{[](std::int64_t /*step*/) { return 0.5; }}};
    const auto closure =
        descending([&] { return (pair.a * torch::tensor({6.0F, 8.0F})).sum() * world.rank(); });
    const ddp::StepReport report = trainer.step(closure);
    CHECK(report.lr == 0.5);
    CHECK(test::distance(elements_of({pair.a.grad()}), {1.5, 2}) < 1e-5);
    CHECK(!pair.b.grad().defined());
    CHECK(test::distance(pair.values(), {-0.25, 0, 3}) < 1e-5);
    CHECK(sgd.param_groups().front().options().get_lr() == 1);
    check_mentions(error_of([&] { sgd.step(); }), {"do not call its step()"});
    sgd.zero_grad();
    trainer.step(closure);
    CHECK(test::distance(trainer.with_average([&] { return pair.values(); }), {-0.5625, -0.5, 3}) <
          1e-5);
  });
}

TEST_CASE("a plateau's counts and rate come back, unless the program has another rate now") {
  const test::Scratch scratch;
  const auto rate_after_a_bad_epoch = [&](double initial, bool resumes) {
    double rate = 0;
    on_threads(1, [&](ddp::World& world) {
      Pair pair;
      optim::SGD sgd{pair.parameters(), initial};
      optim::ReduceLROnPlateauScheduler plateau{sgd, optim::ReduceLROnPlateauScheduler::min, 0.5,
                                                1};
      ddp::TorchModel model{pair};
      Trainer trainer{model, world, ddp::TorchOptimizer{sgd}, clipping};
      for (int epoch = 0; epoch < 4 && !resumes; ++epoch) plateau.step(1);
      resumes ? trainer.load(scratch.path(), plateau) : trainer.save(scratch.path(), plateau);
      plateau.step(1);
      rate = trainer.optimizer().lr;
    });
    return rate;
  };
  CHECK(rate_after_a_bad_epoch(1, false) == 0.25);
  CHECK(rate_after_a_bad_epoch(1, true) == 0.25);
  CHECK(rate_after_a_bad_epoch(8, true) == 4);
}

TEST_CASE("an optimizer that does not fit the model is refused") {
  const auto check_refused = [](const auto& parameters_of, const ddp::TorchOptions& options,
                                const char* message) {
    const auto body = [&](ddp::World& world) {
      Pair pair;
      Pair other;
      optim::SGD sgd{parameters_of(pair, other), 1.0 + world.rank() * (options.overlap ? 0 : 1)};
      ddp::TorchModel model{pair, options};
      Trainer trainer{model, world, ddp::TorchOptimizer{sgd}, clipping};
      trainer.step(descending([&] { return (pair.a * pair.b * other.b).sum(); }));
    };
    test::check_all_throw(2, body, {message});
  };
  const auto all = [](Pair& pair, Pair& /*other*/) { return pair.parameters(); };
  check_refused([](Pair& pair, Pair& /*other*/) { return std::vector{pair.a}; }, {},
                "'b' is trained, but");
  check_refused([](Pair& pair, Pair& other) { return std::vector{pair.a, pair.b, other.b}; }, {},
                "has not reduced");
  check_refused(all, {.overlap = false}, "the learning rate");
  check_refused(
      all,
      {.parameter_options = [](const auto&...) { return ddp::ParameterOptions{.lr_scale = 2}; }},
      "without parameter_options");

  optim::LBFGS lbfgs{Pair{}.parameters()};
  check_mentions(error_of([&] { ddp::TorchOptimizer{lbfgs}; }), {"max_iter(1)"});
}

}  // namespace

#include <limits>
#include <string>

#include <doctest/doctest.h>

#include "ddp/policy/clipping/clip_norm.hpp"
#include "ddp/policy/optimizer/adam.hpp"
#include "ddp/policy/optimizer/sgd.hpp"
#include "ddp/policy/precision.hpp"
#include "ddp/trainer.hpp"

#include "tests/support/checks.hpp"
#include "tests/support/optimizer_run.hpp"
#include "tests/support/ranks.hpp"
#include "tests/support/tensors.hpp"

namespace {

TEST_CASE_TEMPLATE("optimizers follow PyTorch's, with options, groups and clipping", Precision,
                   ddp::Fp32, ddp::Fp64) {
  const auto check = [](const std::string& name, const auto& optimizer) {
    test::check_optimizer_run<Precision>(name + ".unclipped", optimizer);
    test::check_optimizer_run<Precision>(name + ".clipped", optimizer);
  };
  check("adamw", ddp::AdamW{});
  check("adamw_options",
        ddp::AdamW{.lr = 0.1, .beta1 = 0.8, .beta2 = 0.9, .eps = 0.01, .weight_decay = 0.2});
  check("adam", ddp::Adam{});
  check("adam_options",
        ddp::Adam{.lr = 0.1, .beta1 = 0.3, .beta2 = 0.9, .eps = 0.01, .weight_decay = 0.2});
  check("sgd", ddp::Sgd{});
  check("sgd_momentum", ddp::Sgd{.lr = 0.1, .momentum = 0.9, .weight_decay = 0.2});
  check("sgd_nesterov",
        ddp::Sgd{.lr = 0.1, .momentum = 0.9, .nesterov = true, .weight_decay = 0.2});
}

TEST_CASE("hyperparameters out of range are refused by name when the trainer is built") {
  test::on_threads(2, [](ddp::World& world) {
    const auto error_for = [&](const auto& optimizer, double max_norm = 1) {
      test::Tensors model{{1}};
      return test::error_of([&] {
        ddp::Trainer{model,
                     world,
                     test::Communicator{world},
                     optimizer,
                     ddp::Fp32{},
                     ddp::ClipNorm{max_norm},
                     ddp::Replicated{}};
      });
    };
    test::check_mentions(error_for(ddp::AdamW{.lr = -1}), {"lr", "not -1"});
    test::check_mentions(error_for(ddp::AdamW{.lr = std::numeric_limits<double>::quiet_NaN()}),
                         {"lr"});
    test::check_mentions(error_for(ddp::AdamW{.beta1 = 1}), {"beta1", "below 1"});
    test::check_mentions(error_for(ddp::Adam{.beta2 = -0.5}), {"beta2"});
    test::check_mentions(error_for(ddp::Adam{.eps = -1}), {"eps"});
    test::check_mentions(error_for(ddp::Sgd{.weight_decay = -1}), {"weight_decay"});
    test::check_mentions(error_for(ddp::Sgd{.nesterov = true}), {"nesterov needs a momentum"});
    test::check_mentions(error_for(ddp::Sgd{}, 0), {"clipping norm"});
  });
}

}  // namespace

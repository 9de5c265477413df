// Groups of optimizers, frozen tensors, the halves of a step, and the average.
#include <array>
#include <concepts>
#include <utility>

#include <doctest/doctest.h>

#include "ddp/ddp.hpp"
#include "ddp/muon.hpp"

#include "tests/surface/fields.hpp"

namespace {

static_assert(std::same_as<ddp::Ema::Role, ddp::role::Averaging> &&
              std::same_as<ddp::NoAveraging::Role, ddp::role::Averaging>);

static_assert(std::same_as<ddp::Muon::Role, ddp::ParameterGroups<ddp::Muon>::Role> &&
              std::same_as<ddp::Muon::Device, ddp::Cpu>);
static_assert(requires(ddp::WholeTensor<float, 1, 11>& tensor, ddp::JsonLines& lines,
                       ddp::TensorBoard& board) {
  ddp::Muon{}.update_tensor(tensor);
  lines.needs(0);
  board.needs(0);
});

struct Net {
  std::array<float, 5> w{}, dw{};

  void visit_parameters(auto&& visit) {
    visit("matrix", ddp::HostSpan{w.data(), {2, 2}}, ddp::HostSpan{dw.data(), {2, 2}});
    visit("bias", ddp::HostSpan{&w[4], 1}, ddp::HostSpan{&dw[4], 1});
  }
};

TEST_CASE("selectors and views") {
  const ddp::Selector pattern{"a.*"};
  const ddp::Selector function{
      [](const auto&, const ddp::Shape& shape) { return shape.size() > 1; }};
  CHECK((pattern.matches("a.b.c", {}) && !function.matches("a", {}) && pattern.pattern() == "a.*"));
  const ddp::HostSpan<float> none;
  CHECK((none.data() == nullptr && none.size() == 0 && none.shape() == ddp::Shape{0}));
}

TEST_CASE("Muon alone") {
  test::fields<ddp::Muon>()
      .next<double>(&ddp::Muon::lr, 1e-3)
      .next<double>(&ddp::Muon::weight_decay, 0.1)
      .next<double>(&ddp::Muon::momentum, 0.95)
      .next<bool>(&ddp::Muon::nesterov, true)
      .next<std::array<double, 3>>(&ddp::Muon::ns_coefficients, {3.4445, -4.775, 2.0315})
      .next<double>(&ddp::Muon::eps, 1e-7)
      .next<ddp::Count>(&ddp::Muon::ns_steps, 5)
      .next<ddp::MuonRate>(&ddp::Muon::adjust_lr_fn, ddp::MuonRate::original)
      .next<bool>(&ddp::Muon::flatten, false);
  CHECK(ddp::MuonRate::match_rms_adamw != ddp::MuonRate::spectral_unclamped);
  CHECK(ddp::Muon{}.coefficients({.lr = 2}).front() == 2);
  CHECK(ddp::Muon::state_names.size() == 1);
  CHECK_THROWS_AS(ddp::Muon::check_tensor("bias", {3}), ddp::Error);
}

TEST_CASE("groups") {
  ddp::launch_threads(2, [](ddp::World& world) {
    Net net;
    ddp::Trainer trainer{net, world, ddp::Ema{.decay = 0.5},
                         ddp::ParameterGroups{ddp::group("matrix", ddp::Muon{}), ddp::Sgd{}}};
    trainer.optimizer().group<1>().lr = 1;
    CHECK(std::as_const(trainer).optimizer().group<1>().lr == 1);
    trainer.freeze("*");
    trainer.unfreeze("bias");
    const auto closure = [&](ddp::Backward& /*pass*/) {
      net.dw.fill(1);
      return ddp::Loss{.count = 1};
    };
    const double norm = trainer.reduce(closure).grad_norm;
    CHECK(norm == trainer.gradient_norms().at("bias"));
    trainer.step();
    trainer.reduce();
    CHECK(!trainer.skip().updated);
    CHECK(trainer.with_average([&] { return net.w[4]; }) == -1);
  });
}

}  // namespace

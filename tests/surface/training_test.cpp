// Models, the trainer and checkpoints.
#include <array>
#include <concepts>
#include <cstdint>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include <doctest/doctest.h>

#include "ddp/ddp.hpp"
#include "ddp/testing.hpp"

#include "tests/support/files.hpp"

namespace {

static_assert(DDP_VERSION_MAJOR * 10'000 + DDP_VERSION_MINOR * 100 + DDP_VERSION_PATCH >= 100);
static_assert(std::derived_from<ddp::Regrouped, ddp::Error>);
static_assert(ddp::Order::column_major != ddp::Order::channels_last);

// Running these would compile two more trainers. The conformance tests do.
static_assert(requires(ddp::World& world, ddp::Sgd (*make)()) {
  ddp::testing::check_policy(world, ddp::Sgd{});
  ddp::testing::check_policy<ddp::TcpRing>(world, make, {.lossy = true});
});

struct Net {
  ddp::Parameter<float> w{{2, 3}};
  std::vector<float> b = std::vector<float>(2), db = b;
  std::array<int, 1> seen{};
  int limit = 9;

  void visit_parameters(auto&& visit) {
    visit("w", w, ddp::ParameterOptions{.lr_scale = 2});
    visit("b", b, db);
    visit("seen", ddp::buffer(seen));
    visit("limit", ddp::constant(limit));
  }
};
static_assert(ddp::Model<Net>);

using NetTrainer = ddp::Trainer<Net>;
static_assert(std::same_as<NetTrainer::Communicator, ddp::Host> &&
              std::same_as<NetTrainer::Optimizer, ddp::AdamW>);

struct Best {
  double loss = 0;
  int loads = 0;

  void visit_state(ddp::StateVisitor& visit) {
    visit.expect("version", 1);
    visit("loss", loss);
    loads += visit.is_loading() ? 1 : 0;
  }
};

TEST_CASE("numbers") {
  ddp::Count count = std::size_t{6};
  ((count += 2) -= 4) *= 3;
  CHECK((count /= 4) == 3);
  CHECK(++count + 0 == 4);
  CHECK(--count + 0 == 3);
  CHECK(count++ == 3);
  CHECK(count-- == 4);
  CHECK(ddp::FractionalCount{count} / 2 == 1.5);

  ddp::bfloat16 brain = 6;
  (((brain += 2) -= 4) *= 3) /= 4;
  std::array<ddp::float16, 1> half{};
  ddp::convert(std::array<float, 1>{brain}, half);
  CHECK(static_cast<float>(half[0]) == 3);
}

TEST_CASE("tensors") {
  Net net;
  const ddp::Shape shape = ddp::Shape::of(net.w.shape().extents());
  CHECK((shape == ddp::Shape{2, 3} && shape[1] == 3 && shape.size() == net.w.size()));
  CHECK_THROWS_AS(static_cast<void>(shape[2]), ddp::Error);
  CHECK(std::as_const(net.w).value().data() == net.w.value().data());
  CHECK(std::as_const(net.w).grad().data() == net.w.grad().data());

  const ddp::DeviceSpan shaped{net.w.value().data(), shape};
  const ddp::DeviceSpan flat{shaped.data(), shaped.size()};
  CHECK((flat.size_bytes() == 24 && flat.shape() == ddp::Shape{6}));

  std::string names;
  CHECK(ddp::Parameter<float>{}.size() == 0);
  ddp::for_each_parameter(net, [&](const ddp::ParameterView<float>& view) { names += view.name; });
  ddp::for_each_buffer(net, [&](const auto& view) { names += view.name; });
  CHECK(names == "wbseenlimit");
}

TEST_CASE("steps") {
  ddp::launch_threads(2, [](ddp::World& world) {
    Net net;
    NetTrainer trainer{net, world};
    const auto closure = [&](ddp::Backward& pass) {
      const ddp::ValueGuard guard = pass.use(net.w);
      net.w.grad()[0] += pass.loss_scale();
      pass.ready(net.w);
      pass.unused(net.db);
      return ddp::Loss{.sum = 1, .count = 1};
    };
    static_assert(ddp::Closure<decltype(closure)>);
    ddp::Backward alone;
    CHECK(closure(alone).sum == 1);

    trainer.optimizer().lr = 0.5;
    trainer.accumulate(closure);
    CHECK(trainer.step().lr == std::as_const(trainer).optimizer().lr);
    CHECK(trainer.step(closure).count == 2);
    CHECK(trainer.steps() == 2);

    trainer.with_values([&] { net.b[0] = 3; }, net.w);
    trainer.values_changed();
    trainer.broadcast_buffers();
    trainer.communicator().all_reduce(net.seen);
    CHECK(trainer.memory().total() > 0);
  });
}

TEST_CASE("checkpoints and weights") {
  const test::Scratch scratch;
  ddp::launch_threads(2, [&](ddp::World& world) {
    Net net;
    NetTrainer trainer{net, world};
    Best best;
    int own = world.rank();
    trainer.save(scratch / "once", ddp::named("best", best), ddp::per_rank(own));
    trainer.load(scratch / "once", ddp::named("best", best), ddp::per_rank(own));
    CHECK(best.loads == 1);
    trainer.export_weights(scratch / "weights", {.prefix = "net."});
    CHECK(trainer.import_weights(scratch / "weights", {.prefix = "net."}).unused.empty());

    ddp::LiveState live{trainer, best};
    live.commit();
    CHECK(!live.was_restored());

    ddp::Checkpoints checkpoints{{.directory = scratch / "run"}, trainer, best};
    CHECK(!checkpoints.resume());
    CHECK(!checkpoints.after_step().should_stop);
    checkpoints.save();
    checkpoints.finish();
  });
  Net net;
  ddp::export_weights(net, scratch / "alone");
  CHECK(ddp::import_weights(net, scratch / "alone").missing.empty());
  CHECK(ddp::inspect_weights(scratch / "alone").tensors.size() == 4);
}

}  // namespace

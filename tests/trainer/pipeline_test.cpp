// A model that is cut into stages trains as it does on one rank.
#include <concepts>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <limits>
#include <string>
#include <vector>

#include <doctest/doctest.h>

#include "ddp/ddp.hpp"
#include "ddp/muon.hpp"

#include "examples/policies/gpipe.hpp"
#include "tests/support/checks.hpp"
#include "tests/support/files.hpp"
#include "tests/support/platform.hpp"
#include "tests/support/ranks.hpp"
#include "tests/support/staged_model.hpp"

namespace {

using Numbers = std::vector<double>;
using Model = test::StagedModel<double>;

constexpr bool is_on_cpu = std::same_as<test::Communicator::Device, ddp::Cpu>;
constexpr ddp::SizedBuckets small_buckets{.bytes = 256, .first_bytes = 256};
constexpr ddp::Sgd sgd{.lr = 0.05, .momentum = 0.9, .weight_decay = 0.01};

/// Chooses a schedule at run time, so that one trainer serves for all.
struct AnySchedule {
  using Role = ddp::role::Pipelining;
  std::vector<ddp::PipelineAction> (*actions)(const ddp::PipelineContext&) = nullptr;
};
constexpr AnySchedule alternating{ddp::OneForwardOneBackward::actions};
constexpr AnySchedule zero_bubble{ddp::ZeroBubble::actions};
constexpr AnySchedule gpipe{GPipe::actions};

struct Layout {
  int data = 1;
  int tensor = 1;
  int pipeline = 1;
  int stages = pipeline;
  AnySchedule schedule = alternating;
  bool has_two_tables = false;
};

void on_mesh(const Layout& layout, const std::function<void(const ddp::Mesh&)>& body) {
  test::on_threads(layout.data * layout.tensor * layout.pipeline, [&](ddp::World& world) {
    const ddp::Mesh mesh{
        world, {.tensor = layout.tensor, .pipeline = layout.pipeline, .stages = layout.stages}};
    body(mesh);
  });
}

/// Collective. Returns what three steps and an evaluation report, and then the weights.
Numbers train(auto& trainer, auto& model, const ddp::Mesh& mesh) {
  Numbers seen;
  for (int step = 0; step < 3; ++step) {
    const std::vector<std::size_t> samples = test::ragged_samples(trainer.steps(), mesh);
    const ddp::StepReport report = samples.empty() && step == 1
                                       ? trainer.reduce()
                                       : trainer.reduce(samples.size(), model.on(samples));
    seen.insert(seen.end(), {report.loss, report.count, report.grad_norm});
    for (const auto& [name, norm] : trainer.gradient_norms()) seen.push_back(norm);
    REQUIRE(trainer.step().updated);
  }
  const std::vector<std::size_t> samples = test::ragged_samples(9, mesh);
  const ddp::Loss loss = trainer.evaluate(samples.size(), model.on(samples));
  seen.insert(seen.end(), {static_cast<float>(loss.sum), loss.count});
  const Numbers weights = trainer.with_values([&] { return model.whole_weights(); });
  seen.insert(seen.end(), weights.begin(), weights.end());
  REQUIRE(test::same_bits(seen, mesh.world().broadcast(seen)));
  return seen;
}

template <class T = double>
Numbers result_on(const Layout& layout, const auto&... policies) {
  Numbers result;
  on_mesh(layout, [&](const ddp::Mesh& mesh) {
    test::StagedModel<T> model{mesh, layout.has_two_tables};
    ddp::Trainer trainer{
        model, mesh, test::Communicator{mesh.data()}, small_buckets, layout.schedule, policies...};
    const Numbers seen = train(trainer, model, mesh);
    if (mesh.world().rank() == 0) result = seen;
  });
  return result;
}

/// Returns every mesh of up to 8 ranks, with one and with two stages for each rank, under every
/// schedule. The model of CUDA is slow, and gets a choice of them.
std::vector<Layout> layouts() {
  if (!is_on_cpu) return {{2, 1, 2, 4, zero_bubble}, {1, 2, 2}};
  std::vector<Layout> all;
  for (int ranks = 1; ranks <= 8; ++ranks) {
    for (int pipeline = 1; pipeline <= ranks; ++pipeline) {
      for (int tensor = 1; tensor <= ranks; ++tensor) {
        if (ranks % (pipeline * tensor) != 0) continue;
        for (const AnySchedule schedule : {alternating, zero_bubble, gpipe}) {
          for (const int stages : {pipeline, 2 * pipeline})
            all.push_back(
                {ranks / pipeline / tensor, tensor, pipeline, stages, schedule, ranks % 2 == 0});
        }
      }
    }
  }
  return all;
}

template <class Stage>
using SgdTrainer = ddp::Trainer<Model, test::Communicator, ddp::SizedBuckets, AnySchedule,
                                ddp::Fp64, ddp::Sgd, ddp::ClipNorm, Stage>;

}  // namespace

TEST_CASE("on one stage, the gradient is that of the loss") {
  on_mesh({}, [](const ddp::Mesh& mesh) {
    Model model{mesh};
    SgdTrainer<ddp::Replicated> trainer{model, mesh, alternating, ddp::Sgd{.lr = 1e-7},
                                        ddp::ClipNorm{1e9}};
    const ddp::StepReport report = trainer.step(2, model.on({1, 2}));
    const ddp::Loss after = trainer.evaluate(2, model.on({1, 2}));
    CHECK((report.loss - after.sum / after.count) / 1e-7 ==
          doctest::Approx(report.grad_norm * report.grad_norm).epsilon(1e-4));
  });
}

TEST_CASE_TEMPLATE("every mesh and schedule gives one rank's loss, norms and weights", Stage,
                   ddp::Replicated, ddp::Zero1, ddp::Zero2) {
  const auto on = [](const Layout& layout) {
    return result_on(layout, ddp::Fp64{}, sgd, ddp::ClipNorm{0.1}, Stage{});
  };
  const Numbers expected = on({});
  REQUIRE(expected[2] > 0.1);  // The clipping has an effect.
  for (int number = 0; const Layout& layout : layouts()) {
    if (!std::same_as<Stage, ddp::Zero1> && number++ % 5 != 0) continue;
    INFO(layout.data, " x ", layout.tensor, " x ", layout.pipeline, " with ", layout.stages);
    CHECK(test::distance(on(layout), expected) < 1e-10);
  }
}

TEST_CASE("with Reproducible, the bits do not depend on the replicas, stages or schedule") {
  const auto on = [](const Layout& layout) {
    return result_on(layout, ddp::Fp64{}, ddp::Reproducible{}, ddp::ClipNorm{0.1}, ddp::Zero2{});
  };
  const Numbers expected = on({});
  for (const Layout& layout :
       {Layout{1, 1, 1, 2}, Layout{1, 1, 1, 3, zero_bubble, true}, Layout{2, 1, 2, 4, zero_bubble},
        Layout{1, 1, 3, 3, gpipe}, Layout{2, 1, 1, 1, alternating, true}}) {
    if (is_on_cpu || layout.pipeline == 2) CHECK(test::same_bits(on(layout), expected));
  }
}

TEST_CASE("Muon, groups and an average work across stages") {
  const auto on = [](const Layout& layout) {
    Numbers result;
    const test::Scratch folder;
    on_mesh(layout, [&](const ddp::Mesh& mesh) {
      Model model{mesh};
      ddp::Trainer trainer{
          model,
          mesh,
          test::Communicator{mesh.data()},
          ddp::Fp64{},
          ddp::Zero1{},
          ddp::Ema{.decay = 0.5},
          ddp::ParameterGroups{ddp::group("table", ddp::Muon{.lr = 0.02}),
                               ddp::group("layers.4.up", ddp::Muon{.lr = 0.01}), sgd}};
      train(trainer, model, mesh);
      trainer.save(folder / "saved");
      trainer.load(folder / "saved");
      const Numbers average = trainer.with_average([&] { return model.whole_weights(); });
      if (mesh.world().rank() == 0) result = average;
    });
    return result;
  };
  CHECK(test::distance(on({2, 1, 2}), on({})) < 1e-5);  // Muon iterates in float.
}

TEST_CASE("all stages skip a step that overflows on one, and lower one loss scale") {
  using Half = test::StagedModel<ddp::float16>;
  const auto on = [](const Layout& layout) {
    Numbers result;
    on_mesh(layout, [&](const ddp::Mesh& mesh) {
      Half model{mesh};
      ddp::Fp16 precision;
      precision.initial_scale = 64;
      ddp::Trainer trainer{model,     mesh, test::Communicator{mesh.data()},
                           precision, sgd,  layout.schedule};
      const Numbers first = model.whole_weights();
      model.in_backward = [&](ddp::Backward& back) {
        if (back.is_last())
          Half::add_to(*model.last_table, Numbers(9, std::numeric_limits<double>::infinity()));
      };
      CHECK(!trainer.step(2, model.on({1, 2})).updated);
      CHECK(model.whole_weights() == first);
      model.in_backward = [](ddp::Backward& /*back*/) {};
      CHECK(trainer.step(3, model.on({1, 2, 3})).loss_scale == 32);
      const Numbers weights = model.whole_weights();
      CHECK(test::distance(weights, first) > 0.02);
      if (mesh.world().rank() == 0) result = weights;
    });
    return result;
  };
  CHECK(test::distance(on({2, 1, 2, 4, zero_bubble}), on({})) < 2e-3);
}

TEST_CASE("a checkpoint moves between pipelines, with its frozen and unused tensors") {
  const test::Scratch folder;
  const auto run = [&]<class Stage>(const Layout& layout, Stage /*stage*/, const std::string& from,
                                    const std::string& to) {
    Numbers result;
    on_mesh(layout, [&](const ddp::Mesh& mesh) {
      Model model{mesh, layout.has_two_tables};
      SgdTrainer<Stage> trainer{
          model, mesh, sgd, small_buckets, layout.schedule, ddp::ClipNorm{0.1}};
      from.empty() ? trainer.freeze("layers.4.up") : trainer.load(folder / from);
      model.skipped_layer = from.empty() ? 3 : -1;
      const Numbers seen = train(trainer, model, mesh);
      trainer.save(folder / to);
      trainer.export_weights(folder / (to + ".safetensors"));
      CHECK(trainer.import_weights(folder / (to + ".safetensors")).unused.empty());
      CHECK(ddp::inspect_weights(folder / (to + ".safetensors")).tensors.size() == 16);
      if (mesh.world().rank() == 0) result = seen;
    });
    return result;
  };
  const Numbers first = run({}, ddp::Replicated{}, "", "alone");
  CHECK(test::distance(run({2, 1, 2, 4, zero_bubble}, ddp::Zero1{}, "", "staged"), first) < 1e-10);
  if (!is_on_cpu) return;  // The other loads use no further part of a device.
  const Numbers second = run({}, ddp::Replicated{}, "alone", "alone2");
  CHECK(test::distance(run({1, 2, 3}, ddp::Replicated{}, "staged", "later"), second) < 1e-10);
  CHECK(test::distance(run({}, ddp::Zero1{}, "staged", "later"), second) < 1e-10);
  CHECK(test::distance(run({2, 1, 2}, ddp::Zero2{}, "alone", "later"), second) < 1e-10);
  CHECK(test::distance(run({2, 1, 1, 2, gpipe, true}, ddp::Zero2{}, "staged", "later"), second) <
        1e-10);
}

TEST_CASE("Zero3 runs the same code on one stage") {
  const auto on = [](const Layout& layout) {
    return result_on(layout, ddp::Fp64{}, sgd, ddp::ClipNorm{0.1}, ddp::Zero3{});
  };
  CHECK(test::distance(on({3, 1, 1, 1, zero_bubble, true}),
                       result_on({}, ddp::Fp64{}, sgd, ddp::ClipNorm{0.1}, ddp::Zero1{})) < 1e-10);
}

// A model that is split over a mesh trains as it does on one rank.
#include <concepts>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <initializer_list>
#include <limits>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include <doctest/doctest.h>

#include "ddp/ddp.hpp"
#include "ddp/muon.hpp"

#include "tests/support/checks.hpp"
#include "tests/support/files.hpp"
#include "tests/support/platform.hpp"
#include "tests/support/ranks.hpp"
#include "tests/support/split_model.hpp"

namespace {

using test::Numbers;
using Model = test::SplitModel<double>;

constexpr bool is_on_cpu = std::same_as<test::Communicator::Device, ddp::Cpu>;

/// The sizes of a mesh.
struct Layout {
  int data = 1;
  int tensor = 1;
};

/// Each matrix gets a bucket of its own, so that buckets travel between the closure's sums.
constexpr ddp::SizedBuckets small_buckets{.bytes = 256, .first_bytes = 256};
constexpr ddp::Sgd sgd{.lr = 0.05, .momentum = 0.9, .weight_decay = 0.01};

void on_mesh(Layout layout, const std::function<void(const ddp::Mesh&)>& body) {
  test::on_threads(layout.data * layout.tensor, [&](ddp::World& world) {
    const ddp::Mesh mesh{world, {.tensor = layout.tensor}};
    body(mesh);
  });
}

/// Collective. Returns what three steps report, and then the weights.
template <class T>
Numbers train(auto& trainer, test::SplitModel<T>& model, const ddp::Mesh& mesh) {
  Numbers seen;
  for (int step = 0; step < 3; ++step) {
    const ddp::StepReport report = test::reduce_ragged(trainer, model, mesh);
    seen.insert(seen.end(), {report.loss, report.count, report.grad_norm});
    for (const auto& [name, norm] : trainer.gradient_norms()) seen.push_back(norm);
    REQUIRE(trainer.step().updated);
  }
  const Numbers weights = trainer.with_values([&] { return test::whole_weights(model, mesh); });
  seen.insert(seen.end(), weights.begin(), weights.end());
  REQUIRE(test::same_bits(seen, mesh.world().broadcast(seen)));
  return seen;
}

template <class T = double>
Numbers result_on(Layout layout, const auto&... policies) {
  Numbers result;
  on_mesh(layout, [&](const ddp::Mesh& mesh) {
    test::SplitModel<T> model{mesh};
    ddp::Trainer trainer{model, mesh, test::Communicator{mesh.data()}, small_buckets, policies...};
    const Numbers seen = train(trainer, model, mesh);
    if (mesh.world().rank() == 0) result = seen;
  });
  return result;
}

/// Returns every mesh of up to 8 ranks. The model of CUDA is slow, and gets a choice of them.
std::vector<Layout> layouts() {
  if (!is_on_cpu) return {{1, 2}, {2, 2}, {2, 3}};
  std::vector<Layout> all;
  for (int data = 1; data <= 8; ++data) {
    for (int tensor = 1; data * tensor <= 8; ++tensor) all.push_back({data, tensor});
  }
  return all;
}

template <class Stage>
using SgdTrainer = ddp::Trainer<Model, test::Communicator, ddp::SizedBuckets, ddp::Fp64, ddp::Sgd,
                                ddp::ClipNorm, Stage>;

/// Calls `body` on each rank of a 2 x 2 mesh, and expects an error with all of `parts` on each.
void check_mistake(
    const std::function<void(Model&, SgdTrainer<ddp::Zero1>&, const ddp::Mesh&)>& body,
    std::initializer_list<std::string_view> parts) {
  test::check_all_throw(
      4,
      [&](ddp::World& world) {
        const ddp::Mesh mesh{world, {.tensor = 2}};
        Model model{mesh};
        SgdTrainer<ddp::Zero1> trainer{model, mesh, sgd, ddp::ClipNorm{1}};
        body(model, trainer, mesh);
        world.barrier();
      },
      parts);
}

}  // namespace

TEST_CASE_TEMPLATE("every mesh gives one rank's loss, norms and weights", Stage, ddp::Replicated,
                   ddp::Zero1, ddp::Zero2, ddp::Zero3) {
  const auto on = [](Layout layout) {
    return result_on(layout, ddp::Fp64{}, sgd, ddp::ClipNorm{0.1}, Stage{});
  };
  const Numbers expected = on({});
  REQUIRE(expected[2] > 0.1);  // The clipping has an effect.
  for (const Layout layout : layouts()) {
    CAPTURE(layout.data);
    CAPTURE(layout.tensor);
    CHECK(test::distance(on(layout), expected) < 1e-10);
  }
}

TEST_CASE_TEMPLATE("Muon sees the whole of a split matrix", Stage, ddp::Replicated, ddp::Zero1) {
  const auto on = [](Layout layout) {
    const auto is_whole_matrix = [](std::string_view /*name*/, const ddp::Shape& shape) {
      return shape == ddp::Shape{72, 5} || shape == ddp::Shape{5, 36} || shape == ddp::Shape{11, 5};
    };
    return result_on(layout, ddp::Fp64{}, Stage{},
                     ddp::ParameterGroups{ddp::group(is_whole_matrix, ddp::Muon{.lr = 0.02}), sgd});
  };
  const Numbers expected = on({});
  for (const Layout layout : {Layout{1, 2}, Layout{2, 3}})
    CHECK(test::distance(on(layout), expected) < 1e-5);  // Muon iterates in float.
}

TEST_CASE("with Reproducible, the bits do not depend on the size of the data axis") {
  const auto on = [](Layout layout) {
    return result_on(layout, ddp::Fp64{}, ddp::Reproducible{}, ddp::ClipNorm{0.1}, ddp::Zero1{});
  };
  // NCCL may add three terms of the model's own sums in any order.
  const int tensor = is_on_cpu ? 3 : 2;
  const Numbers expected = on({1, tensor});
  CHECK(test::same_bits(on({2, tensor}), expected));
  CHECK(test::distance(on({2, 1}), expected) < 1e-5);
}

TEST_CASE("all ranks skip a step that overflows on one, and lower one loss scale") {
  using Half = test::SplitModel<ddp::float16>;
  on_mesh({2, 2}, [](const ddp::Mesh& mesh) {
    Half model{mesh};
    ddp::Fp16 precision;
    precision.initial_scale = 64;
    ddp::Trainer trainer{model, mesh, test::Communicator{mesh.data()}, precision, ddp::Zero2{}};
    const Numbers first = test::whole_weights(model, mesh);
    const auto step = [&] {
      return trainer.step([&](ddp::Backward& pass) { return model.pass(1, pass); });
    };
    for (ddp::Parameter<ddp::float16>* tensor : {&model.bias, &model.out, &model.gain}) {
      model.before_ready = [&] {
        const Numbers infinite(tensor->grad().size(), std::numeric_limits<double>::infinity());
        if (mesh.world().rank() == 3) Half::add_to(*tensor, infinite);
      };
      CHECK(!step().updated);
    }
    CHECK(test::whole_weights(model, mesh) == first);
    model.before_ready = [] {};
    const ddp::StepReport report = step();
    CHECK(report.updated);
    CHECK(report.loss_scale == 8);
  });
}

TEST_CASE("a checkpoint moves between any two meshes") {
  const test::Scratch folder;
  const auto run = [&]<class Stage>(Layout layout, Stage /*stage*/, const std::string& from,
                                    const std::string& to) {
    Numbers result;
    on_mesh(layout, [&](const ddp::Mesh& mesh) {
      Model model{mesh};
      SgdTrainer<Stage> trainer{model, mesh, sgd, small_buckets, ddp::ClipNorm{0.1}};
      if (!from.empty()) trainer.load(folder / from);
      const Numbers seen = train(trainer, model, mesh);
      trainer.save(folder / to);
      if (mesh.world().rank() == 0) result = seen;
    });
    return result;
  };
  run({}, ddp::Replicated{}, "", "alone");
  run({}, ddp::Replicated{}, "alone", "alone");
  const Numbers expected = run({}, ddp::Replicated{}, "alone", "alone");
  run({2, 2}, ddp::Zero3{}, "", "split");
  run({2, 3}, ddp::Replicated{}, "split", "split");
  CHECK(test::distance(run({2, 2}, ddp::Zero1{}, "split", "later"), expected) < 1e-10);
  CHECK(test::distance(run({}, ddp::Replicated{}, "split", "later"), expected) < 1e-10);
}

TEST_CASE("an unmarked tensor starts equal on a tensor group, and rounding cannot make it drift") {
  on_mesh({2, 2}, [](const ddp::Mesh& mesh) {
    Model model{mesh};
    model.scale.value()[0] += mesh.world().rank();
    SgdTrainer<ddp::Zero1> trainer{model, mesh, sgd, ddp::ClipNorm{1}};
    model.before_ready = [&] {
      Model::add_to(model.bias, Numbers(5, 1e-12 * mesh.tensor().rank()));
    };
    const Numbers seen = train(trainer, model, mesh);
    const Numbers bias = test::read(model.bias.value());
    CHECK(test::same_bits(bias, mesh.world().broadcast(bias)));
  });
}

TEST_CASE("a mistake on a mesh is an error that names its cause") {
  SUBCASE("a forgotten sum") {
    check_mistake(
        [](Model& model, auto& trainer, const ddp::Mesh& mesh) {
          model.forgets_sum = true;
          train(trainer, model, mesh);
        },
        {"the gradient of 'scale', which has no mark, differs", "partial_gradient"});
  }
  SUBCASE("other samples") {
    check_mistake(
        [](Model& model, auto& trainer, const ddp::Mesh& mesh) {
          const auto sample = static_cast<std::size_t>(mesh.world().rank());
          trainer.step([&](ddp::Backward& pass) { return model.pass(sample, pass); });
        },
        {"the losses of", "need the same samples"});
  }
  SUBCASE("a sampler of the whole world") {
    check_mistake(
        [](Model& model, auto& trainer, const ddp::Mesh& mesh) {
          ddp::Sampler sampler{mesh.world(), {.samples = 8, .global_batch = 4}};
          const auto sample = static_cast<std::size_t>(sampler.next().front());
          trainer.step([&](ddp::Backward& pass) { return model.pass(3 * sample, pass); });
        },
        {"build the ddp::Sampler on mesh.data()"});
  }
  SUBCASE("values that one tensor rank has written") {
    check_mistake(
        [](Model& model, auto& trainer, const ddp::Mesh& mesh) {
          if (mesh.tensor().rank() == 1) test::write(model.gain.value(), Numbers(5, 1));
          train(trainer, model, mesh);
        },
        {"diverged", "'gain'"});
  }
}

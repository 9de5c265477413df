// Marks, on every kind of storage, in files, and as observers see them.
#include <cstddef>
#include <cstdint>
#include <functional>
#include <initializer_list>
#include <numeric>
#include <string>
#include <string_view>
#include <vector>

#include <Eigen/Core>
#include <doctest/doctest.h>

#include "ddp/ddp.hpp"
#include "ddp/eigen.hpp"

#include "examples/policies/top_k.hpp"
#include "tests/support/checks.hpp"
#include "tests/support/files.hpp"
#include "tests/support/inline_model.hpp"
#include "tests/support/ranks.hpp"
#include "tests/support/split_model.hpp"

namespace {

using test::Numbers;

/// Storage that the model owns. Each element starts as its index in the whole tensor, row by row.
struct Owned {
  explicit Owned(const ddp::Mesh& mesh) : part{mesh, 70} {
    for (Eigen::Index i = 0; i < part.size(); ++i) {
      const auto index = static_cast<double>(part.offset() + i);
      tall.row(i) << 3 * index, 3 * index + 1, 3 * index + 2;
      wide.col(i) << index, 70 + index, 140 + index;
      counts[static_cast<std::size_t>(i)] = static_cast<int>(index);
    }
  }

  void visit_parameters(auto&& visit) {
    visit("tall", tall, dtall, part.along(0));
    visit("wide", wide, dwide, {.weight_decay = false}, part.along(1));
    visit("gain", gain, dgain, ddp::partial_gradient, {.lr_scale = 2});
    visit("counts", ddp::buffer(counts), part.along(0));
  }

  ddp::Split part;
  Eigen::MatrixXd tall{part.size(), 3}, dtall = tall;
  Eigen::MatrixXd wide{3, part.size()}, dwide = wide;
  double gain = 0, dgain = 0;
  std::vector<int> counts = std::vector<int>(static_cast<std::size_t>(part.size()));
};

template <class T>
std::string counting(std::size_t size, T first = 0) {
  std::vector<T> numbers(size);
  std::iota(numbers.begin(), numbers.end(), first);
  return test::bytes_of(numbers);
}

TEST_CASE("files hold the unsplit tensors of storage that the model owns") {
  const test::Scratch folder;
  test::on_threads(6, [&](ddp::World& world) {
    const ddp::Mesh mesh{world, {.tensor = 3}};
    Owned model{mesh};
    Owned teacher{mesh};
    ddp::Trainer trainer{
        model, mesh, ddp::Fp64{}, ddp::Sgd{.lr = 1}, ddp::Zero1{}, ddp::Ema{.decay = 0.5}};
    ddp::Checkpoints checkpoints{{.directory = folder / "run", .every_steps = 1}, trainer, teacher};
    trainer.step([&](ddp::Backward& /*pass*/) {
      model.dtall.array() -= 1;
      model.dwide.array() -= 1;
      model.dgain -= mesh.tensor().rank() + 1;
      return ddp::Loss{.sum = 1, .count = 1};
    });
    CHECK(model.gain == 12);
    trainer.with_average([&] { trainer.export_weights(folder / "weights"); });
    CHECK(checkpoints.after_step().saved);
    checkpoints.finish();
    test::check_mentions(test::error_of([&] { ddp::export_weights(model, folder / "part"); }),
                         {"'tall' is split over 3 ranks"});
  });
  for (const char* file : {"weights", "run/step-000000001/model.safetensors"}) {
    CHECK(test::stored_bytes(folder / file, "tall") == counting<double>(210, 1));
    CHECK(test::stored_bytes(folder / file, "wide") == counting<double>(210, 1));
    CHECK(test::stored_bytes(folder / file, "counts") == counting<int>(70));
  }
  CHECK(test::stored_bytes(folder / "run/step-000000001/extras.safetensors", "0.wide") ==
        counting<double>(210));

  test::on_threads(4, [&](ddp::World& world) {
    const ddp::Mesh mesh{world, {.tensor = 4}};
    const Owned first{mesh};
    Owned model{mesh};
    ddp::import_weights(
        model, folder / "weights",
        {.rename = {{"tall", "wide"}, {"wide", "tall"}}, .transpose = {"tall", "wide"}});
    CHECK(model.wide == (first.tall.transpose().array() + 1).matrix());
    CHECK(model.tall == (first.wide.transpose().array() + 1).matrix());
  });
}

/// Collects what an observer is told.
struct Witness {
  using Role = ddp::role::Observer;

  static ddp::StepNeeds needs(std::int64_t /*steps*/) {
    return {.first_gradient = true, .events = true};
  }

  void after_step(const ddp::FinishedStep& step) {
    first_norm = step.first_gradient.value_or(ddp::FirstGradient{}).norm;
    exchanged.clear();
    for (const ddp::StepEvent& event : step.events) {
      if (event.kind == ddp::StepEvent::Kind::exchange) exchanged.push_back(event.bytes);
    }
  }

  double first_norm = 0;
  std::vector<std::int64_t> exchanged;
};

TEST_CASE("observers and tuned buckets work on a mesh") {
  const test::Scratch folder;
  std::vector<Numbers> results;
  for (const int tensor : {1, 3}) {
    test::on_threads(2 * tensor, [&](ddp::World& world) {
      const ddp::Mesh mesh{world, {.tensor = tensor}};
      test::SplitModel<double> model{mesh};
      ddp::Trainer trainer{model,
                           mesh,
                           ddp::Fp64{},
                           ddp::Sgd{.lr = 0.01, .momentum = 0.5},
                           ddp::Zero1{},
                           ddp::TunedBuckets{.steps = 2},
                           Witness{},
                           ddp::ReplicaCheck{.every_steps = 1},
                           ddp::Trace{world, folder / "trace"}};
      const auto sample = static_cast<std::size_t>(mesh.data().rank());
      while (trainer.steps() < 12)
        trainer.step([&](ddp::Backward& pass) { return model.pass(sample, pass); });
      const Witness& witness = trainer.observer<Witness>();
      if (tensor > 1) CHECK(witness.exchanged == std::vector<std::int64_t>{40, 40, 8, 40, 40});
      Numbers seen = test::whole_weights(model, mesh);
      seen.push_back(witness.first_norm);
      if (world.rank() == world.size() - 1) results.push_back(seen);
    });
  }
  CHECK(results[0].back() > 0);
  CHECK(test::distance(results[1], results[0]) < 1e-10);
  test::check_mentions(test::read_file(folder / "trace"),
                       {"rank 5 (data 1, tensor 2)", "tensor group"});
}

TEST_CASE("a communicator that compresses buckets leaves the unmarked tensors equal") {
  test::on_threads(4, [](ddp::World& world) {
    const ddp::Mesh mesh{world, {.tensor = 2}};
    test::SplitModel<float> model{mesh};
    ddp::Trainer trainer{model, mesh, ddp::Sgd{.lr = 0.01}, TopK<ddp::Host>{mesh.data(), 0.1}};
    const std::vector first = test::read(model.bias.value());
    while (trainer.steps() < 3) {
      test::reduce_ragged(trainer, model, mesh);
      trainer.step();
    }
    const std::vector bias = test::read(model.bias.value());
    CHECK(bias != first);
    CHECK(bias == world.broadcast(bias));
  });
}

TEST_CASE("a split whose marks are all forgotten is an error") {
  test::check_all_throw(4,
                        [](ddp::World& world) {
                          const ddp::Mesh mesh{world, {.tensor = 2}};
                          const ddp::Split hidden{mesh, 8};
                          ddp::Parameter<float> up{{hidden.size(), 3}};
                          up.value()[0] = static_cast<float>(hidden.offset());
                          test::InlineModel model{[&](auto& visit) { visit("up", up); }};
                          const ddp::Trainer trainer{model, mesh};
                        },
                        {"the tensor 'up' differs", "marks nothing"});
}

TEST_CASE("a split that does not fit is an error that names its cause") {
  const auto check = [](const std::function<void(const ddp::Mesh&)>& body,
                        std::initializer_list<std::string_view> parts) {
    test::check_all_throw(
        4, [&](ddp::World& world) { body(ddp::Mesh{world, {.tensor = 2}}); }, parts);
  };
  const auto build = [](const ddp::Mesh& mesh, auto visitor) {
    test::InlineModel model{visitor};
    const ddp::Trainer trainer{model,      mesh,         ddp::Fp64{},
                               ddp::Sgd{}, ddp::Zero1{}, ddp::Ema{.decay = 0.5}};
  };
  check([](const ddp::Mesh& mesh) { ddp::Split(mesh, 1, 64); },
        {"cannot deal 1 heads", "to 2 ranks"});
  check(
      [&](const ddp::Mesh& mesh) {
        ddp::Parameter<double> whole{{4, 3}};
        build(mesh, [&](auto& visit) { visit("up", whole, ddp::Split{mesh, 4}.along(0)); });
      },
      {"'up' has the shape [4, 3]", "2 of the 4 indices of dimension 0"});
  check(
      [&](const ddp::Mesh& mesh) {
        ddp::Parameter<double> part{{ddp::Split{mesh, 5}.size()}};
        build(mesh, [&](auto& visit) { visit("up", part); });
      },
      {"the ranks differ", "'up'"});
  check(
      [&](const ddp::Mesh& mesh) {
        ddp::Parameter<double> weight{{2}};
        int slope = mesh.tensor().rank();
        build(mesh, [&](auto& visit) {
          visit("weight", weight);
          visit("slope", ddp::constant(slope));
        });
      },
      {"the buffer 'slope' differs"});
  check(
      [](const ddp::Mesh& mesh) {
        Owned model{mesh};
        const ddp::Trainer trainer{model,      mesh.world(), ddp::Fp64{},
                                   ddp::Sgd{}, ddp::Zero1{}, ddp::Ema{.decay = 0.5}};
      },
      {"'tall' is split", "in place of a world"});
  check(
      [](const ddp::Mesh& mesh) {
        Owned model{mesh};
        const ddp::Trainer trainer{model, mesh, ddp::Fp64{}, ddp::Sgd{}, ddp::Host{mesh.tensor()}};
      },
      {"must be built on mesh.data()"});
}

}  // namespace

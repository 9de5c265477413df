// Saving and loading at every stage, from the memory of any device.
#include <cstdint>
#include <string>
#include <vector>

#include <doctest/doctest.h>

#include "ddp/ddp.hpp"

#include "tests/support/checks.hpp"
#include "tests/support/column_major.hpp"
#include "tests/support/files.hpp"
#include "tests/support/layers.hpp"
#include "tests/support/noise.hpp"
#include "tests/support/platform.hpp"
#include "tests/support/ranks.hpp"

namespace {

/// A trainer of `test::Layers`, whose steps have the same six samples on any number of ranks.
template <class Precision, class Stage>
struct Run {
  using Model = test::Layers<typename Precision::Value>;

  Run(ddp::World& own_world, int seed, int bucket_bytes, Precision precision = {})
      : world{&own_world},
        model{{40, 3, 0, 300, 1, 17}, seed},
        trainer{model,
                own_world,
                precision,
                ddp::AdamW{.lr = 0.05},
                ddp::ClipNorm{1e30},
                ddp::SizedBuckets{.bytes = bucket_bytes, .first_bytes = bucket_bytes}} {}

  ddp::StepReport step() {
    std::vector<double> seen;
    for (int i = world->rank(); i < 6; i += world->size()) {
      trainer.accumulate(
          [&](ddp::Backward& pass) { return model.pass(6 * trainer.steps() + i, pass, seen); });
    }
    return trainer.step();
  }

  std::vector<double> values() {
    return trainer.with_values([&] { return model.values(); });
  }

  ddp::World* world;
  Model model;
  ddp::Trainer<Model, test::Communicator, Precision, Stage, ddp::ClipNorm> trainer;
};

bool same_training_state(const std::string& a, const std::string& b) {
  const auto same = [&](const char* file) {
    return test::read_file(a + file) == test::read_file(b + file);
  };
  return same("/model.safetensors") && same("/optimizer.safetensors");
}

TEST_CASE("a checkpoint loads at any world size, bucket size and stage") {
  const test::Scratch scratch;
  std::vector<double> unbroken;
  test::on_threads(4, [&](ddp::World& world) {
    Run<ddp::Bf16, ddp::Zero3> run{world, 0, 64};
    run.step();
    run.step();
    run.trainer.save(scratch / "first");
    run.step();
    const std::vector<double> values = run.values();
    if (world.rank() == 0) unbroken = values;
  });

  for (const int ranks : {1, 3, 6}) {
    CAPTURE(ranks);
    test::on_threads(ranks, [&](ddp::World& world) {
      const auto resume = [&]<class Stage>(Stage /*stage*/, int bucket_bytes) {
        Run<ddp::Bf16, Stage> run{world, 9, bucket_bytes};
        run.trainer.load(scratch / "first");
        CHECK(run.trainer.steps() == 2);
        run.trainer.save(scratch / "again");
        CHECK(same_training_state(scratch / "first", scratch / "again"));
        run.step();
        CHECK(test::same_bits(run.values(), unbroken));
      };
      resume(ddp::Replicated{}, 200);
      resume(ddp::Zero1{}, 1 << 20);
      resume(ddp::Zero2{}, 1);
      resume(ddp::Zero3{}, 700);
    });
  }
}

TEST_CASE("the loss scale goes on growing after a load") {
  const test::Scratch scratch;
  test::on_threads(2, [&](ddp::World& world) {
    const ddp::Fp16 precision{.initial_scale = 4, .growth_interval = 4};
    Run<ddp::Fp16, ddp::Replicated> first{world, 0, 64, precision};
    for (int i = 0; i < 3; ++i) first.step();
    first.trainer.save(scratch.path());
    Run<ddp::Fp16, ddp::Replicated> second{
        world, 0, 64, {.initial_scale = 64, .growth_interval = 4}};
    second.trainer.load(scratch.path());
    CHECK(second.step().loss_scale == 4);
    CHECK(second.step().loss_scale == 8);
  });
}

TEST_CASE("a second trainer is an extra, and may be sharded") {
  const test::Scratch scratch;
  test::on_threads(3, [&](ddp::World& world) {
    Run<ddp::Bf16, ddp::Replicated> generator{world, 1, 64};
    Run<ddp::Bf16, ddp::Zero3> critic{world, 2, 64};
    critic.step();
    generator.trainer.save(scratch.path(), critic.trainer);
    critic.step();
    const std::vector<double> unbroken = critic.values();

    Run<ddp::Bf16, ddp::Zero1> resumed{world, 3, 500};
    generator.trainer.load(scratch.path(), resumed.trainer);
    resumed.step();
    CHECK(generator.trainer.steps() == 0);
    CHECK(resumed.trainer.steps() == 2);
    CHECK(test::same_bits(resumed.values(), unbroken));
  });
}

/// A column-major matrix that the model owns, and a buffer on the device and one on the host.
struct Columns {
  static constexpr int rows = 7;
  static constexpr int columns = 11;

  test::Array<float> w{rows * columns}, dw{rows * columns};
  test::Array<float> mean{2};
  std::int64_t seen = 0;

  void visit_parameters(auto&& visit) {
    visit("w", test::ColumnMajor<float>{w.span().data(), rows, columns},
          test::ColumnMajor<float>{dw.span().data(), rows, columns});
    visit("mean", ddp::buffer(mean.view()));
    visit("seen", ddp::buffer(seen));
  }
};

TEST_CASE("files hold matrices by rows, rank 0's buffers, and extras from the device") {
  const test::Scratch scratch;
  const std::vector<float> gradient = test::whole_noise(1, 77);
  const std::vector<float> average = test::noise(2, 9);
  std::vector<float> trained;
  test::on_threads(3, [&](ddp::World& world) {
    Columns model;
    ddp::Trainer<Columns, test::Communicator, ddp::Sgd, ddp::Zero1> trainer{
        model, world, ddp::Sgd{.lr = 2, .momentum = 0.5}};
    trainer.step([&](ddp::Backward& /*pass*/) {
      test::add(model.dw.span(), gradient);
      return ddp::Loss{.count = 1};
    });
    test::write(model.mean.span(), {static_cast<float>(world.rank()) + 1, 5});
    model.seen = 40 + world.rank();
    test::Array<float> extra{9};
    test::write(extra.span(), average);
    trainer.save(scratch.path(), extra.view());
    if (world.rank() == 0) trained = test::read(model.w.span());
  });
  CHECK(trained[5] == -2 * gradient[5]);
  CHECK(test::stored_bytes(scratch / "model.safetensors", "w") ==
        test::bytes_of(test::by_rows(trained, 7)));
  CHECK(test::stored_bytes(scratch / "optimizer.safetensors", "w.momentum_buffer") ==
        test::bytes_of(test::by_rows(gradient, 7)));
  CHECK(ddp::inspect_weights(scratch / "model.safetensors").tensors.at("w").shape ==
        std::vector<std::int64_t>{7, 11});

  test::on_threads(2, [&](ddp::World& world) {
    Columns model;
    ddp::Trainer<Columns, test::Communicator, ddp::Sgd, ddp::Zero1> trainer{model, world};
    test::Array<float> extra{9};
    trainer.load(scratch.path(), extra.view());
    CHECK(test::read(model.w.span()) == trained);
    CHECK(test::read(model.mean.span()) == std::vector<float>{1, 5});
    CHECK(model.seen == 40);
    CHECK(test::read(extra.span()) == average);
  });
}

TEST_CASE("imported weights keep their digits in the master copy, under sharding too") {
  const test::Scratch scratch;
  const test::Layers<float> source{{40, 3, 0, 300, 1, 17}, 5};
  ddp::export_weights(source, scratch / "wide.safetensors");
  test::on_threads(3, [&](ddp::World& world) {
    Run<ddp::Bf16, ddp::Zero3> run{world, 0, 64};
    run.trainer.import_weights(scratch / "wide.safetensors");
    CHECK(run.values() == Run<ddp::Bf16, ddp::Zero3>{world, 5, 64}.values());
    run.trainer.save(scratch / "saved");
    run.trainer.export_weights(scratch / "narrow.safetensors");
  });
  CHECK(test::stored_bytes(scratch / "saved/optimizer.safetensors", "layers.3.master") ==
        test::bytes_of(test::noise(8, 300)));
  CHECK(test::stored_bytes(scratch / "narrow.safetensors", "layers.3") ==
        test::bytes_of(test::noise<ddp::bfloat16>(8, 300)));
}

TEST_CASE("a save is refused in the middle of a step, and training goes on") {
  const test::Scratch scratch;
  test::on_threads(2, [&](ddp::World& world) {
    Run<ddp::Bf16, ddp::Zero3> run{world, 0, 64};
    const auto save = [&] { return test::error_of([&] { run.trainer.save(scratch.path()); }); };
    test::check_mentions(run.trainer.with_values(save), {"inside with_values()"});
    run.trainer.accumulate([](ddp::Backward& /*pass*/) { return ddp::Loss{}; });
    test::check_mentions(save(), {"not after accumulate()"});
    CHECK(run.step().updated);
  });
  CHECK(test::names_in(scratch.path()).empty());
}

}  // namespace

// What the stages of a pipeline send each other, when they do, and the mistakes in that.
#include <algorithm>
#include <atomic>
#include <chrono>
#include <cmath>
#include <csignal>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <initializer_list>
#include <iostream>
#include <span>
#include <sstream>
#include <stdexcept>
#include <string>
#include <string_view>
#include <thread>
#include <utility>
#include <vector>

#include <doctest/doctest.h>

#include "ddp/ddp.hpp"

#include "tests/support/checks.hpp"
#include "tests/support/cluster.hpp"
#include "tests/support/files.hpp"
#include "tests/support/ranks.hpp"

namespace {

using Floats = std::vector<float>;
using Backward = std::function<void(ddp::Backward&)>;

/// It has a weight and a buffer for each stage that the rank holds.
struct Stages {
  explicit Stages(const ddp::Mesh& mesh) {
    for (int stage = 0; stage < mesh.stages(); ++stage) {
      if (mesh.holds(stage)) held.emplace_back().name = std::to_string(stage);
    }
  }

  void visit_parameters(auto&& visit) {
    for (Stage& stage : held) {
      stage.is_tied ? visit(stage.name, stage.weight, ddp::tied) : visit(stage.name, stage.weight);
      visit("seen" + stage.suffix + stage.name, ddp::buffer(stage.seen));
    }
  }

  struct Stage {
    std::string name;
    std::string suffix;
    bool is_tied = false;
    ddp::Parameter<float> weight{{4}};
    float seen = 0;
  };
  std::vector<Stage> held;
};

using Trainer = ddp::Trainer<Stages, ddp::ZeroBubble>;

/// Passes one number each way.
Backward relay(ddp::Forward& pass) {
  float x = 0;
  if (!pass.is_first()) pass.receive(x);
  pass.is_last() ? pass.report({.sum = 1, .count = 1}) : pass.send(x);
  return [](ddp::Backward& back) {
    float dx = 0;
    if (!back.is_last()) back.receive(dx);
    if (!back.is_first()) back.send(dx);
  };
}

/// Runs `body` on each rank of a pipeline of three, and expects an error with all `parts` on each.
void check_mistake(const std::function<void(Stages&, const ddp::Mesh&)>& body,
                   std::initializer_list<std::string_view> parts) {
  test::check_all_throw(
      3,
      [&](ddp::World& world) {
        const ddp::Mesh mesh{world, {.pipeline = 3}};
        Stages model{mesh};
        body(model, mesh);
        world.barrier();
      },
      parts);
}

/// Does the same for a step in which `forward` takes the place of stage 1 for micro-batch 2.
void check_pass(const std::function<Backward(ddp::Forward&)>& forward,
                std::initializer_list<std::string_view> parts) {
  check_mistake(
      [&](Stages& model, const ddp::Mesh& mesh) {
        Trainer{model, mesh}.step(4, [&](ddp::Forward& pass) {
          return pass.stage() == 1 && pass.micro_batch() == 2 ? forward(pass) : relay(pass);
        });
      },
      parts);
}

void wait_until(const std::function<bool()>& is_true) {
  while (!is_true()) std::this_thread::sleep_for(std::chrono::milliseconds{1});
}

/// Collective, on two ranks. Stage 1 receives nothing until stage 0 has sent all of a pass.
void send_large_arrays(ddp::World& world, std::atomic<std::int64_t>& sent) {
  const ddp::Mesh mesh{world, {.pipeline = 2}};
  Stages model{mesh};
  Trainer trainer{model, mesh};
  trainer.step(3, [&](ddp::Forward& pass) -> Backward {
    if (pass.is_last()) wait_until([&] { return sent > pass.micro_batch(); });
    for (const std::int64_t size : {3'000'000 + 1000 * pass.micro_batch(), 0L, 1025L, 1L}) {
      const Floats expected(static_cast<std::size_t>(size), static_cast<float>(size));
      Floats x = pass.is_first() ? expected : Floats(expected.size());
      pass.is_first() ? pass.send(x) : pass.receive(x);
      CHECK((x == expected));
      std::fill(x.begin(), x.end(), -1.0F);
    }
    if (pass.is_first()) ++sent;
    return [](ddp::Backward& /*back*/) {};
  });
}

/// A communicator that notes when a bucket has been reduced.
struct Watched : ddp::Host {
  using Host::Host;
  void reduce_bucket(const ddp::GradientBucket<float>& bucket) {
    all_reduce(bucket.gradients);
    if (!bucket.gradients.empty()) ++reduced;
  }
  static inline std::atomic<int> reduced = 0;
};

}  // namespace

TEST_CASE("a send never waits for its peer, and the array may be reused at once") {
  std::atomic<std::int64_t> sent = 0;
  SUBCASE("on one machine") {
    test::on_threads(2, [&](ddp::World& world) { send_large_arrays(world, sent); });
  }
  SUBCASE("between machines") {
    test::on_hosts("ab", [&](ddp::World& world) { send_large_arrays(world, sent); });
  }
  CHECK(sent == 3);
}

TEST_CASE("a backward function may capture its forward pass") {
  test::on_threads(1, [](ddp::World& world) {
    const ddp::Mesh mesh{world, {.stages = 2}};
    Stages model{mesh};
    Trainer{model, mesh}.step(3, [](ddp::Forward& pass) {
      return [&](ddp::Backward& back) {
        CHECK((pass.stage() == back.stage() && pass.micro_batch() == back.micro_batch()));
      };
    });
  });
}

TEST_CASE("the memory in flight does not grow with the number of micro-batches") {
  test::on_threads(2, [](ddp::World& world) {
    const ddp::Mesh mesh{world, {.pipeline = 2}};
    Stages model{mesh};
    Trainer trainer{model, mesh};
    Floats x(25'000);
    const auto forward = [&](ddp::Forward& pass) {
      pass.is_first() ? pass.send(x) : pass.receive(x);
      return [](ddp::Backward& /*back*/) {};
    };
    trainer.step(200, forward);
    trainer.evaluate(200, forward);
    CHECK(trainer.memory().in_flight < 210'000);
    CHECK((trainer.memory().in_flight > 100'000) == (world.rank() == 0));
  });
}

TEST_CASE("the gradients of a rank's other stages are reduced during its last pass") {
  test::on_threads(2, [](ddp::World& world) {
    const ddp::Mesh mesh{world, {.stages = 2}};
    Stages model{mesh};
    ddp::Trainer<Stages, Watched, ddp::ZeroBubble> trainer{
        model, mesh, ddp::SizedBuckets{.bytes = 1, .first_bytes = 1}};
    const ddp::StepReport report = trainer.step(3, [&](ddp::Forward& pass) {
      return [&, rest = relay(pass)](ddp::Backward& back) {
        rest(back);
        ddp::Parameter<float>& weight = model.held[static_cast<std::size_t>(back.stage())].weight;
        back.later([&] {
          if (back.is_first() && back.micro_batch() == 2)
            wait_until([] { return Watched::reduced == 2; });
          weight.grad()[0] += 3;
        });
        back.ready(weight);
      };
    });
    CHECK(report.grad_norm == doctest::Approx(std::sqrt(18.0)));
  });
}

TEST_CASE("each stage's buffers are saved, and its buckets are tuned") {
  const test::Scratch folder;
  test::on_threads(4, [&](ddp::World& world) {
    const ddp::Mesh mesh{world, {.pipeline = 2, .stages = 4}};
    Stages model{mesh};
    ddp::Trainer trainer{model, mesh, ddp::Ema{}, ddp::Zero1{}, ddp::TunedBuckets{.steps = 2}};
    for (Stages::Stage& stage : model.held) stage.seen = std::stof(stage.name);
    for (int step = 0; step < 3; ++step) trainer.step(2, relay);
    trainer.save(folder / "saved");
  });
  test::on_threads(1, [&](ddp::World& world) {
    const ddp::Mesh mesh{world, {.stages = 4}};
    Stages model{mesh};
    ddp::Trainer trainer{model, mesh, ddp::Ema{}, ddp::Zero1{}, ddp::TunedBuckets{.steps = 2}};
    trainer.load(folder / "saved");
    CHECK(model.held[3].seen == 3);
    CHECK(trainer.with_average([&] { return model.held[1].seen; }) == 1);
  });
}

TEST_CASE("the trace has each pass, and the observers see an idle share and a heavy stage") {
  const test::Scratch folder;
  std::ostringstream progress, stragglers;
  test::on_threads(4, [&](ddp::World& world) {
    const ddp::Mesh mesh{world, {.pipeline = 2}};
    Stages model{mesh};
    ddp::Trainer trainer{model,
                         mesh,
                         ddp::ZeroBubble{},
                         ddp::Trace{world, folder / "trace.json"},
                         ddp::Progress{{.log = &progress}},
                         ddp::Stragglers{{.window = 10, .log = &stragglers}}};
    // The observers read this clock, which only stage 1 moves on.
    static thread_local ddp::detail::Clock::time_point now{};
    now = ddp::detail::Clock::now();
    ddp::detail::ActivityTimes::of_this_thread().use_clock([] { return now; });
    for (int step = 0; step < 10; ++step) {
      trainer.step(2, [&](ddp::Forward& pass) {
        if (pass.is_last()) now += std::chrono::milliseconds{5};
        model.held[0].weight.grad()[0] += 1;
        return relay(pass);
      });
    }
  });
  test::check_mentions(test::read_file(folder / "trace.json"),
                       {"(data 1, pipeline 1)", R"("name":"forward 1")", R"("name":"weights 0")",
                        R"("stage":1,"micro_batch":1)"});
  test::check_mentions(progress.str(), {"  idle "});
  test::check_mentions(stragglers.str(),
                       {"stage 1 on rank 2 holds the others up by 10 ms", "fewer layers"});
}

TEST_CASE("arrays that do not match are an error that names both stages") {
  check_pass(
      [](ddp::Forward& pass) {
        Floats x(2);
        pass.receive(x);
        return Backward{};
      },
      {"forward pass of micro-batch 2, stage 1 receives float32 [2], but stage 0 sent float32 []"});
  check_pass(
      [](ddp::Forward& pass) {
        double x = 0;
        pass.receive(x);
        return Backward{};
      },
      {"receives float64 [], but stage 0 sent float32"});
  check_pass(
      [](ddp::Forward& pass) {
        float x = 0;
        pass.receive(x);
        return Backward{};
      },
      {"stage 2 receives float32 [], but stage 1 sent nothing more"});
  check_pass(
      [](ddp::Forward& pass) {
        pass.send(1.0F);
        return relay(pass);
      },
      {"stage 1 sent float32 [], which stage 2 did not receive"});
  check_pass(
      [](ddp::Forward& pass) {
        relay(pass);
        return [](ddp::Backward& back) {
          float dx = 0;
          back.receive(dx);
        };
      },
      {"backward pass of micro-batch 2, stage 0 receives"});
}

TEST_CASE("other mistakes in a pass are errors on all stages") {
  check_pass(
      [](ddp::Forward& pass) {
        pass.report({});
        return Backward{};
      },
      {"only the last stage"});
  check_pass([](ddp::Forward& /*pass*/) -> Backward { throw std::runtime_error{"no data"}; },
             {"rank 1 failed: no data"});
  check_pass(
      [](ddp::Forward& pass) {
        return [rest = relay(pass)](ddp::Backward& back) {
          rest(back);
          back.later([&] { back.send(1.0F); });
        };
      },
      {"later() cannot call send()"});
}

TEST_CASE("a pipeline that is set up wrongly is an error on all stages") {
  check_mistake(
      [](Stages& model, const ddp::Mesh& mesh) {
        Trainer{model, mesh}.step(mesh.holds(2) ? 3 : 2, relay);
      },
      {"the same micro-batches", "rank 0 has 2 and rank 2 has 3"});
  check_mistake([](Stages& model, const ddp::Mesh& mesh) { Trainer{model, mesh}.step(-1, relay); },
                {"micro-batches, not -1"});
  check_mistake(
      [](Stages& model, const ddp::Mesh& mesh) {
        Trainer{model, mesh}.step([](ddp::Backward& /*pass*/) { return ddp::Loss{}; });
      },
      {"needs trainer.step(micro_batches, forward)"});
  check_mistake(
      [](Stages& model, const ddp::Mesh& mesh) {
        const ddp::Trainer trainer{model, mesh, ddp::Zero3{}};
      },
      {"in a pipeline use ddp::Zero1 or ddp::Zero2"});
  check_mistake(
      [](Stages& model, const ddp::Mesh& mesh) {
        ddp::Sampler sampler{mesh.world(), {.samples = 9, .global_batch = 3}};
        Trainer trainer{model, mesh};
        trainer.step(sampler.next().size(), relay);
      },
      {"build the ddp::Sampler on mesh.data()"});
}

TEST_CASE("a last stage without parameters must read the loss scale too") {
  struct Scaled : ddp::Fp16 {
    using Value = float;
    using Wire = float;
  };
  check_mistake(
      [](Stages& model, const ddp::Mesh& mesh) {
        if (mesh.holds(2)) model.held.clear();
        ddp::Trainer{model, mesh, Scaled{}}.step(2, relay);
      },
      {"has not read it"});
}

TEST_CASE("a trainer with tied tensors may end as soon as it is built") {
  test::on_hosts("ab", [](ddp::World& world) {
    const ddp::Mesh mesh{world, {.pipeline = 2}};
    Stages model{mesh};
    model.held[0] = {"table", model.held[0].name, true, ddp::Parameter<float>{{8'000'000}}};
    model.held[0].weight.value().back() = mesh.holds(0) ? 1 : 2;
    static_cast<void>(Trainer{model, mesh});
    CHECK(model.held[0].weight.value().back() == 1);
  });
}

TEST_CASE("names that do not make up one model are an error") {
  const auto check_names = [](const char* first, const char* last, bool is_tied,
                              std::initializer_list<std::string_view> parts) {
    check_mistake(
        [&](Stages& model, const ddp::Mesh& mesh) {
          Stages::Stage& stage = model.held[0];
          stage.suffix = stage.name;
          if (!mesh.holds(1)) stage.name = mesh.holds(0) ? first : last;
          stage.is_tied = is_tied && !mesh.holds(1);
          Trainer trainer{model, mesh};
          stage.weight.value()[0] = mesh.holds(0) ? 1 : 2;
          trainer.step(1, relay);
        },
        parts);
  };
  check_names("w", "w", false, {"'w' is visited on ranks 0 and 2 of a pipeline", "ddp::tied"});
  check_names("embedding", "head", true,
              {"'embedding' is marked with ddp::tied, but no other stage"});
  check_names("w", "w", true, {"copies of the tied tensor 'w' differ"});
}

#if !defined(__SANITIZE_THREAD__)
TEST_CASE("a rank that dies in a pass is named by all") {
  const test::JobResult result = test::on_processes({.ranks = 3}, [](ddp::World& world) {
    const ddp::Mesh mesh{world, {.pipeline = 3}};
    Stages model{mesh};
    const std::string error = test::error_of([&] {
      Trainer{model, mesh}.step(4, [](ddp::Forward& pass) {
        return [rest = relay(pass)](ddp::Backward& back) {
          if (back.stage() == 1 && back.micro_batch() == 1) static_cast<void>(std::raise(SIGKILL));
          rest(back);
        };
      });
    });
    std::cerr << "seen by " + std::to_string(world.rank()) + ": " + error + "\n";
    return 1;
  });
  test::check_mentions(result.errors, {"seen by 0: rank 1 died", "seen by 2: rank 1 died"});
}
#endif

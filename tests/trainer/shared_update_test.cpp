// The update that the ranks of a machine share, and the norm that is taken during the reduction.
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <cmath>
#include <csignal>
#include <cstddef>
#include <cstdint>
#include <map>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include <doctest/doctest.h>

#include "ddp/ddp.hpp"
#include "ddp/device/cpu/norm.hpp"

#include "tests/support/checks.hpp"
#include "tests/support/cluster.hpp"
#include "tests/support/files.hpp"
#include "tests/support/noise.hpp"
#include "tests/support/ranks.hpp"

namespace {

using test::same_bits;

/// A communicator of another type than `ddp::Host` makes each rank update by itself.
struct Unshared : ddp::Host {
  using Host::Host;
};

/// Its tensors are smaller and larger than a tile and than a rank's part, and end within vectors.
template <class T>
struct Model {
  explicit Model(std::size_t own_elements = 0) : own(own_elements), own_grad(own_elements) {
    for (const int size : {70'001, 3, 8192, 100'000, 0, 17, 9000, 500}) {
      ddp::Parameter<T>& layer = layers.emplace_back(ddp::Shape{size});
      std::ranges::copy(test::noise<T>(size, layer.value().size()), layer.value().begin());
    }
  }

  void visit_parameters(auto&& visit) {
    visit("layers", layers);
    visit("gain", gain);
    if (!own.empty()) visit("own", own, own_grad);
  }

  auto closure(std::int64_t sample) {
    return [this, sample](ddp::Backward& pass) {
      std::ranges::copy(test::noise(sample, own.size()), own_grad.begin());
      std::ranges::copy(test::noise(sample, gain.grad().size()), gain.grad().begin());
      pass.ready(gain);
      for (std::size_t i = layers.size(); i-- > 0;) {
        const std::span<T> grad = layers[i].grad();
        std::ranges::copy(test::noise<T>(sample + 100 * layers[i].size(), grad.size()),
                          grad.begin());
        pass.ready(layers[i]);
      }
      return ddp::Loss{.sum = 1, .count = 1};
    };
  }

  void append_to(std::vector<double>& all) const {
    for (const ddp::Parameter<T>& layer : layers) {
      for (const float x : layer.value()) all.push_back(x);
    }
    all.insert(all.end(), gain.value().begin(), gain.value().end());
    all.insert(all.end(), own.begin(), own.end());
  }

  std::vector<ddp::Parameter<T>> layers;
  ddp::Parameter<float> gain{{10'000}};
  std::vector<float> own;
  std::vector<float> own_grad;
};

/// Returns the norms, the average and the values of a run that uses most of the trainer.
template <class Communicator, class Precision, class... Policies>
std::vector<double> run(ddp::World& world, const std::string& checkpoint, std::size_t own = 0) {
  using Net = Model<typename Precision::Value>;
  using Trainer = ddp::Trainer<Net, Communicator, Precision, ddp::ClipNorm, ddp::Ema, Policies...>;
  const ddp::SizedBuckets buckets{.bytes = 30'000, .first_bytes = 10};
  std::vector<double> all;
  {
    Net model{own};
    Trainer trainer{model, world, buckets, ddp::Ema{.decay = 0.5}};
    trainer.freeze("layers.2");
    all.push_back(trainer.step(model.closure(world.rank())).grad_norm);
    trainer.unfreeze("layers.2");
    all.push_back(trainer.reduce(model.closure(10 + world.rank())).grad_norm);
    trainer.step();
    trainer.reduce(model.closure(7));
    trainer.skip();
    trainer.with_average([&] { model.append_to(all); });
    trainer.save(checkpoint);
  }
  Net model{own};
  Trainer trainer{model, world, buckets, ddp::Ema{.decay = 0.5}};
  trainer.load(checkpoint);
  all.push_back(trainer.step(model.closure(20 + world.rank())).grad_norm);
  trainer.with_average([&] { model.append_to(all); });
  model.append_to(all);
  return all;
}

void check_same_files(const test::Scratch& scratch) {
  for (const char* file : {"/model.safetensors", "/optimizer.safetensors"})
    CHECK(same_bits(test::read_file(scratch / "a" + file), test::read_file(scratch / "b" + file)));
}

template <class Precision, class... Policies>
void check_same_bits(std::string_view hosts, std::size_t own = 0) {
  CAPTURE(hosts);
  const test::Scratch scratch;
  test::on_hosts(hosts, [&](ddp::World& world) {
    const auto shared =
        run<ddp::Host, Precision, ddp::SizedBuckets, Policies...>(world, scratch / "a", own);
    const auto alone =
        run<Unshared, Precision, ddp::SizedBuckets, Policies...>(world, scratch / "b", own);
    CHECK(same_bits(shared, alone));
  });
  check_same_files(scratch);
}

TEST_CASE("a shared update gives the bits and the files of one update on each rank") {
  for (const char* hosts : {"aa", "aaa", "abab", "abb"}) check_same_bits<ddp::Fp32>(hosts);
  check_same_bits<ddp::Fp32>("aa", 9000);
  check_same_bits<ddp::Bf16>("aaa");
  check_same_bits<ddp::Fp32, ddp::Zero1>("aaa");
  check_same_bits<ddp::Fp32, ddp::Zero1>("aa", 9000);
  check_same_bits<ddp::Fp32, ddp::Reproducible>("aab");
}

TEST_CASE("a machine keeps the optimizer's state once") {
  test::on_hosts("aab", [](ddp::World& world) {
    Model<float> model;
    const auto whole = ddp::Trainer<Model<float>, Unshared>{model, world}.memory().optimizer_state;
    const auto own = ddp::Trainer{model, world}.memory().optimizer_state;
    CHECK(world.sum(own) == 2 * whole);
    CHECK((world.rank() == 2 ? own == whole : 5 * own < 3 * whole));
  });
}

TEST_CASE("the norm is that of one pass over the sum, for any buckets") {
  test::on_threads(2, [](ddp::World& world) {
    std::vector<float> sum;  // The tensors are in the order of the buckets, and padded.
    Model<float> first;
    Model<float> second;
    ddp::Backward unused;
    first.closure(0)(unused);
    second.closure(1)(unused);
    const auto append = [&](const ddp::Parameter<float>& a, const ddp::Parameter<float>& b) {
      for (std::size_t i = 0; i < a.grad().size(); ++i) sum.push_back(a.grad()[i] + b.grad()[i]);
      sum.resize(ddp::detail::round_up<std::size_t>(sum.size(), 16));
    };
    append(first.gain, second.gain);
    for (std::size_t i = first.layers.size(); i-- > 0;) append(first.layers[i], second.layers[i]);
    const double expected = std::sqrt(ddp::detail::sum_of_squares<float>(
                                ddp::detail::Segments::of(nullptr, sum.data(), std::ssize(sum)))) /
                            2;

    for (const int bytes : {1, 40'000, 420'000, 1 << 30}) {
      const ddp::SizedBuckets buckets{.bytes = bytes, .first_bytes = bytes};
      const auto closure = first.closure(world.rank());
      CHECK(ddp::Trainer{first, world, buckets}.step(closure).grad_norm == expected);
      CHECK(ddp::Trainer{first, world, buckets, Unshared{world}}.step(closure).grad_norm ==
            expected);
    }
  });
}

TEST_CASE("the state keeps its parts when the buckets are tuned") {
  test::on_threads(2, [](ddp::World& world) {
    const auto train = [&](auto buckets) {
      Model<float> model;
      ddp::Trainer trainer{model, world, buckets};
      for (int step = 0; step < 12; ++step) trainer.step(model.closure(2 * step + world.rank()));
      std::vector<double> all;
      model.append_to(all);
      return all;
    };
    CHECK(same_bits(train(ddp::TunedBuckets{.steps = 3}), train(ddp::SizedBuckets{})));
  });
}

TEST_CASE_TEMPLATE("a write to one element on one rank is an error in the next step", Stage,
                   ddp::Replicated, ddp::Zero1) {
  for (const std::size_t element : {40'000U, 99'999U}) {
    test::check_all_throw(2,
                          [&](ddp::World& world) {
                            Model<float> model;
                            ddp::Trainer trainer{model, world, Stage{}};
                            for (int step = 0; step < 2; ++step) trainer.step(model.closure(step));
                            if (world.rank() == 1) model.layers[3].value()[element] = 5;
                            trainer.step(model.closure(0));
                          },
                          {"diverged", "'layers.3'", "values_changed()"});
  }
}

/// Stage 0 has enough elements to share their update, and stage 1 has not.
struct Stages {
  explicit Stages(const ddp::Mesh& mesh) {
    if (mesh.holds(0)) weights.emplace("first", ddp::Shape{140'000});
    if (mesh.holds(0)) weights.emplace("bias", ddp::Shape{7});
    if (mesh.holds(1)) weights.emplace("last", ddp::Shape{3000});
  }

  void visit_parameters(auto&& visit) {
    for (auto& [name, weight] : weights) visit(name, weight);
  }

  std::map<std::string, ddp::Parameter<float>> weights;
};

template <class Communicator>
void save_pipeline(ddp::World& world, const std::string& checkpoint) {
  const ddp::Mesh mesh{world, {.pipeline = 2}};
  Stages model{mesh};
  ddp::Trainer<Stages, Communicator, ddp::ClipNorm> trainer{model, mesh};
  const auto forward = [&](ddp::Forward& pass) {
    if (pass.is_last()) pass.report({.sum = 1, .count = 1});
    return [&](ddp::Backward& /*back*/) {
      for (auto& [name, weight] : model.weights)
        std::ranges::copy(test::noise(world.rank(), weight.grad().size()), weight.grad().begin());
    };
  };
  trainer.step(1, forward);
  trainer.save(checkpoint);
  trainer.load(checkpoint);
  trainer.step(1, forward);
  trainer.save(checkpoint);
}

TEST_CASE("the replicas of a pipeline share their updates, and save the same files") {
  const test::Scratch scratch;
  test::on_threads(4, [&](ddp::World& world) {
    save_pipeline<ddp::Host>(world, scratch / "a");
    save_pipeline<Unshared>(world, scratch / "b");
  });
  check_same_files(scratch);
}

/// Its trainer shares no update, but keeps sharded values in the communicator's shared memory.
struct OwnHost : ddp::Host {
  using Host::Host;
};

TEST_CASE_TEMPLATE("a forked child has its own weights and gradients", Communicator, ddp::Host,
                   OwnHost) {
  const test::JobResult job = test::on_processes({.ranks = 2}, [](ddp::World& world) {
    Model<float> model;
    ddp::Trainer trainer{model, world, Communicator{world}, ddp::Zero1{}};
    ddp::Parameter<float>& first = model.layers[0];
    const float before = first.value()[0];
    const pid_t child = ::fork();
    if (child == 0) {
      static_cast<void>(std::raise(SIGSTOP));
      first.grad()[0] = 7;
      ::_exit(std::exchange(first.value()[0], 7.0F) == before ? 0 : 1);
    }
    int status = 0;
    ::waitpid(child, &status, WUNTRACED);
    trainer.step(model.closure(0));
    const float after = first.value()[0];
    ::kill(child, SIGCONT);
    ::waitpid(child, &status, 0);
    const bool is_untouched = first.value()[0] == after && first.grad()[0] != 7;
    return status == 0 && after != before && is_untouched ? 0 : 1;
  });
  CHECK_MESSAGE(job.status == 0, job.errors);
}

TEST_CASE("a span of shared weights that the next trainer has moved ends the process") {
  const test::JobResult job = test::on_processes({.ranks = 2}, [](ddp::World& world) {
    static_cast<void>(std::signal(SIGSEGV, SIG_DFL));  // doctest's handler would report a crash.
    Model<float> model;
    const std::span<volatile float> early = [&] {
      const ddp::Trainer first{model, world};
      return model.layers[0].value();
    }();
    const ddp::Trainer second{model, world};
    return static_cast<int>(early[0]);
  });
  CHECK(job.status != 0);
  test::check_mentions(job.errors, {"was used after a trainer had moved it"});
}

struct DyingSgd : ddp::Sgd {
  static inline bool dies = false;  // NOLINT(*-non-const-global-variables): a rank is a process.

  static void update(auto& element) {
    if (dies) static_cast<void>(std::raise(SIGKILL));
    Sgd::update(element);
  }
};

TEST_CASE("weights that a dead rank has left half updated cannot be exported") {
  const test::Scratch scratch;
  const test::JobResult job = test::on_processes({.ranks = 2}, [&](ddp::World& world) {
    Model<float> model;
    ddp::Trainer trainer{model, world, DyingSgd{}};
    DyingSgd::dies = world.rank() == 1;
    const std::string step = test::error_of([&] { trainer.step(model.closure(0)); });
    const std::string save =
        test::error_of([&] { ddp::export_weights(model, scratch / "weights"); });
    test::write_file(scratch / "errors", step + save);
    return 0;
  });
  CHECK(job.status != 0);
  test::check_mentions(test::read_file(scratch / "errors"), {"rank 1", "is partly updated"});
}

}  // namespace

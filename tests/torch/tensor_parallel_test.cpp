// Split layers, against the plain libtorch modules that they replace.
#include <cmath>
#include <cstdint>
#include <functional>
#include <initializer_list>
#include <limits>
#include <mutex>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "tests/torch/support.hpp"

namespace {

using torch::Tensor;
using Doubles = std::vector<double>;

constexpr std::int64_t words = 13;
constexpr std::int64_t width = 6;
constexpr std::int64_t key_heads = 9;
constexpr std::int64_t head_width = 2;
constexpr std::int64_t length = 7;

/// A block with fused projections, two query heads for each key head, and a tied output layer.
template <class Embedding, class Column, class Row>
struct Block : torch::nn::Module {
  Block(Embedding table, Column fused, Row projection)
      : embedding{register_module("embedding", table)},
        qkv{register_module("qkv", fused)},
        out{register_module("out", projection)} {
    to(torch::kDouble);
  }

  Tensor features(const Tensor& ids, const Tensor& own_positions) {
    const Tensor x = embedding(ids) + own_positions;
    const Tensor heads = qkv(norm(x)).unflatten(2, {-1, head_width}).transpose(1, 2);
    const std::int64_t keys = heads.size(1) / 4;
    const std::vector<Tensor> parts = heads.split_with_sizes({2 * keys, keys, keys}, 1);
    const Tensor mixed = torch::scaled_dot_product_attention(
        parts[0], parts[1].repeat_interleave(2, 1), parts[2].repeat_interleave(2, 1), {}, 0, true);
    return x + out(mixed.transpose(1, 2).flatten(2));
  }

  Embedding embedding;
  Column qkv;
  Row out;
  torch::nn::LayerNorm norm = register_module("norm", torch::nn::LayerNorm{std::vector{width}});
  Tensor positions = register_parameter("positions", test::noise_tensor(1, {1, length, width}));
};

using Plain = Block<torch::nn::Embedding, torch::nn::Linear, torch::nn::Linear>;
using Parallel = Block<ddp::SplitEmbedding, ddp::ColumnLinear, ddp::RowLinear>;

/// The ranks are threads, and share libtorch's generator.
template <class Make>
auto seeded(Make make) {
  static std::mutex mutex;
  const std::lock_guard lock{mutex};
  torch::manual_seed(3);
  return make();
}

/// Returns a sequence's inputs and targets. Some targets are ignored, so the batches are ragged.
std::pair<Tensor, Tensor> sample(std::int64_t number) {
  const Tensor ids = (torch::arange(length + 1).square() * (number + 1) % words).unsqueeze(0);
  const Tensor targets = ids.narrow(1, 1, length).clone();
  targets.narrow(1, 0, number % 3).fill_(-100);
  return {ids.narrow(1, 0, length), targets};
}

/// Returns each step's loss and norm, with libtorch's own optimizer, and leaves the weights in
/// `net`.
Doubles train_plain(Plain& net) {
  Doubles seen;
  torch::optim::SGD sgd{net.parameters(), torch::optim::SGDOptions{0.1}.momentum(0.9)};
  for (std::int64_t step = 0; step < 2; ++step) {
    std::vector<Tensor> logits;
    std::vector<Tensor> targets;
    for (std::int64_t i = 0; i < 3; ++i) {
      const auto [ids, next] = sample(3 * step + i);
      logits.push_back(torch::linear(net.features(ids, net.positions), net.embedding->weight)[0]);
      targets.push_back(next[0]);
    }
    const Tensor loss = torch::cross_entropy_loss(torch::cat(logits), torch::cat(targets));
    sgd.zero_grad();
    loss.backward();
    seen.insert(seen.end(),
                {loss.item<double>(), torch::nn::utils::clip_grad_norm_(net.parameters(), 0.5)});
    sgd.step();
  }
  return seen;
}

Plain make_plain() {
  const torch::nn::Embedding table{words, width};
  const torch::nn::Linear fused{width, 4 * key_heads * head_width};
  return {table, fused, torch::nn::Linear{2 * key_heads * head_width, width}};
}

struct Split {
  explicit Split(const ddp::Mesh& mesh, const ddp::TensorParallelOptions& options = {})
      : parallel{mesh, options}, vocabulary{mesh, words}, net{seeded([&] {
          const ddp::Split queries{mesh, key_heads, 2 * head_width};
          const ddp::Split keys{mesh, key_heads, head_width};
          const ddp::SplitEmbedding table{parallel, vocabulary, width};
          const ddp::ColumnLinear fused{parallel, width, queries + keys + keys};
          return Parallel{table, fused, ddp::RowLinear{parallel, queries, width}};
        })} {}

  Tensor loss(const Tensor& ids, const Tensor& targets) {
    const Tensor x = net.features(ids, parallel.sequence_part(net.positions));
    return parallel.cross_entropy(net.embedding->logits(x), targets, vocabulary);
  }

  ddp::Loss backward(std::int64_t number) {
    const auto [ids, targets] = sample(number);
    const Tensor sum = loss(ids, targets);
    sum.backward();
    return {.sum = sum.item<double>(), .count = targets.ge(0).sum().item<double>()};
  }

  ddp::TensorParallel parallel;
  ddp::Split vocabulary;
  Parallel net;
  ddp::TorchModel model{net};
};

using Trainer = ddp::Trainer<ddp::TorchModel, ddp::Fp64, ddp::Sgd, ddp::ClipNorm, ddp::Zero2>;

Doubles train_split(const ddp::Mesh& mesh, bool splits_sequences, const std::string& file) {
  Split split{mesh, {.sequence_dimension = splits_sequences ? std::optional{1} : std::nullopt}};
  if (splits_sequences) ddp::mark(split.net, ddp::partial_gradient);
  Trainer trainer{split.model, mesh, ddp::Sgd{.lr = 0.1, .momentum = 0.9}, ddp::ClipNorm{0.5}};
  Doubles seen;
  for (std::int64_t step = 0; step < 2; ++step) {
    for (std::int64_t i = mesh.data().rank(); i < 3; i += mesh.data().size())
      trainer.accumulate([&](ddp::Backward& /*pass*/) { return split.backward(3 * step + i); });
    const ddp::StepReport report = trainer.step();
    seen.insert(seen.end(), {report.loss, report.grad_norm});
  }
  trainer.export_weights(file);
  return seen;
}

TEST_CASE("split layers train as libtorch's own do, on every mesh") {
  torch::set_num_threads(1);
  const test::Scratch folder;
  Plain plain = seeded(make_plain);
  const Doubles expected = train_plain(plain);
  REQUIRE(expected[1] > 0.5);
  for (int ranks = 1; ranks <= 8; ++ranks) {
    for (int tensor = 1; tensor <= ranks; ++tensor) {
      for (const bool splits_sequences : {false, true}) {
        if (ranks % tensor != 0) continue;
        INFO(ranks, " ranks, tensor groups of ", tensor, ", sequences split: ", splits_sequences);
        test::on_threads(ranks, [&](ddp::World& world) {
          const ddp::Mesh mesh{world, {.tensor = tensor}};
          CHECK(test::distance(train_split(mesh, splits_sequences, folder / "weights"), expected) <
                1e-10);
        });
        Plain exported = make_plain();
        ddp::TorchModel model{exported};
        ddp::import_weights(model, folder / "weights");
        CHECK(test::distance(test::elements_of(exported.parameters()),
                             test::elements_of(plain.parameters())) < 1e-10);
      }
    }
  }
}

TEST_CASE("mistakes with split layers are errors") {
  const auto check = [](const std::function<void(const ddp::Mesh&)>& body,
                        std::initializer_list<std::string_view> parts) {
    test::check_all_throw(
        2, [&](ddp::World& world) { body(ddp::Mesh{world, {.tensor = 2}}); }, parts);
  };
  check(
      [](const ddp::Mesh& mesh) {
        Split split{mesh, {.sequence_dimension = 1}};
        ddp::mark(split.net.positions, ddp::partial_gradient);
        Trainer{split.model, mesh, ddp::ClipNorm{1}}.step(
            [&](ddp::Backward& /*pass*/) { return split.backward(0); });
      },
      {"the gradient of 'norm.", "partial_gradient"});
  check([](const ddp::Mesh& mesh) { Split{mesh}.backward(mesh.world().rank()); },
        {"different ids to embedding"});
  check(
      [](const ddp::Mesh& mesh) {
        Split{mesh}.loss(sample(0).first, sample(mesh.world().rank()).second);
      },
      {"different ids to cross_entropy"});
  check([](const ddp::Mesh& mesh) { Split{mesh}.loss(sample(0).first + words, sample(0).second); },
        {"the id 13", "vocabulary has 13"});
  check(
      [](const ddp::Mesh& mesh) {
        Split split{mesh};
        const Trainer trainer{split.model, mesh.data(), ddp::ClipNorm{1}};
      },
      {"is split", "ddp::Mesh"});
}

TEST_CASE("layers that take one tensor share one sum of its gradient") {
  test::on_threads(2, [](ddp::World& world) {
    const ddp::Mesh mesh{world, {.tensor = 2}};
    const ddp::TensorParallel parallel{mesh};
    const Tensor x = torch::ones({3}, torch::requires_grad());
    const Tensor shared = parallel.share(x);
    CHECK(parallel.share(x).is_same(shared));
    CHECK(parallel.share(shared).is_same(shared));
    parallel.sum(shared * (world.rank() + 1)).sum().backward();
    CHECK(test::elements_of({x.grad()}) == Doubles{3, 3, 3});
    CHECK(!parallel.share(x).is_same(shared));
  });
}

TEST_CASE("recomputed blocks share no sum, and a rank's logits may all be masked") {
  test::on_threads(2, [](ddp::World& world) {
    const ddp::Mesh mesh{world, {.tensor = 2}};
    const ddp::TensorParallel parallel{mesh};
    const Tensor x = torch::ones({1}, torch::requires_grad());
    const auto twice = [](const ddp::TensorParallel& own, const Tensor& input) {
      return 2 * own.share(input);
    };
    const Tensor first = twice(parallel, x);
    parallel.sum(first + ddp::recompute(twice, parallel, x)).sum().backward();
    CHECK(x.grad().item<double>() == 8);
    test::check_mentions(
        test::error_of([&] { ddp::recompute(twice, parallel, parallel.share(x)); }),
        {"shared before the block"});

    const Tensor logits = torch::zeros({1, 2}, torch::requires_grad());
    const double mask = world.rank() == 0 ? 0 : -std::numeric_limits<double>::infinity();
    const Tensor loss = parallel.cross_entropy(logits + mask, torch::tensor({0}), {mesh, 4});
    loss.backward();
    CHECK(loss.item<double>() == doctest::Approx(std::log(2.0)));
    CHECK(test::elements_of({logits.grad()}) ==
          (world.rank() == 0 ? Doubles{-0.5, 0.5} : Doubles{0, 0}));
  });
}

TEST_CASE("a frozen parameter may have a partial gradient's mark") {
  test::on_threads(2, [](ddp::World& world) {
    const ddp::Mesh mesh{world, {.tensor = 2}};
    Split split{mesh, {.sequence_dimension = 1}};
    ddp::mark(split.net.norm, ddp::partial_gradient);
    split.net.positions.requires_grad_(false);
    split.net.out->bias.requires_grad_(false);
    Trainer trainer{split.model, mesh, ddp::ClipNorm{1}};
    CHECK(trainer.step([&](ddp::Backward& /*pass*/) { return split.backward(0); }).updated);
  });
}

TEST_CASE("random numbers are equal on a tensor group, except where they are its ranks' own") {
  const test::JobResult job = test::on_processes({.ranks = 4}, [](ddp::World& world) {
    torch::set_num_threads(1);
    torch::manual_seed(static_cast<std::uint64_t>(world.rank()));
    const ddp::Mesh mesh{world, {.tensor = 2}};
    Split split{mesh};
    Trainer trainer{split.model, mesh, ddp::ClipNorm{1}};
    const auto draw = [] { return torch::rand({}, torch::kDouble).item<double>(); };
    Doubles drawn;
    trainer.step([&](ddp::Backward& /*pass*/) {
      drawn = {draw(), split.parallel.with_own_random(torch::kCPU, draw),
               split.parallel.with_own_random(torch::kCPU, draw), draw()};
      return split.backward(0);
    });
    const std::vector<Doubles> all = world.all_gather(drawn);
    const bool is_common =
        all[0][0] == all[1][0] && all[0][3] == all[1][3] && all[0][0] != all[2][0];
    return is_common && all[0][1] != all[1][1] && all[0][1] != all[0][2] ? 0 : 1;
  });
  CHECK_MESSAGE(job.status == 0, job.errors);
}

}  // namespace

#include "ddp/muon.hpp"

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include <Eigen/Core>
#include <doctest/doctest.h>

#include "ddp/ddp.hpp"

#include "tests/support/checks.hpp"
#include "tests/support/column_major.hpp"
#include "tests/support/files.hpp"
#include "tests/support/noise.hpp"
#include "tests/support/ranks.hpp"
#include "tests/support/reference.hpp"

namespace {

using Groups = ddp::ParameterGroups<ddp::AdamW, ddp::Muon>;

Groups with_adamw(const ddp::Muon& muon) {
  return Groups{ddp::group("bias", ddp::AdamW{.lr = 0.01}), muon};
}

/// The tensors of tests/reference/groups.py, in two flat buffers. The second is column-major.
struct Flat {
  static constexpr std::array<std::size_t, 5> sizes{120, 168, 40, 24, 7};

  static std::vector<float> noise(std::int64_t stream) {
    std::vector<float> all;
    for (const std::size_t size : sizes) {
      std::vector<float> own = test::noise(stream++, size);
      if (size == 168) own = test::by_rows(own, 7);
      all.insert(all.end(), own.begin(), own.end());
    }
    return all;
  }

  void visit_parameters(auto&& visit) {
    const auto part = [&](const char* name, std::size_t start, const ddp::Shape& shape) {
      visit(name, ddp::HostSpan{&values[start], shape}, ddp::HostSpan{&gradients[start], shape});
    };
    part("wide", 0, {6, 20});
    visit("tall", test::ColumnMajor<float>{&values[120], 24, 7},
          test::ColumnMajor<float>{&gradients[120], 24, 7});
    part("stack", 288, {2, 5, 4});
    part("convolution", 328, {3, 2, 2, 2});
    part("bias", 352, {7});
  }

  [[nodiscard]] std::vector<float> in_rows() const {
    std::vector<float> all = values;
    std::ranges::copy(test::by_rows(std::vector(&all[120], &all[288]), 24), &all[120]);
    return all;
  }

  std::vector<float> values = noise(0);
  std::vector<float> gradients = values;
};

template <class Stage>
void check_against_pytorch(int ranks, const std::string& name, const ddp::Muon& muon) {
  test::on_threads(ranks, [&](ddp::World& world) {
    Flat model;
    ddp::Trainer trainer{model, world, with_adamw(muon), ddp::ClipNorm{3}, Stage{}};
    while (trainer.steps() < 20) {
      trainer.step([&](ddp::Backward& /*pass*/) {
        std::ranges::copy(Flat::noise(10 * (trainer.steps() + 1)), model.gradients.begin());
        return ddp::Loss{.count = 1};
      });
    }
    CHECK_MESSAGE(
        test::distance(model.in_rows(), test::reference("optimizers.txt", name + ".values")) < 2e-6,
        name);
  });
}

TEST_CASE("Muon follows PyTorch on matrices in either order, a stack and a convolution") {
  check_against_pytorch<ddp::Replicated>(2, "muon", {.lr = 0.02});
  check_against_pytorch<ddp::Zero1>(3, "muon", {.lr = 0.02});
  check_against_pytorch<ddp::Zero1>(2, "muon_options",
                                    {.lr = 0.02,
                                     .weight_decay = 0.5,
                                     .momentum = 0.7,
                                     .nesterov = false,
                                     .ns_coefficients = {3, -3.2, 1.2},
                                     .ns_steps = 3,
                                     .adjust_lr_fn = ddp::MuonRate::match_rms_adamw});
  check_against_pytorch<ddp::Replicated>(1, "muon_spectral",
                                         {.adjust_lr_fn = ddp::MuonRate::spectral_unclamped});
}

struct Mixed {
  void visit_parameters(auto&& visit) {
    visit("narrow", narrow);
    visit("wide", wide);
    visit("bias", bias);
  }

  std::array<ddp::Parameter<ddp::bfloat16>, 2> narrow{ddp::Parameter<ddp::bfloat16>{{9, 31}},
                                                      ddp::Parameter<ddp::bfloat16>{{17, 3}}};
  ddp::Parameter<float> wide{{11, 12}};
  ddp::Parameter<float> bias{{5}};
};

/// Trains on three micro-batches a step, until `steps`. It resumes from `path` and saves there.
template <class Stage>
std::vector<float> train_mixed(int ranks, const std::string& path, int from, int steps) {
  std::vector<float> values;
  test::on_threads(ranks, [&](ddp::World& world) {
    Mixed model;
    ddp::Trainer trainer{
        model,         world,   with_adamw({.lr = 0.02}),   ddp::Reproducible{}, ddp::Bf16{},
        ddp::Ema{0.8}, Stage{}, ddp::SizedBuckets{300, 300}};
    if (from > 0) trainer.load(path);
    while (trainer.steps() < steps) {
      for (int batch = world.rank(); batch < 3; batch += ranks) {
        trainer.accumulate([&](ddp::Backward& /*pass*/) {
          const auto fill = [&]<class T>(ddp::Parameter<T>& tensor) {
            std::ranges::copy(test::noise<T>(3 * trainer.steps() + batch, tensor.grad().size()),
                              tensor.grad().begin());
          };
          fill(model.narrow[0]), fill(model.narrow[1]), fill(model.wide), fill(model.bias);
          return ddp::Loss{.count = 1};
        });
      }
      trainer.step();
    }
    trainer.save(path);
    const auto read = [&] {
      if (world.rank() != 0) return;
      for (auto& tensor : model.narrow)
        values.insert(values.end(), tensor.value().begin(), tensor.value().end());
      values.insert(values.end(), model.wide.value().begin(), model.wide.value().end());
    };
    trainer.with_average([&] { trainer.with_values(read); });
    trainer.with_values(read);
  });
  return values;
}

TEST_CASE("under Reproducible, Muon has the same bits on 1, 2 and 3 ranks and across a resume") {
  const test::Scratch scratch;
  const std::vector<float> expected = train_mixed<ddp::Replicated>(1, scratch.path(), 0, 20);
  CHECK(std::ranges::count(expected, 0) == 0);
  CHECK(test::same_bits(train_mixed<ddp::Zero3>(2, scratch.path(), 0, 20), expected));
  train_mixed<ddp::Zero3>(3, scratch.path(), 0, 7);
  train_mixed<ddp::Replicated>(2, scratch.path(), 7, 13);
  CHECK(test::same_bits(train_mixed<ddp::Zero3>(3, scratch.path(), 13, 20), expected));
}

/// Returns the values of a tensor of zeros after one update.
std::vector<float> updated(const ddp::Muon& muon, const ddp::Shape& shape,
                           std::vector<float> gradient) {
  std::vector<float> value(gradient.size());
  std::vector<float> momentum(gradient.size());
  ddp::WholeTensor<float, 1, 11> tensor{.name = "w",
                                        .shape = shape,
                                        .value = value,
                                        .grad = gradient,
                                        .state = {momentum},
                                        .coefficients = muon.coefficients({.lr = 1})};
  muon.update_tensor(tensor);
  return value;
}

TEST_CASE("a large matrix gets its polar factor, whatever the sizes of the processor's caches") {
  // These coefficients are the classic iteration's, which converges.
  const ddp::Muon muon{.ns_coefficients = {1.875, -1.25, 0.375}, .ns_steps = 9};
  const std::vector<float> gradient = test::noise(1, std::size_t{140} * 300);
  const std::vector<float> values = updated(muon, {140, 300}, gradient);
  const Eigen::MatrixXf q = -Eigen::MatrixXf::Map(values.data(), 300, 140);
  const Eigen::MatrixXf stretch = q.transpose() * Eigen::MatrixXf::Map(gradient.data(), 300, 140);
  CHECK((q.transpose() * q).isIdentity(1e-4F));
  CHECK(stretch.isApprox(stretch.transpose(), 1e-4F));
  CHECK(stretch.diagonal().minCoeff() > 0);

  const std::array caches{Eigen::l1CacheSize(), Eigen::l2CacheSize(), Eigen::l3CacheSize()};
  for (const std::ptrdiff_t l1 : {32 << 10, 128 << 10}) {
    Eigen::setCpuCacheSizes(l1, 4 * l1, 64 * l1);
    CHECK(test::same_bits(updated(muon, {140, 300}, gradient), values));
  }
  Eigen::setCpuCacheSizes(caches[0], caches[1], caches[2]);
}

TEST_CASE("Muon flattens a Conv1d's weight on request, and takes gradients of any size") {
  const std::vector<float> gradient = test::noise(1, 24);
  const std::vector<float> expected = updated({}, {4, 6}, gradient);
  CHECK(updated({.flatten = true}, {4, 2, 3}, gradient) == expected);
  CHECK(updated({}, {4, 6}, std::vector<float>(24)) == std::vector<float>(24));
  std::vector<float> huge = gradient;
  for (float& x : huge) x *= 0x1p100F;
  CHECK(updated({}, {4, 6}, huge) == expected);
}

TEST_CASE("Muon names a tensor that is no matrix, and an option that is out of range") {
  test::on_threads(2, [](ddp::World& world) {
    Flat model;
    const auto error_with = [&](const Groups& groups) {
      return test::error_of([&] {
        const ddp::Trainer trainer{model, world, groups, ddp::ClipNorm{3}, ddp::Zero1{}};
      });
    };
    test::check_mentions(error_with(Groups{ddp::group("wide", ddp::AdamW{}), ddp::Muon{}}),
                         {"'bias' has the shape [7]", "ParameterGroups"});
    test::check_mentions(error_with(with_adamw({.momentum = 1})), {"momentum"});
    test::check_mentions(error_with(with_adamw({.eps = 0})), {"eps"});
    test::check_mentions(error_with(with_adamw({.ns_steps = 100})), {"ns_steps"});
  });
}

/// Replaces each value by its rank's number, and counts in its state.
struct OwnerProbe {
  using Role = ddp::role::Optimizer;
  using Device = ddp::Cpu;

  double lr = 1;
  int rank = 0;
  static constexpr std::array<std::string_view, 1> state_names{"updates"};

  static std::array<double, 1> coefficients(const ddp::UpdateContext& /*context*/) { return {}; }
  void update_tensor(auto& tensor) const {
    for (std::size_t i = 0; i < tensor.value.size(); ++i)
      tensor.value[i] += tensor.grad[i] + 1000 * static_cast<float>(rank) * ++tensor.state[0][i];
  }
};

struct Large {
  void visit_parameters(auto&& visit) { visit("w", tensors); }
  std::vector<ddp::Parameter<float>> tensors;
};

TEST_CASE("under sharding each tensor has one owner, and the owners have equal shares") {
  // A round has room for only one of the large tensors on each rank.
  constexpr std::size_t size = 600'001;
  test::on_threads(2, [&](ddp::World& world) {
    Large model;
    for (const std::size_t own : {size, size, 50UL, size, size, 50UL})
      model.tensors.emplace_back(ddp::Shape{own});
    ddp::Trainer trainer{model, world, OwnerProbe{.rank = world.rank()}, ddp::Zero1{}};
    const std::vector<float> gradient = test::whole_noise(1, size);
    for (int step = 0; step < 2; ++step) {
      trainer.step([&](ddp::Backward& /*pass*/) {
        for (auto& tensor : model.tensors)
          std::copy_n(gradient.begin(), tensor.grad().size(), tensor.grad().begin());
        return ddp::Loss{.count = 1};
      });
    }
    std::array<std::size_t, 2> shares{};
    for (auto& tensor : model.tensors) {
      const float mark = tensor.value()[0] - 2 * gradient[0];
      CHECK((mark == 0 || mark == 3000));
      CHECK(std::equal(tensor.value().begin(), tensor.value().end(), gradient.begin(),
                       [&](float value, float own) { return value == 2 * own + mark; }));
      shares.at(mark == 0 ? 0 : 1) += tensor.value().size();
    }
    CHECK(shares[0] == shares[1]);
    CHECK(trainer.memory().optimizer_state == 4 * (2 * 600'016 + 64));
  });
}

}  // namespace

// The example's GPT against PyTorch: see `gpt_rows` in tests/reference/generate.py.
#include <cstddef>
#include <cstdint>
#include <string>
#include <vector>

#include <doctest/doctest.h>

#include "ddp/model/for_each_parameter.hpp"
#include "ddp/trainer.hpp"

#include "examples/common/recipe.hpp"
#include "examples/gpt/model.hpp"
#include "tests/support/checks.hpp"
#include "tests/support/noise.hpp"
#include "tests/support/ranks.hpp"
#include "tests/support/reference.hpp"

namespace {

void fill_with_noise(gpt::Gpt& model, float spread) {
  std::int64_t stream = 0;
  ddp::for_each_parameter(model, [&](const auto& parameter) {
    const bool is_gain =
        parameter.name.find("ln_") != std::string::npos && parameter.name.ends_with("weight");
    const std::vector<float> noise = test::noise(stream++, parameter.value.size());
    for (std::size_t i = 0; i < noise.size(); ++i)
      parameter.value[i] = (is_gain ? 1.0F : 0.0F) + spread * noise[i];
  });
}

/// Sequences `first` to `last` - 1 of the step's batch.
common::Batch noisy_batch(std::int64_t step, int first, int last, int length, int vocabulary) {
  std::vector<common::Token> tokens;
  for (const float x : test::noise(
           1000 + step, static_cast<std::size_t>(last) * static_cast<std::size_t>(length + 1))) {
    tokens.push_back(static_cast<common::Token>((x + 1) * static_cast<float>(vocabulary) / 4));
  }
  common::Batch batch{.length = length};
  for (std::ptrdiff_t i = first; i < last; ++i) {
    const auto start = tokens.begin() + i * (length + 1);
    batch.inputs.insert(batch.inputs.end(), start, start + length);
    batch.targets.insert(batch.targets.end(), start + 1, start + 1 + length);
  }
  return batch;
}

TEST_CASE("every gradient matches PyTorch's") {
  const gpt::Sizes sizes{.vocabulary = 11, .context = 8, .layers = 2, .heads = 2, .width = 8};
  gpt::Gpt model{sizes, 0};
  fill_with_noise(model, 0.5F);
  ddp::Backward pass;
  const ddp::Loss loss = model.backward(noisy_batch(0, 0, 3, 7, 11), pass);
  CHECK(loss.count == 21);
  CHECK(test::distance({loss.sum / 21}, test::reference("gpt.txt", "tiny.loss")) < 1e-6);

  std::int64_t checked = 0;
  ddp::for_each_parameter(model, [&](const auto& parameter) {
    const std::string name{parameter.name};
    CAPTURE(name);
    std::vector<double> mean;
    for (const float sum : parameter.grad) mean.push_back(sum / 21);
    CHECK(test::distance(mean, test::reference("gpt.txt", "tiny." + name)) < 1e-6);
    checked += parameter.shape.size();
  });
  CHECK(checked == sizes.parameters());
}

TEST_CASE("the recipe's first ten losses and norms match PyTorch's, on unequal ranks") {
  test::on_threads(3, [](ddp::World& world) {
    gpt::Gpt model{{.vocabulary = 65}, 0};
    fill_with_noise(model, 1.0F / 32);
    ddp::Trainer trainer{model, world, common::recipe::optimizer(1e-3), common::recipe::clipping,
                         common::recipe::schedule(40)};
    const std::vector<int> shares{0, 3, 3, 4};
    const auto rank = static_cast<std::size_t>(world.rank());
    std::vector<double> losses;
    std::vector<double> norms;
    while (trainer.steps() < 10) {
      const common::Batch batch =
          noisy_batch(trainer.steps(), shares[rank], shares[rank + 1], 64, 65);
      const ddp::StepReport report =
          trainer.step([&](ddp::Backward& pass) { return model.backward(batch, pass); });
      losses.push_back(report.loss);
      norms.push_back(report.grad_norm);
    }
    CHECK(test::distance(losses, test::reference("gpt.txt", "small.losses")) < 1e-5);
    CHECK(test::distance(norms, test::reference("gpt.txt", "small.norms")) < 1e-4);
  });
}

}  // namespace

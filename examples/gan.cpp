// Trains a GAN with two trainers on one world, and one checkpoint for both. The generator learns
// the mean of the real samples. The job is stopped halfway, and resumes from the checkpoint.
#include <cmath>
#include <cstdint>
#include <filesystem>
#include <random>
#include <string>

#include <ddp/ddp.hpp>

/// Generates a sample by adding a learned shift to noise.
struct Generator {
  float shift = 0, d_shift = 0;
  void visit_parameters(auto&& visit) { visit("shift", shift, d_shift); }
};

/// Predicts by logistic regression whether a sample is real or generated.
struct Discriminator {
  float w = 0, dw = 0, b = 0, db = 0;

  void visit_parameters(auto&& visit) {
    visit("w", w, dw);
    visit("b", b, db, ddp::ParameterOptions{.weight_decay = false});
  }

  /// Adds the cross-entropy to `loss`, and its gradient to `dw` and `db`. Returns its derivative
  /// with respect to `x`.
  float backward(float x, bool is_real, ddp::Loss& loss) {
    const float belief = 1 / (1 + std::exp(-(w * x + b)));
    const float error = belief - (is_real ? 1.0F : 0.0F);
    loss = {loss.sum - std::log(is_real ? belief : 1 - belief), loss.count + 1};
    dw += error * x;
    db += error;
    return error * w;
  }
};

constexpr float real_mean = 3;

/// Returns the generator's shift after `steps` steps.
float train(ddp::World& world, std::int64_t steps, const std::string& directory) {
  Generator generator;
  Discriminator discriminator;
  ddp::Trainer g_trainer{generator, world, ddp::Adam{.lr = 0.01, .beta1 = 0.5}};
  ddp::Trainer d_trainer{discriminator, world, ddp::Adam{.lr = 0.05, .weight_decay = 0.1}};
  std::mt19937 engine{static_cast<std::uint32_t>(world.rank())};
  const auto noise = [&] { return std::normal_distribution<float>{}(engine); };

  if (std::filesystem::exists(directory))
    g_trainer.load(directory, d_trainer, ddp::per_rank(engine));
  while (g_trainer.steps() < steps) {
    d_trainer.step([&](ddp::Backward&) {
      ddp::Loss loss;
      for (int i = 0; i < 32; ++i) {
        discriminator.backward(real_mean + noise(), true, loss);
        discriminator.backward(generator.shift + noise(), false, loss);
      }
      return loss;
    });
    // This also writes the discriminator's gradients, but its trainer zeroes them before its next
    // step.
    g_trainer.step([&](ddp::Backward&) {
      ddp::Loss loss;
      for (int i = 0; i < 32; ++i)
        generator.d_shift += discriminator.backward(generator.shift + noise(), true, loss);
      return loss;
    });
  }
  g_trainer.save(directory, d_trainer, ddp::per_rank(engine));
  return generator.shift;
}

int main() {
  const std::filesystem::path folder =
      std::filesystem::temp_directory_path() / ("gan-" + std::to_string(std::random_device{}()));
  const int status = ddp::launch(2, [&](ddp::World& world) {
    train(world, 300, folder / "stopped");
    const float resumed = train(world, 800, folder / "stopped");
    const float unbroken = train(world, 800, folder / "unbroken");
    return resumed == unbroken && std::abs(resumed - real_mean) < 0.2 ? 0 : 1;
  });
  std::filesystem::remove_all(folder);
  return status;
}

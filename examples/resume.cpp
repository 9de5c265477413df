// Fits a line with dropout. A rank is killed halfway, and the job restarts from its last
// checkpoint. The result is bitwise identical to that of a run that never failed.
#include <unistd.h>

#include <array>
#include <chrono>
#include <csignal>
#include <cstdint>
#include <filesystem>
#include <functional>
#include <iostream>
#include <random>
#include <string>
#include <vector>

#include <ddp/ddp.hpp>

using namespace std::chrono_literals;

struct Line {
  std::array<float, 2> w{}, dw{};
  void visit_parameters(auto&& visit) { visit("w", w, dw); }
};

struct Point {
  std::int64_t id;
  float x, y;
};

using Fetch = std::function<std::vector<Point>(const std::vector<std::int64_t>&)>;

/// Simulates reading from a disk.
std::vector<Point> read_points(const std::vector<std::int64_t>& ids) {
  std::vector<Point> points;
  for (const std::int64_t id : ids) {
    const float x = static_cast<float>(id) / 100;
    points.push_back({id, x, 3 * x + 1});
  }
  return points;
}

struct Best {
  double loss = 1e30;
  std::int64_t step = 0;

  void visit_state(auto&& visit) {
    visit("loss", loss);
    visit("step", step);
  }
};

ddp::Loss backward(Line& model, const std::vector<Point>& batch, std::int64_t step) {
  ddp::Loss loss;
  for (const Point& point : batch) {
    std::mt19937_64 random{ddp::derive_seed(/*run*/ 7, step, point.id)};
    if (std::bernoulli_distribution{0.2}(random)) continue;
    const float error = model.w[0] * point.x + model.w[1] - point.y;
    model.dw[0] += error * point.x;
    model.dw[1] += error;
    loss.sum += error * error / 2;
    ++loss.count;
  }
  return loss;
}

void train(ddp::World& world, const std::string& directory, const Fetch& fetch) {
  Line model;
  Best best;
  ddp::Trainer trainer{model, world, ddp::AdamW{.lr = 0.05}};
  ddp::Sampler sampler{world, {.samples = 100, .global_batch = 16}};
  ddp::Loader loader{sampler, fetch, {.prefetch = 4}};
  ddp::Checkpoints checkpoints{{.directory = directory, .every_steps = 50, .every_time = 5min},
                               trainer,
                               sampler,
                               ddp::named("best", best)};
  checkpoints.resume();
  while (trainer.steps() < 300) {
    const std::vector<Point> batch = loader.next();
    const ddp::StepReport report =
        trainer.step([&](ddp::Backward&) { return backward(model, batch, trainer.steps()); });
    if (report.loss < best.loss) best = {report.loss, trainer.steps()};
    if (checkpoints.after_step().should_stop) return;
  }
  checkpoints.finish();
  trainer.export_weights(directory + "/line.safetensors");
}

/// Saves and loads with the lower-level calls that `Checkpoints` is built on.
bool saves_by_hand(ddp::World& world, const std::string& directory) {
  Line model;
  ddp::Trainer trainer{model, world};
  ddp::Sampler sampler{world, {.samples = 100, .global_batch = 16}};
  std::mt19937 noise{static_cast<unsigned>(world.rank())};
  trainer.save(directory, sampler, ddp::per_rank(noise));
  const auto next = noise();
  trainer.load(directory, sampler, ddp::per_rank(noise));
  return noise() == next;
}

Line exported_to(const std::string& directory) {
  Line model;
  ddp::import_weights(model, directory + "/line.safetensors");
  return model;
}

int main() {
  const std::filesystem::path scratch =
      std::filesystem::temp_directory_path() / ("ddp-resume-" + std::to_string(::getpid()));
  int status = ddp::launch(2, [&](ddp::World& world) {
    train(world, scratch / "unbroken", read_points);
    return saves_by_hand(world, scratch / "by-hand") ? 0 : 1;
  });
  status += ddp::launch({.ranks = 2, .max_restarts = 3}, [&](ddp::World& world) {
    int batches = 0;
    train(world, scratch / "broken", [&](const std::vector<std::int64_t>& ids) {
      if (++batches == 170 && world.rank() == 1 && world.restarts() == 0)
        ::kill(::getpid(), SIGKILL);
      return read_points(ids);
    });
  });

  const Line unbroken = exported_to(scratch / "unbroken");
  const Line broken = exported_to(scratch / "broken");
  std::filesystem::remove_all(scratch);
  std::cout << "y = " << broken.w[0] << " x + " << broken.w[1] << '\n';
  return status == 0 && broken.w == unbroken.w && broken.w[0] > 2.5F ? 0 : 1;
}

// Distributes one epoch of two token files over three ranks, and counts what each rank gets.
// Then it mixes the two files by weight, and switches the first one off halfway.
#include <unistd.h>

#include <array>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <fstream>
#include <string>
#include <vector>

#include <ddp/ddp.hpp>

/// nanoGPT's format is just the tokens, in 16 bits each.
void write_tokens(const std::string& file, const std::vector<std::uint16_t>& tokens) {
  std::ofstream{file, std::ios::binary}.write(reinterpret_cast<const char*>(tokens.data()),
                                              2 * std::ssize(tokens));
}

std::size_t count_targets(ddp::World& world, const std::string& folder) {
  const ddp::TokenDataset data{folder + "/train_*.bin", {.length = 64, .vocabulary = 50'257}};
  ddp::Sampler sampler{world, {.samples = data.samples(), .global_batch = 8}};
  ddp::Loader loader{sampler, [&](const auto& ids) { return data.batch(ids); }};
  std::size_t targets = 0;
  while (sampler.epoch() == 0) {
    const ddp::TokenBatch batch = loader.next();
    targets += batch.targets.size();
  }
  return world.sum(targets);
}

/// Evaluates a model that always predicts 7, with the absolute error as its loss.
double mean_error(ddp::World& world, const std::string& folder) {
  const ddp::TokenDataset data{folder + "/train_*.bin", {.length = 64}};
  const ddp::Sampler sampler{world, {.samples = data.samples(), .global_batch = 8}};
  const auto loss_of = [](const ddp::TokenBatch& batch) {
    ddp::Loss loss{.count = batch.targets.size()};
    for (const auto target : batch.targets) loss.sum += std::abs(static_cast<double>(target) - 7);
    return loss;
  };
  ddp::Loss own;
  for (const std::vector<std::int64_t>& ids : sampler.evaluation_pass()) {
    const ddp::Loss loss = loss_of(data.batch(ids));
    own.sum += loss.sum;
    own.count += loss.count;
  }
  const double total = world.sum(own.sum);
  const double loss = total / world.sum(own.count);
  return loss;
}

std::size_t count_mixed_targets(ddp::World& world, const std::string& folder) {
  const std::array sets{ddp::TokenDataset{folder + "/train_1.bin", {.length = 64}},
                        ddp::TokenDataset{folder + "/train_2.bin", {.length = 64}}};
  ddp::Sampler sampler{
      world, {.global_batch = 8}, {{sets[0].samples(), 0.75}, {sets[1].samples(), 0.25}}};
  std::size_t from_second = 0;
  for (int step = 0; step < 20; ++step) {
    if (step == 10) sampler.set_weights({0, 1});
    for (const std::int64_t id : sampler.next()) {
      const auto [set, sample] = sampler.locate(id);
      const ddp::TokenBatch batch = sets[set].batch(std::array{sample});
      if (set == 1) from_second += batch.targets.size();
    }
  }
  return world.sum(from_second);
}

int main() {
  const std::filesystem::path folder =
      std::filesystem::temp_directory_path() / ("ddp-tokens-" + std::to_string(::getpid()));
  std::filesystem::create_directory(folder);
  write_tokens(folder / "train_1.bin", std::vector<std::uint16_t>(1000, 7));
  write_tokens(folder / "train_2.bin", std::vector<std::uint16_t>(281, 9));
  const int status = ddp::launch(3, [&](ddp::World& world) {
    const std::size_t targets = count_targets(world, folder);
    const std::size_t mixed = count_mixed_targets(world, folder);  // 10 steps of 2, and 10 of 8.
    const double error = mean_error(world, folder);                // 281 targets are wrong by 2.
    return targets == 1280 && mixed == 6400 && error == 2.0 * 281 / 1280 ? 0 : 1;
  });
  std::filesystem::remove_all(folder);
  return status;
}

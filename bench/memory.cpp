// Measures the memory of a rank that trains 100M parameters with AdamW under Bf16, at each stage
// and on 1 to 8 ranks, and fails if it is not what ZeRO's formulas say. Then it compares flat
// buffers with the trainer's own report. It needs 14 GB.
#include <algorithm>
#include <cmath>
#include <cstddef>
#include <iostream>
#include <string>
#include <string_view>
#include <vector>

#include <ddp/ddp.hpp>
#include <ddp/muon.hpp>

#include "bench/resident.hpp"

namespace {

constexpr int tensors = 100;
constexpr int tensor_size = 1'000'000;
constexpr double parameters = double{tensors} * tensor_size;

/// This is the documented constant overhead. It covers two buckets of gradients in flight, two that
/// are being written, and two buckets of values.
constexpr double bucket_bytes = 14 * 2 * tensor_size;
constexpr double allowance = 6 * bucket_bytes;

struct Model {
  std::vector<ddp::Parameter<ddp::bfloat16>> layers;
  void visit_parameters(auto&& visit) { visit("layers", layers); }
};

/// Returns the most memory that a rank holds at any of the points where it is measured.
template <class Stage>
double peak_bytes(ddp::World& world) {
  const double empty = bench::bytes_per_rank(world);
  double peak = 0;
  const auto look = [&] { peak = std::max(peak, bench::bytes_per_rank(world) - empty); };

  Model model;
  for (int i = 0; i < tensors; ++i) model.layers.emplace_back(ddp::Shape{tensor_size});
  look();
  ddp::Trainer<Model, ddp::Bf16, Stage> trainer{model, world};
  for (auto& layer : model.layers)
    trainer.with_values([&] { std::ranges::fill(layer.value(), ddp::bfloat16{1}); }, layer);
  trainer.values_changed();
  look();
  while (trainer.steps() < 2) {
    trainer.step([&](ddp::Backward& pass) {
      for (auto& layer : model.layers) const ddp::ValueGuard guard = pass.use(layer);
      for (std::size_t i = tensors; i-- > 0;) {
        const ddp::ValueGuard guard = pass.use(model.layers[i]);
        std::ranges::copy(model.layers[i].value(), model.layers[i].grad().begin());
        pass.ready(model.layers[i]);
        if (i == tensors / 2) look();
      }
      return ddp::Loss{.count = 1};
    });
    look();
  }
  return peak;
}

/// A parameter takes 16 bytes, of which `whole` are replicated on every rank.
template <class Stage>
int print_rows(std::string_view stage, double whole) {
  int failures = 0;
  for (const int ranks : {1, 2, 4, 8}) {
    failures += ddp::launch(ranks, [&](ddp::World& world) {
      const double measured = peak_bytes<Stage>(world);
      const double formula = parameters * (whole + (16 - whole) / ranks);
      if (world.rank() != 0) return 0;
      std::cout << "| " << stage << " | " << ranks << " | " << std::llround(formula / 1e6)
                << " MB | " << std::llround(measured / 1e6) << " MB |\n";
      const double most = 1.1 * formula + (Stage::shards_gradients ? allowance : 0);
      return measured >= 0.9 * formula && measured <= most ? 0 : 1;
    });
  }
  return failures;
}

struct FlatModel {
  std::vector<float> values = std::vector<float>(std::size_t{tensors} * tensor_size);
  std::vector<float> gradients = values;

  void visit_parameters(auto&& visit) {
    const ddp::Shape shape{100, tensor_size / 100};
    for (std::size_t i = 0; i < tensors; ++i) {
      visit(std::to_string(i), ddp::HostSpan{&values[i * tensor_size], shape},
            ddp::HostSpan{&gradients[i * tensor_size], shape});
    }
  }
};

/// Trains `float`s on two ranks, and fails unless `memory()` is within 2% of the measurement.
int print_flat_row(std::string_view name, double bytes_per_parameter, const auto&... policies) {
  return ddp::launch(2, [&](ddp::World& world) {
    const double empty = bench::bytes_per_rank(world);
    FlatModel model;
    ddp::Trainer trainer{model, world, policies...};
    while (trainer.steps() < 2) {
      trainer.step([&](ddp::Backward& /*pass*/) {
        std::ranges::fill(model.gradients, 1);
        return ddp::Loss{.count = 1};
      });
    }
    const double measured = bench::bytes_per_rank(world) - empty;
    const double reported = world.sum(static_cast<double>(trainer.memory().total())) / 2;
    if (world.rank() != 0) return 0;
    std::cout << "| " << name << " | " << std::llround(bytes_per_parameter * parameters / 1e6)
              << " MB | " << std::llround(reported / 1e6) << " MB | "
              << std::llround(measured / 1e6) << " MB |\n";
    return std::abs(measured - reported) <= 0.02 * measured ? 0 : 1;
  });
}

}  // namespace

int main() {
  std::cout << "| Stage | Ranks | Formula | Measured |\n| --- | --- | --- | --- |\n";
  int failures = print_rows<ddp::Replicated>("Replicated", 4);  // A machine has one state.
  failures += print_rows<ddp::Zero1>("Zero1", 4);
  failures += print_rows<ddp::Zero2>("Zero2", 2);
  failures += print_rows<ddp::Zero3>("Zero3", 0);

  std::cout << "\n| Flat buffers | Formula | memory() | Measured |\n| --- | --- | --- | --- |\n";
  failures += print_flat_row("AdamW, Replicated", 16, ddp::AdamW{});
  failures += print_flat_row("AdamW, Zero1", 12, ddp::Zero1{});
  failures += print_flat_row("Muon, Zero1", 10, ddp::Muon{}, ddp::Zero1{});
  failures += print_flat_row("Muon, Zero1, Ema", 12, ddp::Muon{}, ddp::Zero1{}, ddp::Ema{});
  return failures == 0 ? 0 : 1;
}

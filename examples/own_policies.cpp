// Trains with the policies in policies/, which use only the public headers, and checks them.
#include <cmath>
#include <cstddef>

#include <ddp/ddp.hpp>
#include <ddp/testing.hpp>

#include "examples/policies/by_layer.hpp"
#include "examples/policies/inverse_root.hpp"
#include "examples/policies/lion.hpp"
#include "examples/policies/top_k.hpp"

struct Model {
  ddp::Parameter<float> w{{64}};
  void visit_parameters(auto&& visit) { visit("w", w); }
};

int main() {
  return ddp::launch(2, [](ddp::World& world) {
    const auto compressor = [&] { return TopK<ddp::Host>{world, 0.25}; };
    ddp::testing::check_policy(world, Lion{});
    ddp::testing::check_policy(world, compressor, {.lossy = true});

    Model model;
    ddp::Trainer trainer{model,         world,     Lion{.lr = 0.05},       compressor(),
                         InverseRoot{}, ByLayer{}, ddp::Ema{.decay = 0.99}};
    while (trainer.steps() < 1000) {
      trainer.step([&](ddp::Backward&) {  // The loss is lowest when each value is 1.
        for (std::size_t i = 0; i < 64; ++i) model.w.grad()[i] += model.w.value()[i] - 1;
        return ddp::Loss{.count = 1};
      });
    }
    const float average = trainer.with_average([&] { return model.w.value()[0]; });
    return std::abs(average - 1) < 0.01 ? 0 : 1;
  });
}

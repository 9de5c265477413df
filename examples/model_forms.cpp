// Shows every way in which a model can name its tensors.
#include <algorithm>
#include <array>
#include <cstdint>
#include <iostream>
#include <vector>

#include <ddp/ddp.hpp>

namespace vendor {  // This stands for third-party code that you cannot change.

struct Head {
  std::array<float, 4> w{}, dw{};
};

void visit_parameters(Head& head, auto&& visit) { visit("w", head.w, head.dw); }

}  // namespace vendor

struct Layer {
  ddp::Parameter<float> weight{{4, 4}};
  std::vector<float> bias = std::vector<float>(4), dbias = bias;
  std::int64_t batches_seen = 0;

  void visit_parameters(auto&& visit) {
    visit("weight", weight);
    visit("bias", bias, dbias, ddp::ParameterOptions{.weight_decay = false});
    visit("batches_seen", ddp::buffer(batches_seen));
  }
};

struct Network {
  std::vector<Layer> layers{2};
  vendor::Head head;

  void visit_parameters(auto&& visit) {
    visit("layers", layers);  // layers.0.weight, layers.0.bias, ...
    visit("head", head);      // head.w
  }
};

int main() {
  return ddp::launch(2, [](ddp::World& world) {
    Network model;
    ddp::Trainer<Network, ddp::TcpRing, ddp::Sgd> trainer{model, world, ddp::Sgd{.lr = 0.5}};

    ddp::for_each_parameter(model, [](const ddp::ParameterView<float>& parameter) {
      std::ranges::fill(parameter.value, parameter.name.ends_with("bias") ? 0.0F : 1.0F);
    });
    trainer.values_changed();

    trainer.step([&](ddp::Backward& pass) {
      model.head.dw[0] += 1;
      pass.ready(model.head);
      return ddp::Loss{.count = 1};
    });
    if (world.rank() == 0) std::cout << "head.w[0] = " << model.head.w[0] << '\n';
    return model.head.w[0] == 0.5F && model.layers[1].weight.value()[0] == 1 ? 0 : 1;
  });
}

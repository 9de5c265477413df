// A policy of each open role, written with the public headers alone.
#include <array>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <span>
#include <string_view>
#include <vector>

#include <ddp/ddp.hpp>

struct RmsProp {
  using Role = ddp::role::Optimizer;

  double lr = 0.01;
  double alpha = 0.99;
  double eps = 1e-8;

  static constexpr std::array<std::string_view, 1> state_names{"square_avg"};

  [[nodiscard]] std::array<double, 3> coefficients(const ddp::UpdateContext& context) const {
    return {context.lr, 1 - alpha, eps};
  }

  DDP_RULE static void update(auto& element) {
    const auto& [rate, blend, epsilon] = element.coefficients;
    auto& [square] = element.state;
    square += (element.grad * element.grad - square) * blend;
    element.value -= rate * element.grad / (sqrt(square) + epsilon);
  }
};

struct InverseRoot {
  using Role = ddp::role::Schedule;

  static double factor(std::int64_t steps) { return 1 / std::sqrt(static_cast<double>(steps + 1)); }
};

struct Pairs {
  using Role = ddp::role::BucketPolicy;

  static ddp::BucketPlan plan(const ddp::BucketContext& context) {
    ddp::BucketPlan buckets((context.gradients.size() + 1) / 2);
    for (std::size_t i = 0; i < context.gradients.size(); ++i) buckets[i / 2].push_back(i);
    return buckets;
  }
};

class Counting {
 public:
  using Role = ddp::role::Communicator;
  using Device = ddp::Cpu;

  explicit Counting(ddp::World& world) : inner_{world} {}

  template <class T>
  void all_reduce(std::span<T> data) {
    inner_.all_reduce(data);
    ++reductions_;
  }
  void broadcast(std::span<std::byte> data, int root) { inner_.broadcast(data, root); }
  ddp::Memory allocate(std::size_t bytes) { return inner_.allocate(bytes); }

  [[nodiscard]] int reductions() const { return reductions_; }

 private:
  ddp::Host inner_;
  int reductions_ = 0;
};

struct Model {
  std::vector<ddp::Parameter<float>> w{3, ddp::Parameter<float>{{1}}};
  void visit_parameters(auto&& visit) { visit("w", w); }
};

int main() {
  return ddp::launch(2, [](ddp::World& world) {
    Model model;
    ddp::Trainer<Model, RmsProp, InverseRoot, Pairs, Counting> trainer{model, world};
    while (trainer.steps() < 2) {
      trainer.step([&](ddp::Backward&) {
        for (ddp::Parameter<float>& w : model.w) w.grad()[0] += 2;
        return ddp::Loss{.count = 1};
      });
    }
    // With a steady gradient, update t moves by lr / sqrt(t) / sqrt(1 - alpha^t).
    const double expected = -0.01 / std::sqrt(1 - 0.99) - 0.01 / std::sqrt(2 * (1 - 0.99 * 0.99));
    const bool is_right = std::abs(model.w[2].value()[0] - expected) < 1e-6;
    return is_right && trainer.communicator().reductions() == 4 ? 0 : 1;
  });
}

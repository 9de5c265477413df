// Times a step of an MLP of 8 x 1024 x 1024 for bench/compare. The size is the rows per rank.
#include <cstddef>
#include <stdexcept>

#include <Eigen/Core>

#include <ddp/ddp.hpp>

#include "bench/mlp.hpp"
#include "bench/program.hpp"
#include "bench/timing.hpp"

namespace {

template <class Sharding>
double step(ddp::World& world, std::size_t rows) {
  bench::Mlp model{{.depth = 8, .width = 1024, .batch = static_cast<Eigen::Index>(rows)}};
  ddp::Trainer trainer{model, world, ddp::AdamW{.lr = 1e-6}, Sharding{}};
  const auto closure = [&](ddp::Backward& pass) {
    model.forward(pass);
    return model.backward(pass);
  };
  return bench::median_of_trials([&] {
    world.barrier();
    return world.max(bench::seconds_of([&] {
      if (!trainer.step(closure).updated) throw std::runtime_error{"no update"};
    }));
  });
}

}  // namespace

int main(int argc, char** argv) {
  return bench::run_program(argc, argv,
                            {{"replicated", step<ddp::Replicated>}, {"zero1", step<ddp::Zero1>}});
}

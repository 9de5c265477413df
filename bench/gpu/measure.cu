// ddp's side of the GPU benchmark: `measure RANKS ELEMENTS` prints the seconds of a
// device-to-device copy of that many floats, of the update of as many parameters, and of a whole
// step.
#include <array>
#include <cstddef>
#include <iostream>
#include <stdexcept>
#include <string>
#include <vector>

#include <ddp/nccl.hpp>

#include "bench/timing.hpp"

namespace {

using ddp::detail::await_gpu;
using ddp::detail::check_cuda;

/// Leaves each rank its own gradient, so that a step is only the update.
struct NoReduction : ddp::Nccl {
  using Nccl::Nccl;
  static void reduce_bucket(const ddp::GradientBucket<float>& /*bucket*/) {}
};

struct Tensors {
  std::vector<ddp::Parameter<float>> tensors;
  void visit_parameters(auto&& visit) { visit("tensors", tensors); }
};

double copy(ddp::World& world, std::size_t elements) {
  const ddp::Nccl nccl{world};
  const ddp::Memory from = nccl.allocate(elements * sizeof(float));
  const ddp::Memory to = nccl.allocate(elements * sizeof(float));
  return bench::median_of_trials([&] {
    constexpr int copies = 8;  // A series of copies hides the launch latency.
    return world.max(bench::seconds_of([&] {
      for (int i = 0; i < copies; ++i) {
        check_cuda(cudaMemcpyAsync(to.as<float>().data(), from.as<float>().data(),
                                   elements * sizeof(float), cudaMemcpyDeviceToDevice),
                   "copy");
      }
      await_gpu();
    })) / copies;
  });
}

/// Times zeroing, reducing, clipping and AdamW. That is all of a step but the closure, which only
/// writes the gradients.
template <class Communicator>
double step(ddp::World& world, std::size_t elements) {
  constexpr std::size_t count = 16;
  constexpr int byte_of_three_quarters = 0x3f;
  Tensors model{{count, ddp::Parameter<float>{{elements / count}}}};
  ddp::Trainer<Tensors, Communicator, ddp::ClipNorm> trainer{model, world};
  return bench::median_of_trials([&] {
    double in_closure = 0;
    ddp::StepReport report;
    world.barrier();
    const double seconds = bench::seconds_of([&] {
      report = trainer.step([&](ddp::Backward& /*pass*/) {
        await_gpu();  // The time includes the zeroing.
        in_closure = bench::seconds_of([&] {
          for (auto& tensor : model.tensors) {
            check_cuda(cudaMemset(tensor.grad().data(), byte_of_three_quarters,
                                  tensor.grad().size_bytes()),
                       "fill");
          }
          await_gpu();
          world.barrier();
        });
        return ddp::Loss{.count = 1};
      });
    });
    if (!report.updated || report.grad_norm <= 1) throw std::runtime_error{"no clipped update"};
    return world.max(seconds - in_closure);
  });
}

}  // namespace

int main(int argc, char** argv) {
  if (argc != 3) {
    std::cerr << "usage: measure RANKS ELEMENTS; tools/gpu_check runs it\n";
    return 2;
  }
  return ddp::launch(std::stoi(argv[1]), [&](ddp::World& world) {
    const std::size_t elements = std::stoul(argv[2]);
    const std::array seconds{copy(world, elements), step<NoReduction>(world, elements),
                             step<ddp::Nccl>(world, elements)};
    if (world.rank() == 0)
      std::cout << seconds[0] << ' ' << seconds[1] << ' ' << seconds[2] << '\n';
  });
}

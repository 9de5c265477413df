// Times a trainer's step for bench/compare. The time excludes the closure, which only writes the
// gradients.
#include <cstddef>
#include <stdexcept>

#include <ddp/ddp.hpp>

#include "bench/program.hpp"
#include "bench/tensors.hpp"
#include "bench/timing.hpp"

namespace {

/// Returns the seconds in the closure.
double take_step(ddp::World& world, auto& trainer, auto& model) {
  double seconds = 0;
  const ddp::StepReport report = trainer.step([&](ddp::Backward& /*pass*/) {
    seconds = bench::seconds_of([&] { model.write_gradients(); });
    return ddp::Loss{.count = 1};
  });
  if (!report.updated || report.grad_norm <= 1) throw std::runtime_error{"no clipped update"};
  return -world.max(-seconds);  // The minimum keeps waits for the other rank in the step's time.
}

/// Times zeroing, reducing, clipping and AdamW.
template <class Model, std::size_t Tensors, class... Policies>
double whole_step(ddp::World& world, std::size_t elements) {
  Model model{elements, Tensors};
  ddp::Trainer<Model, ddp::ClipNorm, Policies...> trainer{model, world};
  return bench::median_of_trials([&] {
    double in_closure = 0;
    world.barrier();
    const double seconds =
        bench::seconds_of([&] { in_closure = take_step(world, trainer, model); });
    return world.max(seconds) - in_closure;
  });
}

}  // namespace

int main(int argc, char** argv) {
  using Halves = bench::Parameters<ddp::bfloat16>;
  using Floats = bench::Parameters<float>;
  return bench::run_program(argc, argv,
                            {{"flat", whole_step<Floats, 1>},
                             {"zero1", whole_step<Floats, 1, ddp::Zero1>},
                             {"small_tensors", whole_step<Floats, 10'000>},
                             {"vector", whole_step<bench::Vectors, 1>},
                             {"bf16", whole_step<Halves, 1, ddp::Bf16>},
                             {"bf16_zero1", whole_step<Halves, 1, ddp::Bf16, ddp::Zero1>}});
}

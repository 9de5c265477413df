// Trains a Llama in libtorch across processes. Run it with --help for the flags.
#include <ATen/Parallel.h>
#include <malloc.h>

#include <algorithm>
#include <array>
#include <cstdint>
#include <cstdlib>
#include <iostream>
#include <optional>
#include <utility>

#include "examples/common/program.hpp"
#include "examples/llama/train.hpp"

namespace llama {
namespace {

#if defined(LLAMA_CUDA)
constexpr bool has_cuda = true;
#else
constexpr bool has_cuda = false;
#endif

/// Returns the bytes that the weights and the optimizer take on all ranks together.
double state_bytes(const Flags& flags, const ddp::Mesh& mesh) {
  // A parameter takes 16 bytes. Every replica holds `whole` of them, and the rest are sharded.
  const double weight = flags.precision_of_weights() == 0 ? 4 : 2;
  const double whole = std::array{16.0, 2 * weight, weight, 0.0}.at(flags.sharding);
  return (whole * mesh.data().size() + 16 - whole) * flags.init.config.parameters();
}

/// libtorch has no caching allocator for the CPU, and `malloc` gives large blocks back to the
/// kernel. Each step would then spend a sixth of its time on page faults for its activations.
void keep_freed_memory() {
  // NOLINTBEGIN(concurrency-mt-unsafe): the ranks have not been started yet.
  ::mallopt(M_MMAP_MAX, 0);
  ::mallopt(M_TRIM_THRESHOLD, -1);
  // NOLINTEND(concurrency-mt-unsafe)
}

bool run_rank(const Job& job, ddp::World& world) {
  const Flags& flags = job.flags;
  const ddp::Mesh mesh{world, flags.mesh_options()};
  const std::int64_t cores =
      std::max<std::int64_t>(1, common::allowed_cores() / world.local_size());
  at::set_num_threads(static_cast<int>(flags.threads > 0 ? flags.threads : cores));
  if (!flags.is_on_cuda()) common::require_memory(state_bytes(flags, mesh), world);
  if (world.rank() == 0 && world.restarts() == 0 && world.generation() == 0) {
    std::cout << (flags.steps > 0 ? "training " : "evaluating ")
              << static_cast<std::int64_t>(flags.init.config.parameters())
              << (flags.init.has_weights ? " pretrained" : " random") << " parameters on "
              << job.data->describe() << ", on " << world.size()
              << (world.size() == 1 ? " rank\n" : " ranks\n") << std::flush;
  }
  if constexpr (has_cuda) {
    if (flags.is_on_cuda()) return train_on_cuda(job, mesh);
  }
  return train_on<ddp::Host>(torch::kCPU, job, mesh);
}

int run(common::Arguments arguments) {
  std::optional<Flags> flags = parse_flags(arguments);
  if (!flags) return EXIT_SUCCESS;
  if (flags->is_on_cuda() && !has_cuda)
    throw common::UsageError{"--device cuda needs a build with nvcc, NCCL and a libtorch for CUDA"};
  const Job job{std::move(*flags)};
  if (!job.flags.is_on_cuda()) keep_freed_memory();
  return common::launch(job.flags, [&](ddp::World& world) { return run_rank(job, world); });
}

}  // namespace
}  // namespace llama

int main(int argc, char** argv) { return common::run_program(argc, argv, llama::run); }

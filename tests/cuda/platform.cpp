#include "tests/cuda/platform.hpp"

#include <cstddef>
#include <cstdlib>
#include <span>

#include <doctest/doctest.h>

#include "ddp/device/cuda/select_gpu.hpp"

#include "tests/support/ranks.hpp"

namespace test {
namespace {

// NOLINTNEXTLINE(*-throwing-static-initialization): if it throws, the tests should abort.
[[maybe_unused]] const bool ranks_take_gpus = [] {
  ::setenv("NCCL_SOCKET_IFNAME", "lo", /*overwrite=*/0);  // NOLINT(concurrency-mt-unsafe)
  rank_set_up() = [](ddp::World& world) {
    ddp::detail::use_gpu(world.rank() % ddp::detail::visible_gpus());
  };
  return true;
}();

}  // namespace

bool has_gpus_for(int ranks) { return ddp::detail::visible_gpus() >= ranks; }

bool can_run_nccl(int ranks) {
  if (has_gpus_for(ranks)) return true;
  MESSAGE("skipped: NCCL on ", ranks, " ranks needs as many GPUs");
  return false;
}

void copy(std::span<const std::byte> from, void* to, cudaStream_t stream) {
  if (from.empty()) return;
  ddp::detail::check_cuda(cudaMemcpyAsync(to, from.data(), from.size(), cudaMemcpyDefault, stream),
                          "copy");
}

ddp::detail::OwnedStream make_stream() {
  cudaStream_t stream = nullptr;
  ddp::detail::check_cuda(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking),
                          "make a stream");
  return ddp::detail::OwnedStream{stream};
}

}  // namespace test

// libcudart's calls that register and launch kernels. Those that start with two underscores are
// what nvcc's generated code calls. They are undocumented, and may change with CUDA's major
// version.
#include <bit>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include <cuda_runtime_api.h>

#include "ddp/detail/bytes.hpp"

#include "tests/cuda/model/control.hpp"
#include "tests/cuda/model/fault.hpp"
#include "tests/cuda/model/machine.hpp"
#include "tests/cuda/model/ptx/grid.hpp"
#include "tests/cuda/model/ptx/parser.hpp"

namespace cuda_model {
namespace {

struct Registered {
  std::string_view module;
  std::string name;
  std::optional<ptx::Kernel> parsed{};
};

/// By the address of the host's stub. Kernels are registered before `main`, and so before a fork.
std::map<const void*, Registered>& kernels() {
  static auto& all =
      *new std::map<const void*, Registered>;  // NOLINT(*-non-const-global-variables)
  return all;
}

/// What stands between `<<<` and `>>>`.
struct Configuration {
  dim3 grid;
  dim3 block;
  std::size_t shared_bytes = 0;
  cudaStream_t stream = nullptr;
};

Configuration& pushed_configuration() {
  thread_local Configuration configuration;
  return configuration;
}

}  // namespace
}  // namespace cuda_model

// NOLINTBEGIN(*-reserved-identifier, *-identifier-naming, *-declaration-parameter-name)
extern "C" {

cudaError_t cudaLaunchKernel(const void* stub, dim3 grid, dim3 block, void** arguments,
                             std::size_t shared_bytes, cudaStream_t stream) {
  using namespace cuda_model;
  constexpr unsigned max_threads = 1024;
  if (grid.y * grid.z * block.y * block.z != 1 || shared_bytes > 0) {
    fault("only launches in one dimension, without dynamic shared memory, are modelled");
  }
  if (grid.x == 0 || block.x == 0 || block.x > max_threads) return cudaErrorInvalidConfiguration;
  const Machine::Lock machine;
  const auto found = kernels().find(stub);
  if (found == kernels().end()) fault("a function was launched that is no kernel");
  Registered& entry = found->second;
  ptx::Kernel& kernel =
      entry.parsed ? *entry.parsed : entry.parsed.emplace(ptx::parse(entry.module, entry.name));

  ptx::Launch launch{grid.x, block.x, machine->streams.reverses_warps(),
                     std::vector<std::byte>(kernel.parameter_bytes)};
  for (const ptx::Extent& parameter : kernel.parameters) {
    std::memcpy(&launch.parameters[parameter.offset], *arguments++, parameter.bytes);
  }
  ++counts().launches;
  machine->enqueue(stream, {"the kernel " + entry.name,
                            [&kernel, launch, &memory = machine->memory](const Actor& actor) {
                              ptx::run_grid(kernel, launch, memory, actor);
                            }});
  return cudaSuccess;
}

/// The handle is the module's PTX, which nvcc leaves as text under `-no-compress`.
void** __cudaRegisterFatBinary(void* wrapper) {
  constexpr std::size_t header_bytes = 16;  // Its second word is the size of what follows.
  char* start = static_cast<char**>(wrapper)[1];
  const auto size =
      ddp::detail::read_as<std::uint64_t>(std::as_bytes(std::span{start, header_bytes}), 1);
  const std::size_t text = std::string_view{start, header_bytes + size}.find("\n.version ");
  if (text == std::string_view::npos) cuda_model::fault("an object holds no uncompressed PTX");
  return reinterpret_cast<void**>(start + text);
}

void __cudaRegisterFatBinaryEnd(void** /*module*/) {}
void __cudaUnregisterFatBinary(void** /*module*/) {}
char __cudaInitModule(void** /*module*/) { return 1; }

void __cudaRegisterFunction(void** module, const char* stub, char* /*device_name*/,
                            const char* name, int /*thread_limit*/, uint3* /*thread*/,
                            uint3* /*block*/, dim3* /*block_size*/, dim3* /*grid_size*/,
                            int* /*warp_size*/) {
  cuda_model::kernels()[stub] = {reinterpret_cast<const char*>(module), name};
}

unsigned __cudaPushCallConfiguration(dim3 grid, dim3 block, std::size_t shared_bytes,
                                     CUstream_st* stream) {
  cuda_model::pushed_configuration() = {grid, block, shared_bytes, stream};
  return 0;
}

cudaError_t __cudaPopCallConfiguration(dim3* grid, dim3* block, std::size_t* shared_bytes,
                                       void* stream) {
  const cuda_model::Configuration& pushed = cuda_model::pushed_configuration();
  *grid = pushed.grid;
  *block = pushed.block;
  *shared_bytes = pushed.shared_bytes;
  *static_cast<cudaStream_t*>(stream) = pushed.stream;
  return cudaSuccess;
}

cudaError_t __cudaGetKernel(cudaKernel_t* kernel, const void* stub) {
  *kernel = std::bit_cast<cudaKernel_t>(stub);  // NOLINT(*-pointer-cast): the handle is opaque.
  return cudaSuccess;
}

cudaError_t __cudaLaunchKernel(cudaKernel_t kernel, dim3 grid, dim3 block, void** arguments,
                               std::size_t shared_bytes, cudaStream_t stream) {
  return cudaLaunchKernel(kernel, grid, block, arguments, shared_bytes, stream);
}
}
// NOLINTEND(*-reserved-identifier, *-identifier-naming, *-declaration-parameter-name)

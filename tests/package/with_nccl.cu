#include <nccl.h>

#include <ddp/device/cuda/runtime.hpp>

#if !(__has_include(<ddp/nccl.hpp>) && __has_include(<ddp/device/cuda/kernels/launch.cuh>))
#error "a header is missing"
#endif

int main() {
  int version = 0;
  return ncclGetVersion(&version) == ncclSuccess && version > 0 ? 0 : 1;
}

#include <nccl.h>

#include <ddp/device/cuda/runtime.hpp>

int main() {
  int version = 0;
  return ncclGetVersion(&version) == ncclSuccess && version > 0 ? 0 : 1;
}

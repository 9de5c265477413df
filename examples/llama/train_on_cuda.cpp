#include <ddp/nccl.hpp>

#include "examples/llama/train.hpp"

bool llama::train_on_cuda(const Job& job, const ddp::Mesh& mesh) {
  const auto gpu = static_cast<torch::DeviceIndex>(ddp::select_gpu(mesh.world()));
  return train_on<ddp::Nccl>({torch::kCUDA, gpu}, job, mesh);
}

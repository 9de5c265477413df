/// A Llama in plain libtorch. Of ddp, it uses the call around each block, and the operations
/// that split it over a mesh. Its tensors have the names that they have in
/// `transformers.LlamaForCausalLM`.
#pragma once

#include <torch/nn/module.h>
#include <torch/types.h>

#include <cstdint>
#include <memory>
#include <string>

#include <ddp/torch.hpp>

#include "examples/llama/config.hpp"

namespace llama {

class Decoder;

class Llama : public torch::nn::Module {
 public:
  struct Options {
    std::int64_t context = 0;
    /// These give the device and the type of the weights.
    torch::TensorOptions weights;
    /// If this differs from the type of the weights, the model uses autocast.
    torch::ScalarType compute = torch::kFloat;
    /// If set, the backward pass computes each layer's activations again.
    bool recomputes = false;
  };

  /// The parameters are on the meta device until a trainer gives them memory. A rank has only
  /// those of its own stages.
  Llama(const Config& config, const ddp::TensorParallel& parallel, const Options& options);

  /// Initialises one parameter as `transformers` does. It must hold zeros.
  void randomize(const std::string& name, const torch::Tensor& parameter) const;

  /// Runs one stage, and returns its backward function. The last stage reports the sum of the
  /// tokens' cross-entropies. Both tensors are [sequences, length].
  [[nodiscard]] ddp::TorchStage forward(ddp::Forward& pass, const torch::Tensor& inputs,
                                        const torch::Tensor& targets) const;

 private:
  Config config_;
  ddp::TensorParallel parallel_;
  Options options_;
  std::shared_ptr<Decoder> decoder_;
  torch::Tensor head_;
};

}  // namespace llama

/// A Llama in plain libtorch. It knows nothing of ddp, and its tensors have the names that they
/// have in `transformers.LlamaForCausalLM`.
#pragma once

#include <torch/nn/module.h>
#include <torch/types.h>

#include <cstdint>
#include <memory>

#include "examples/llama/config.hpp"

namespace llama {

class Decoder;

class Llama : public torch::nn::Module {
 public:
  /// The parameters have no values until they are imported, or `randomize` is called. `weights`
  /// gives their device and type. With a `compute` type that differs, the model uses autocast.
  Llama(const Config& config, std::int64_t context, torch::TensorOptions weights,
        torch::ScalarType compute);

  /// Initialises as `transformers` does. A seed gives the same values on every device.
  void randomize(std::uint64_t seed);

  /// Returns the sum of the tokens' cross-entropies. Both tensors are [sequences, length].
  [[nodiscard]] torch::Tensor loss(const torch::Tensor& inputs, const torch::Tensor& targets) const;

 private:
  Config config_;
  torch::ScalarType compute_;
  std::shared_ptr<Decoder> decoder_;
  torch::Tensor head_;
};

}  // namespace llama

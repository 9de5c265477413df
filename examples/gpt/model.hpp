#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <string_view>
#include <vector>

#include <Eigen/Core>

#include <ddp/step/backward.hpp>
#include <ddp/step/forward.hpp>
#include <ddp/step/loss.hpp>

#include "examples/common/batch.hpp"
#include "examples/common/stages.hpp"
#include "examples/gpt/layers.hpp"
#include "examples/gpt/matrix.hpp"
#include "examples/gpt/sizes.hpp"
#include "examples/gpt/weights.hpp"

namespace gpt {

/// Holds the gradients that pass between layers. All blocks share these buffers, which keeps them
/// in cache.
struct Scratch {
  Matrix narrow;
  Matrix qkv;
  Matrix wide;
};

/// x += attention(norm(x)); x += mlp(norm(x))
class Block {
 public:
  struct Activations {
    LayerNorm::Saved attention_norm, mlp_norm;
    CausalAttention::Saved attention;
    Saved to_qkv, from_attention, expand, gelu, contract;
  };

  Block(const Sizes& sizes, Precision precision, const Splitter& split);

  void visit_parameters(auto&& visit) {
    visit("ln_1", attention_norm_);
    visit("attn.c_attn", to_qkv_);
    visit("attn.c_proj", from_attention_);
    visit("ln_2", mlp_norm_);
    visit("mlp.c_fc", expand_);
    visit("mlp.c_proj", contract_);
  }

  void forward(Matrix& x, Eigen::Index length, Activations& saved);
  /// Turns the gradient at the block's output into the gradient at its input.
  void backward(Matrix& dx, Scratch& d, const Activations& saved, ddp::Backward& pass);

 private:
  LayerNorm attention_norm_;
  Linear to_qkv_;
  CausalAttention attention_;
  Linear from_attention_;
  LayerNorm mlp_norm_;
  Linear expand_;
  Linear contract_;
};

/// GPT-2's architecture, with its names for the parameters, and without dropout.
class Gpt {
 public:
  /// Initializes the weights as GPT-2 does. With a mesh, the heads and the hidden units of the
  /// blocks are split over its tensor group, and this and every pass are collective. A rank then
  /// has only the layers of its own stages.
  Gpt(const Sizes& sizes, std::uint64_t seed, Precision precision = Precision::fp32,
      const ddp::Mesh* mesh = nullptr);

  void visit_parameters(auto&& visit) {
    visit("wte", tokens_);
    visit("wpe", positions_);
    visit("h", blocks_);
    visit("ln_f", final_norm_);
  }

  [[nodiscard]] const Sizes& sizes() const { return sizes_; }

  /// Returns the first stage that has the parameter of this name.
  [[nodiscard]] int stage_of(std::string_view name) const;

  /// Runs one stage, and returns its backward function, which `batch` must outlive.
  std::function<void(ddp::Backward&)> forward(const common::Batch& batch, ddp::Forward& pass);

  /// Runs one stage. The last returns the score of every token that could follow `inputs`.
  Eigen::ArrayXf next_scores(std::span<const common::Token> inputs, ddp::Forward& pass);

  // These two require a model of one stage.

  ddp::Loss loss(const common::Batch& batch);

  /// Computes `loss` and its gradients, and marks them ready layer by layer.
  ddp::Loss backward(const common::Batch& batch, ddp::Backward& pass);

 private:
  /// What a stage keeps of one micro-batch until its backward pass.
  struct Activations {
    std::vector<common::Token> position_ids;
    std::vector<Block::Activations> blocks;  // One for each of the stage's layers.
    LayerNorm::Saved final_norm;
    Matrix logits;
  };

  std::shared_ptr<Activations> take_activations();
  [[nodiscard]] std::vector<Block*> blocks_of(int stage);
  void run_layers(std::span<const common::Token> inputs, Eigen::Index length, Activations& saved,
                  auto& pass);
  ddp::Loss run_forward(const common::Batch& batch, Activations& saved, auto& pass);
  void run_backward(const common::Batch& batch, const Activations& saved, ddp::Backward& pass);

  Sizes sizes_;
  common::Stages stages_;
  // The parts of other ranks' stages are null.
  std::unique_ptr<Embedding> tokens_;  // The output layer is tied to this table.
  std::unique_ptr<Embedding> positions_;
  std::vector<std::unique_ptr<Block>> blocks_;
  std::unique_ptr<LayerNorm> final_norm_;

  std::vector<std::shared_ptr<Activations>> activations_;  // They are reused.
  Matrix x_;                                               // The residual stream.
  Matrix dx_;
  Scratch scratch_;
};

}  // namespace gpt

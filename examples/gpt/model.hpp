#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include <Eigen/Core>

#include <ddp/step/backward.hpp>
#include <ddp/step/loss.hpp>

#include "examples/common/batch.hpp"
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
  Block(const Sizes& sizes, Precision precision, const Splitter& split);

  void visit_parameters(auto&& visit) {
    visit("ln_1", attention_norm_);
    visit("attn.c_attn", to_qkv_);
    visit("attn.c_proj", from_attention_);
    visit("ln_2", mlp_norm_);
    visit("mlp.c_fc", expand_);
    visit("mlp.c_proj", contract_);
  }

  void forward(Matrix& x, Eigen::Index length);
  /// Turns the gradient at the block's output into the gradient at its input.
  void backward(Matrix& dx, Scratch& d, ddp::Backward& pass);

 private:
  LayerNorm attention_norm_;
  Linear to_qkv_;
  CausalAttention attention_;
  Linear from_attention_;
  LayerNorm mlp_norm_;
  Linear expand_;
  Gelu gelu_;
  Linear contract_;
};

/// GPT-2's architecture, with its names for the parameters, and without dropout.
class Gpt {
 public:
  /// Initializes the weights as GPT-2 does. With a mesh, the heads and the hidden units of the
  /// blocks are split over its tensor group, and this and every pass are collective.
  Gpt(const Sizes& sizes, std::uint64_t seed, Precision precision = Precision::fp32,
      const ddp::Mesh* mesh = nullptr);

  void visit_parameters(auto&& visit) {
    visit("wte", tokens_);
    visit("wpe", positions_);
    visit("h", blocks_);
    visit("ln_f", final_norm_);
  }

  [[nodiscard]] const Sizes& sizes() const { return sizes_; }

  /// Returns the score of every possible next token, with a row for each of `inputs`.
  const Matrix& logits(std::span<const common::Token> inputs, Eigen::Index length);

  ddp::Loss loss(const common::Batch& batch);

  /// Computes `loss` and its gradients, and marks them ready layer by layer.
  ddp::Loss backward(const common::Batch& batch, ddp::Backward& pass);

 private:
  void forward(std::span<const common::Token> inputs, Eigen::Index length, ddp::Backward& pass);
  ddp::Loss loss(const common::Batch& batch, ddp::Backward& pass);

  Sizes sizes_;
  Embedding tokens_;  // The output layer is tied to this table.
  Embedding positions_;
  std::vector<Block> blocks_;
  LayerNorm final_norm_;

  std::vector<common::Token> position_ids_;
  Matrix x_;  // The residual stream.
  Matrix dx_;
  Matrix logits_;
  Scratch scratch_;
};

}  // namespace gpt

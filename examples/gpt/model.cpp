#include "examples/gpt/model.hpp"

#include <cmath>
#include <cstddef>
#include <cstdint>
#include <random>
#include <ranges>
#include <span>

#include <Eigen/Core>

#include <ddp/model/for_each_parameter.hpp>
#include <ddp/step/backward.hpp>
#include <ddp/step/loss.hpp>

#include "examples/common/batch.hpp"
#include "examples/gpt/layers.hpp"
#include "examples/gpt/matrix.hpp"
#include "examples/gpt/sizes.hpp"

namespace gpt {

Block::Block(const Sizes& sizes, Precision precision, const Splitter& split)
    : attention_norm_{sizes.width, precision},
      to_qkv_{{sizes.width}, split(sizes.heads, sizes.width / sizes.heads, 3), precision},
      attention_{split(sizes.heads).size},
      from_attention_{split(sizes.heads, sizes.width / sizes.heads), {sizes.width}, precision},
      mlp_norm_{sizes.width, precision},
      expand_{{sizes.width}, split(4 * sizes.width), precision},
      contract_{split(4 * sizes.width), {sizes.width}, precision} {}

void Block::forward(Matrix& x, Eigen::Index length) {
  const Matrix& qkv = to_qkv_.forward(attention_norm_.forward(x));
  x += from_attention_.forward(attention_.forward(qkv, length));

  const Matrix& hidden = gelu_.forward(expand_.forward(mlp_norm_.forward(x)));
  x += contract_.forward(hidden);
}

void Block::backward(Matrix& dx, Scratch& d, ddp::Backward& pass) {
  contract_.backward(dx, d.wide);
  gelu_.backward(d.wide);
  expand_.backward(d.wide, d.narrow);
  mlp_norm_.backward(d.narrow, dx);
  pass.ready(contract_, expand_, mlp_norm_);

  from_attention_.backward(dx, d.narrow);
  attention_.backward(d.narrow, d.qkv);
  to_qkv_.backward(d.qkv, d.narrow);
  attention_norm_.backward(d.narrow, dx);
  pass.ready(from_attention_, to_qkv_, attention_norm_);
}

Gpt::Gpt(const Sizes& sizes, std::uint64_t seed, Precision precision, const ddp::Mesh* mesh)
    : sizes_{sizes},
      tokens_{sizes.vocabulary, sizes.width, precision},
      positions_{sizes.context, sizes.width, precision},
      blocks_(static_cast<std::size_t>(sizes.layers), Block{sizes, precision, Splitter{mesh}}),
      final_norm_{sizes.width, precision} {
  std::mt19937_64 random{seed};
  std::normal_distribution<float> normal{0, 0.02F};
  // Each block adds to the residual stream twice. Scaling those terms down keeps the stream's
  // variance from growing with the depth.
  const float residual_scale = 1 / std::sqrt(2 * static_cast<float>(sizes.layers));
  ddp::for_each_parameter(*this, [&](const auto& parameter) {
    if (parameter.shape.extents().size() < 2) return;
    const float scale = parameter.name.ends_with("c_proj.weight") ? residual_scale : 1;
    // A rank draws the numbers of the whole tensor, so that the weights do not depend on the mesh.
    std::int64_t drawn = 0;
    for (std::int64_t i = 0; auto& weight : parameter.value) {
      for (const std::int64_t index = parameter.whole_index(i++); drawn <= index; ++drawn)
        weight = scale * normal(random);
    }
    for (const std::int64_t all = parameter.whole_shape().size(); drawn < all; ++drawn)
      normal(random);
  });
}

/// Leaves the logits in `logits_`. Under `ddp::Zero3`, a layer's weights are gathered only while
/// the result of `use` is alive.
void Gpt::forward(std::span<const common::Token> inputs, Eigen::Index length, ddp::Backward& pass) {
  position_ids_.resize(inputs.size());
  for (Eigen::Index t = 0; common::Token & id : position_ids_) {
    id = static_cast<common::Token>(t++ % length);
  }

  ddp::ValueGuard in_use = pass.use(tokens_, positions_);
  x_.setZero(std::ssize(inputs), sizes_.width);
  tokens_.add_entries(inputs, x_);
  positions_.add_entries(position_ids_, x_);
  in_use = {};

  for (Block& block : blocks_) {
    const ddp::ValueGuard guard = pass.use(block);
    block.forward(x_, length);
  }

  in_use = pass.use(final_norm_, tokens_);
  tokens_.score(final_norm_.forward(x_), logits_);
}

const Matrix& Gpt::logits(std::span<const common::Token> inputs, Eigen::Index length) {
  ddp::Backward without_trainer;
  forward(inputs, length, without_trainer);
  return logits_;
}

ddp::Loss Gpt::loss(const common::Batch& batch) {
  ddp::Backward without_trainer;
  return loss(batch, without_trainer);
}

/// Leaves the gradient of the scaled loss in `logits_`.
ddp::Loss Gpt::loss(const common::Batch& batch, ddp::Backward& pass) {
  if (batch.inputs.empty()) return {};
  forward(batch.inputs, batch.length, pass);
  return {.sum = cross_entropy(logits_, batch.targets, pass.loss_scale()),
          .count = batch.targets.size()};
}

ddp::Loss Gpt::backward(const common::Batch& batch, ddp::Backward& pass) {
  if (batch.inputs.empty()) return {};
  const ddp::Loss result = loss(batch, pass);

  ddp::ValueGuard in_use = pass.use(final_norm_, tokens_);
  tokens_.score_backward(logits_, scratch_.narrow);
  dx_.setZero(x_.rows(), x_.cols());
  final_norm_.backward(scratch_.narrow, dx_);
  pass.ready(final_norm_);
  in_use = {};

  for (Block& block : blocks_ | std::views::reverse) {
    const ddp::ValueGuard guard = pass.use(block);
    block.backward(dx_, scratch_, pass);
  }

  // The token table is used at both ends of the model, so it is ready only now.
  positions_.add_entries_backward(position_ids_, dx_);
  tokens_.add_entries_backward(batch.inputs, dx_);
  pass.ready(positions_, tokens_);
  return result;
}

}  // namespace gpt

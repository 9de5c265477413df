#include "examples/gpt/model.hpp"

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <random>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include <Eigen/Core>

#include <ddp/eigen.hpp>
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

void Block::forward(Matrix& x, Eigen::Index length, Activations& saved) {
  const Matrix& qkv =
      to_qkv_.forward(attention_norm_.forward(x, saved.attention_norm), saved.to_qkv);
  x += from_attention_.forward(attention_.forward(qkv, length, saved.attention),
                               saved.from_attention);

  const Matrix& expanded = expand_.forward(mlp_norm_.forward(x, saved.mlp_norm), saved.expand);
  x += contract_.forward(gelu(expanded, saved.gelu), saved.contract);
}

void Block::backward(Matrix& dx, Scratch& d, const Activations& saved, ddp::Backward& pass) {
  contract_.backward(dx, d.wide, saved.contract, pass);
  gelu_backward(d.wide, saved.gelu);
  expand_.backward(d.wide, d.narrow, saved.expand, pass);
  mlp_norm_.backward(d.narrow, dx, saved.mlp_norm);
  pass.ready(contract_, expand_, mlp_norm_);

  from_attention_.backward(dx, d.narrow, saved.from_attention, pass);
  attention_.backward(d.narrow, d.qkv, saved.attention);
  to_qkv_.backward(d.qkv, d.narrow, saved.to_qkv, pass);
  attention_norm_.backward(d.narrow, dx, saved.attention_norm);
  pass.ready(from_attention_, to_qkv_, attention_norm_);
}

Gpt::Gpt(const Sizes& sizes, std::uint64_t seed, Precision precision, const ddp::Mesh* mesh)
    : sizes_{sizes},
      stages_{mesh != nullptr ? mesh->stages() : 1, sizes.layers,
              static_cast<double>(sizes.vocabulary) / static_cast<double>(12 * sizes.width)} {
  std::mt19937_64 random{seed};
  std::normal_distribution<float> normal{0, 0.02F};
  // Each block adds to the residual stream twice. Scaling those terms down keeps the stream's
  // variance from growing with the depth.
  const float residual_scale = 1 / std::sqrt(2 * static_cast<float>(sizes.layers));
  // A rank draws the numbers of the whole model, so that the weights do not depend on the mesh.
  const auto draw = [&](const auto& parameter) {
    if (parameter.shape.extents().size() < 2) return;
    const float scale = parameter.name.ends_with("c_proj.weight") ? residual_scale : 1;
    std::int64_t drawn = 0;
    for (std::int64_t i = 0; auto& weight : parameter.value) {
      for (const std::int64_t index = parameter.whole_index(i++); drawn <= index; ++drawn)
        weight = scale * normal(random);
    }
    for (const std::int64_t all = parameter.whole_shape().size(); drawn < all; ++drawn)
      normal(random);
  };
  const auto keep_if = [&]<class Part>(bool is_held, Part part) {
    ddp::for_each_parameter(part, draw);
    return is_held ? std::make_unique<Part>(std::move(part)) : nullptr;
  };
  const auto holds = [&](int stage) { return mesh == nullptr || mesh->holds(stage); };
  const int last = stages_.count - 1;

  tokens_ = keep_if(holds(0) || holds(last),
                    Embedding{sizes.vocabulary, sizes.width, precision, ddp::tied});
  positions_ = keep_if(holds(0), Embedding{sizes.context, sizes.width, precision});
  const Splitter split{mesh};
  for (std::int64_t layer = 0; layer < sizes.layers; ++layer)
    blocks_.push_back(keep_if(holds(stages_.stage_of(layer)), Block{sizes, precision, split}));
  final_norm_ = keep_if(holds(last), LayerNorm{sizes.width, precision});
}

int Gpt::stage_of(std::string_view name) const {
  if (name.starts_with("h.")) return stages_.stage_of(std::stoll(std::string{name.substr(2)}));
  return name.starts_with("ln_f") ? stages_.count - 1 : 0;
}

std::shared_ptr<Gpt::Activations> Gpt::take_activations() {
  for (const std::shared_ptr<Activations>& kept : activations_) {
    if (kept.use_count() == 1) return kept;
  }
  return activations_.emplace_back(std::make_shared<Activations>());
}

std::vector<Block*> Gpt::blocks_of(int stage) {
  std::vector<Block*> own;
  for (std::int64_t layer = 0; const std::unique_ptr<Block>& block : blocks_) {
    if (stages_.stage_of(layer++) == stage) own.push_back(block.get());
  }
  return own;
}

/// The last stage leaves the logits in `saved`. Under `ddp::Zero3`, a layer's weights are gathered
/// only while the result of `use` is alive.
void Gpt::run_layers(std::span<const common::Token> inputs, Eigen::Index length, Activations& saved,
                     auto& pass) {
  x_.setZero(std::ssize(inputs), sizes_.width);
  if (pass.is_first()) {
    saved.position_ids.resize(inputs.size());
    for (Eigen::Index t = 0; common::Token & id : saved.position_ids)
      id = static_cast<common::Token>(t++ % length);
    const ddp::ValueGuard guard = pass.use(*tokens_, *positions_);
    tokens_->add_entries(inputs, x_);
    positions_->add_entries(saved.position_ids, x_);
  } else {
    pass.receive(x_);
  }

  const std::vector<Block*> blocks = blocks_of(pass.stage());
  saved.blocks.resize(std::max(saved.blocks.size(), blocks.size()));
  for (std::size_t i = 0; i < blocks.size(); ++i) {
    const ddp::ValueGuard guard = pass.use(*blocks[i]);
    blocks[i]->forward(x_, length, saved.blocks[i]);
  }

  if (!pass.is_last()) return pass.send(x_);
  const ddp::ValueGuard guard = pass.use(*final_norm_, *tokens_);
  tokens_->score(final_norm_->forward(x_, saved.final_norm), saved.logits);
}

/// The last stage returns the loss, and leaves the gradient of the scaled loss in `saved.logits`.
ddp::Loss Gpt::run_forward(const common::Batch& batch, Activations& saved, auto& pass) {
  if (batch.inputs.empty()) return {};
  run_layers(batch.inputs, batch.length, saved, pass);
  if (!pass.is_last()) return {};
  return {.sum = cross_entropy(saved.logits, batch.targets, pass.loss_scale()),
          .count = batch.targets.size()};
}

void Gpt::run_backward(const common::Batch& batch, const Activations& saved, ddp::Backward& pass) {
  if (batch.inputs.empty()) return;
  dx_.setZero(std::ssize(batch.inputs), sizes_.width);
  if (pass.is_last()) {
    const ddp::ValueGuard guard = pass.use(*final_norm_, *tokens_);
    tokens_->score_backward(saved.logits, saved.final_norm.y, scratch_.narrow);
    final_norm_->backward(scratch_.narrow, dx_, saved.final_norm);
    pass.ready(*final_norm_);
  } else {
    pass.receive(dx_);
  }

  const std::vector<Block*> blocks = blocks_of(pass.stage());
  for (std::size_t i = blocks.size(); i-- > 0;) {
    const ddp::ValueGuard guard = pass.use(*blocks[i]);
    blocks[i]->backward(dx_, scratch_, saved.blocks[i], pass);
  }

  if (!pass.is_first()) return pass.send(dx_);
  positions_->add_entries_backward(saved.position_ids, dx_);
  tokens_->add_entries_backward(batch.inputs, dx_);
  pass.ready(*positions_);
}

std::function<void(ddp::Backward&)> Gpt::forward(const common::Batch& batch, ddp::Forward& pass) {
  const std::shared_ptr<Activations> saved = take_activations();
  const ddp::Loss loss = run_forward(batch, *saved, pass);
  if (pass.is_last()) pass.report(loss);
  return [this, &batch, saved](ddp::Backward& back) { run_backward(batch, *saved, back); };
}

Eigen::ArrayXf Gpt::next_scores(std::span<const common::Token> inputs, ddp::Forward& pass) {
  const std::shared_ptr<Activations> saved = take_activations();
  run_layers(inputs, std::ssize(inputs), *saved, pass);
  if (!pass.is_last()) return {};
  return saved->logits.row(saved->logits.rows() - 1).transpose();
}

ddp::Loss Gpt::loss(const common::Batch& batch) {
  ddp::Backward without_trainer;
  return run_forward(batch, *take_activations(), without_trainer);
}

ddp::Loss Gpt::backward(const common::Batch& batch, ddp::Backward& pass) {
  const std::shared_ptr<Activations> saved = take_activations();
  const ddp::Loss loss = run_forward(batch, *saved, pass);
  run_backward(batch, *saved, pass);
  return loss;
}

}  // namespace gpt

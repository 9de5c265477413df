#include "examples/llama/model.hpp"

#include <ATen/autocast_mode.h>
#include <torch/utils.h>

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include <ddp/torch.hpp>

#include "examples/common/stages.hpp"

namespace llama {
namespace {

using torch::Tensor;
using torch::TensorOptions;
using torch::nn::Module;

/// What each layer is built from.
struct Setup {
  Config config;
  ddp::TensorParallel parallel;
  TensorOptions weights;

  [[nodiscard]] ddp::Split split(std::int64_t count, std::int64_t width = 1) const {
    return {parallel.mesh(), count, width};
  }

  /// Returns this rank's part of a parameter.
  [[nodiscard]] Tensor part(torch::IntArrayRef whole, const ddp::Mark& mark) const {
    return ddp::part_of(torch::empty(whole, weights), mark);
  }

  /// Returns a parameter that is applied between split layers. With sequence parallelism a rank
  /// sees only its own positions there.
  [[nodiscard]] Tensor unsplit(std::int64_t size) const {
    return parallel.splits_sequences() ? part({size}, ddp::partial_gradient)
                                       : torch::empty({size}, weights);
  }
};

// Unlike `ddp::ColumnLinear` and `ddp::RowLinear`, these two layers are created on the meta device,
// where they need no memory.

struct ColumnLinear : Module {
  ColumnLinear(const Setup& setup, const ddp::Split& outputs, bool has_bias)
      : parallel{setup.parallel},
        weight{register_parameter(
            "weight", setup.part({outputs.whole_size(), setup.config.width}, outputs.along(0)))} {
    if (has_bias)
      bias = register_parameter("bias", setup.part({outputs.whole_size()}, outputs.along(0)));
  }

  Tensor operator()(const Tensor& x) const {
    return torch::linear(parallel.share(x), weight, bias);
  }

  ddp::TensorParallel parallel;
  Tensor weight, bias;
};

struct RowLinear : Module {
  RowLinear(const Setup& setup, const ddp::Split& inputs, bool has_bias)
      : parallel{setup.parallel},
        weight{register_parameter(
            "weight", setup.part({setup.config.width, inputs.whole_size()}, inputs.along(1)))} {
    if (has_bias) bias = register_parameter("bias", setup.unsplit(setup.config.width));
  }

  Tensor operator()(const Tensor& x) const {
    const Tensor y = parallel.sum(torch::linear(x, weight));
    return bias.defined() ? y + bias.to(y.scalar_type()) : y;
  }

  ddp::TensorParallel parallel;
  Tensor weight, bias;
};

struct RmsNorm : Module {
  explicit RmsNorm(const Setup& setup)
      : weight{register_parameter("weight", setup.unsplit(setup.config.width))},
        epsilon{setup.config.norm_epsilon} {}

  Tensor operator()(const Tensor& x) const {
    return torch::rms_norm(x, weight.sizes(), weight, epsilon);
  }

  Tensor weight;
  double epsilon;
};

/// Builds a submodule of `parent`, and registers it.
template <class Part, class... Arguments>
std::shared_ptr<Part> add(Module& parent, const std::string& name, const Arguments&... arguments) {
  return parent.register_module(name, std::make_shared<Part>(arguments...));
}

/// Rotates element i of a head together with element i + head_width / 2, by an angle that grows
/// with the position. The tables follow from the configuration, so they are not registered as
/// buffers.
class Rotary {
 public:
  Rotary(const Config& config, std::int64_t context, TensorOptions options) {
    const Tensor angles = torch::outer(torch::arange(context, torch::kDouble),
                                       torch::tensor(config.frequencies, torch::kDouble));
    cosines_ = torch::cat({angles.cos(), angles.cos()}, 1).unsqueeze(1).to(options);
    sines_ = torch::cat({-angles.sin(), angles.sin()}, 1).unsqueeze(1).to(options);
  }

  /// `x` is [sequences, length, heads, head_width].
  Tensor operator()(const Tensor& x) const {
    const Tensor partners = x.roll(x.size(3) / 2, 3);
    return torch::addcmul(x * cosines_.narrow(0, 0, x.size(1)), partners,
                          sines_.narrow(0, 0, x.size(1)));
  }

 private:
  Tensor cosines_, sines_;
};

struct Attention : Module {
  /// A rank has whole key heads, each with all the query heads that it serves.
  explicit Attention(const Setup& setup) : head_width{setup.config.head_width} {
    const Config& config = setup.config;
    const ddp::Split queries =
        setup.split(config.key_heads, config.heads / config.key_heads * head_width);
    const ddp::Split keys = setup.split(config.key_heads, head_width);
    const bool bias = config.has_attention_bias;
    query = add<ColumnLinear>(*this, "q_proj", setup, queries, bias);
    key = add<ColumnLinear>(*this, "k_proj", setup, keys, bias);
    value = add<ColumnLinear>(*this, "v_proj", setup, keys, bias);
    output = add<RowLinear>(*this, "o_proj", setup, queries, bias);
  }

  /// `x` is [sequences, length, width].
  Tensor operator()(const Tensor& x, const Rotary& rotary) const {
    const auto heads_of = [&](const ColumnLinear& layer) {
      return layer(x).unflatten(2, {-1, head_width});
    };
    const Tensor q = rotary(heads_of(*query)).transpose(1, 2);
    Tensor k = rotary(heads_of(*key)).transpose(1, 2);
    Tensor v = heads_of(*value).transpose(1, 2);
    // CUDA's fused kernel for floats needs a key head for each query head. The unfused kernel would
    // keep a matrix of length x length for each head.
    if (q.is_cuda() && q.scalar_type() == torch::kFloat) {
      const std::int64_t group = q.size(1) / k.size(1);
      k = k.repeat_interleave(group, 1);
      v = v.repeat_interleave(group, 1);
    }
    const Tensor mixed = torch::scaled_dot_product_attention(
        q, k, v, /*attn_mask=*/{}, /*dropout_p=*/0, /*is_causal=*/true, /*scale=*/{},
        /*enable_gqa=*/q.size(1) != k.size(1));
    return (*output)(mixed.transpose(1, 2).flatten(2));
  }

  std::int64_t head_width;
  std::shared_ptr<ColumnLinear> query, key, value;
  std::shared_ptr<RowLinear> output;
};

struct SwiGlu : Module {
  explicit SwiGlu(const Setup& setup) {
    const ddp::Split hidden = setup.split(setup.config.mlp_width);
    const bool bias = setup.config.has_mlp_bias;
    gate = add<ColumnLinear>(*this, "gate_proj", setup, hidden, bias);
    up = add<ColumnLinear>(*this, "up_proj", setup, hidden, bias);
    down = add<RowLinear>(*this, "down_proj", setup, hidden, bias);
  }

  Tensor operator()(const Tensor& x) const { return (*down)(torch::silu((*gate)(x)) * (*up)(x)); }

  std::shared_ptr<ColumnLinear> gate, up;
  std::shared_ptr<RowLinear> down;
};

struct Block : Module {
  explicit Block(const Setup& setup)
      : attention_norm{add<RmsNorm>(*this, "input_layernorm", setup)},
        attention{add<Attention>(*this, "self_attn", setup)},
        mlp_norm{add<RmsNorm>(*this, "post_attention_layernorm", setup)},
        mlp{add<SwiGlu>(*this, "mlp", setup)} {}

  Tensor operator()(const Tensor& x, const Rotary& rotary) const {
    const Tensor y = x + (*attention)((*attention_norm)(x), rotary);
    return y + (*mlp)((*mlp_norm)(y));
  }

  std::shared_ptr<RmsNorm> attention_norm;
  std::shared_ptr<Attention> attention;
  std::shared_ptr<RmsNorm> mlp_norm;
  std::shared_ptr<SwiGlu> mlp;
};

/// A scope guard that acts like Python's `torch.autocast`. It does nothing unless `is_on` is true.
class Autocast {
 public:
  Autocast(torch::DeviceType device, torch::ScalarType type, bool is_on) : device_{device} {
    if (is_on) at::autocast::set_autocast_dtype(device, type);
    at::autocast::set_autocast_enabled(device, is_on);
  }
  Autocast(const Autocast&) = delete;
  Autocast& operator=(const Autocast&) = delete;
  ~Autocast() {
    at::autocast::set_autocast_enabled(device_, false);
    at::autocast::clear_cache();
  }

 private:
  torch::DeviceType device_;
};

}  // namespace

/// The decoder is all of this rank's stages except the output head.
class Decoder : public Module {
 public:
  Decoder(const Setup& setup, const Llama::Options& options)
      : vocabulary{setup.split(setup.config.vocabulary)},
        parallel_{setup.parallel},
        padding_token_{setup.config.padding_token.value_or(-1)},
        recomputes_{options.recomputes},
        rotary_{setup.config, options.context, options.weights.dtype(options.compute)},
        blocks_(static_cast<std::size_t>(parallel_.mesh().stages())) {
    const Config& config = setup.config;
    const ddp::Mesh& mesh = parallel_.mesh();
    const bool has_head = mesh.holds(mesh.stages() - 1);
    if (mesh.holds(0) || (has_head && config.is_head_tied))
      embedding = add<Module>(*this, "embed_tokens")->register_parameter("weight", table_of(setup));
    if (embedding.defined() && config.is_head_tied) ddp::mark(embedding, ddp::tied);

    // A layer's work is about in proportion to its weights, and so is the head's.
    const auto table = static_cast<double>(config.vocabulary * config.width);
    const double all_layers = config.parameters() - (config.is_head_tied ? 1 : 2) * table;
    const common::Stages stages{mesh.stages(), config.layers,
                                table / all_layers * static_cast<double>(config.layers)};
    const auto layers = add<Module>(*this, "layers");
    for (std::int64_t i = 0; i < config.layers; ++i) {
      if (const int stage = stages.stage_of(i); mesh.holds(stage))
        blocks_[static_cast<std::size_t>(stage)].push_back(
            add<Block>(*layers, std::to_string(i), setup));
    }
    if (has_head) norm = add<RmsNorm>(*this, "norm", setup);
  }

  /// Returns a matrix with a row for each of this rank's tokens.
  [[nodiscard]] Tensor table_of(const Setup& setup) const {
    return setup.part({setup.config.vocabulary, setup.config.width}, vocabulary.along(0));
  }

  [[nodiscard]] Tensor embed(const Tensor& tokens) const {
    // A sparse gradient saves the CPU a pass over the whole table. On a GPU it would force a
    // synchronization.
    const auto look_up = [&](const Tensor& table) {
      return parallel_.embedding(table, tokens, vocabulary, padding_token_,
                                 /*sparse=*/tokens.is_cpu());
    };
    return ddp::run_block(look_up, embedding);
  }

  [[nodiscard]] Tensor run_layers(int stage, Tensor x) const {
    for (const auto& block : blocks_[static_cast<std::size_t>(stage)]) {
      x = recomputes_ ? ddp::recompute(block, x, std::cref(rotary_))
                      : ddp::run_block(block, x, rotary_);
    }
    return x;
  }

  ddp::Split vocabulary;
  Tensor embedding;
  std::shared_ptr<RmsNorm> norm;

 private:
  ddp::TensorParallel parallel_;
  std::int64_t padding_token_;
  bool recomputes_;
  Rotary rotary_;
  std::vector<std::vector<std::shared_ptr<Block>>> blocks_;  // By stage.
};

Llama::Llama(const Config& config, const ddp::TensorParallel& parallel, const Options& options)
    : config_{config}, parallel_{parallel}, options_{options} {
  const Setup setup{config, parallel, options.weights.device(torch::kMeta)};
  decoder_ = add<Decoder>(*this, "model", setup, options);
  if (!decoder_->norm) return;
  head_ = add<Module>(*this, "lm_head")
              ->register_parameter(
                  "weight", config.is_head_tied ? decoder_->embedding : decoder_->table_of(setup));
}

void Llama::randomize(const std::string& name, const Tensor& parameter) const {
  if (name.ends_with("norm.weight")) parameter.fill_(1);
  // The numbers are drawn as floats, so that a seed gives the same ones in every precision.
  if (parameter.dim() == 2)
    parameter.copy_(torch::empty(parameter.sizes()).normal_(0, config_.initial_deviation));
  if (config_.padding_token && name.ends_with("embed_tokens.weight"))
    parameter[*config_.padding_token].zero_();
}

ddp::TorchStage Llama::forward(ddp::Forward& pass, const Tensor& inputs,
                               const Tensor& targets) const {
  const Autocast autocast{options_.weights.device().type(), options_.compute,
                          options_.weights.dtype() != options_.compute};
  ddp::TorchStage stage{pass};
  Tensor x = decoder_->run_layers(pass.stage(),
                                  pass.is_first() ? decoder_->embed(inputs) : stage.receive());
  if (!pass.is_last()) {
    stage.send(x);
    return stage;
  }
  x = ddp::run_block(decoder_->norm, x);
  const auto project = [&](const Tensor& head) { return torch::linear(parallel_.share(x), head); };
  stage.report(
      parallel_.cross_entropy(ddp::run_block(project, head_), targets, decoder_->vocabulary),
      targets.numel());
  return stage;
}

}  // namespace llama

#include "examples/llama/model.hpp"

#include <ATen/autocast_mode.h>
#include <torch/utils.h>

#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include <ddp/torch.hpp>

namespace llama {
namespace {

using torch::Tensor;
using torch::TensorOptions;
using torch::nn::Module;

/// Unlike `torch::nn::Linear`, this layer can be created on the meta device, where it needs no
/// memory.
struct Linear : Module {
  Linear(std::int64_t inputs, std::int64_t outputs, bool has_bias, TensorOptions options)
      : weight{register_parameter("weight", torch::empty({outputs, inputs}, options))} {
    if (has_bias) bias = register_parameter("bias", torch::zeros(outputs, options));
  }

  Tensor operator()(const Tensor& x) const { return torch::linear(x, weight, bias); }

  Tensor weight, bias;
};

struct RmsNorm : Module {
  RmsNorm(const Config& config, TensorOptions options)
      : weight{register_parameter("weight", torch::ones(config.width, options))},
        epsilon{config.norm_epsilon} {}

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
  Attention(const Config& config, TensorOptions options) : head_width{config.head_width} {
    const std::int64_t queries = config.heads * head_width;
    const std::int64_t keys = config.key_heads * head_width;
    const bool bias = config.has_attention_bias;
    query = add<Linear>(*this, "q_proj", config.width, queries, bias, options);
    key = add<Linear>(*this, "k_proj", config.width, keys, bias, options);
    value = add<Linear>(*this, "v_proj", config.width, keys, bias, options);
    output = add<Linear>(*this, "o_proj", queries, config.width, bias, options);
  }

  /// `x` is [sequences, length, width].
  Tensor operator()(const Tensor& x, const Rotary& rotary) const {
    const auto heads_of = [&](const Linear& layer) {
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
  std::shared_ptr<Linear> query, key, value, output;
};

struct SwiGlu : Module {
  SwiGlu(const Config& config, TensorOptions options) {
    const bool bias = config.has_mlp_bias;
    gate = add<Linear>(*this, "gate_proj", config.width, config.mlp_width, bias, options);
    up = add<Linear>(*this, "up_proj", config.width, config.mlp_width, bias, options);
    down = add<Linear>(*this, "down_proj", config.mlp_width, config.width, bias, options);
  }

  Tensor operator()(const Tensor& x) const { return (*down)(torch::silu((*gate)(x)) * (*up)(x)); }

  std::shared_ptr<Linear> gate, up, down;
};

struct Block : Module {
  Block(const Config& config, TensorOptions options)
      : attention_norm{add<RmsNorm>(*this, "input_layernorm", config, options)},
        attention{add<Attention>(*this, "self_attn", config, options)},
        mlp_norm{add<RmsNorm>(*this, "post_attention_layernorm", config, options)},
        mlp{add<SwiGlu>(*this, "mlp", config, options)} {}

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

/// The decoder is the whole model except its output head.
class Decoder : public Module {
 public:
  Decoder(const Config& config, const Llama::Options& settings, TensorOptions options)
      : embedding{add<Module>(*this, "embed_tokens")
                      ->register_parameter(
                          "weight", torch::empty({config.vocabulary, config.width}, options))},
        padding_token_{config.padding_token.value_or(-1)},
        recomputes_{settings.recomputes},
        rotary_{config, settings.context, settings.weights.dtype(settings.compute)} {
    const auto layers = add<Module>(*this, "layers");
    for (std::int64_t i = 0; i < config.layers; ++i)
      blocks_.push_back(add<Block>(*layers, std::to_string(i), config, options));
    norm_ = add<RmsNorm>(*this, "norm", config, options);
  }

  Tensor operator()(const Tensor& tokens) const {
    // A sparse gradient saves the CPU a pass over the whole table. On a GPU it would force a
    // synchronization.
    const auto embed = [&](const Tensor& table) {
      return torch::embedding(table, tokens, padding_token_, /*scale_grad_by_freq=*/false,
                              /*sparse=*/tokens.is_cpu());
    };
    Tensor x = ddp::run_block(embed, embedding);
    for (const auto& block : blocks_) {
      x = recomputes_ ? ddp::recompute(block, x, std::cref(rotary_))
                      : ddp::run_block(block, x, rotary_);
    }
    return ddp::run_block(norm_, x);
  }

  Tensor embedding;

 private:
  std::int64_t padding_token_;
  bool recomputes_;
  Rotary rotary_;
  std::vector<std::shared_ptr<Block>> blocks_;
  std::shared_ptr<RmsNorm> norm_;
};

Llama::Llama(const Config& config, const Options& options)
    : config_{config},
      compute_{options.compute},
      decoder_{add<Decoder>(*this, "model", config, options, options.weights.device(torch::kMeta))},
      head_{add<Module>(*this, "lm_head")
                ->register_parameter("weight", config.is_head_tied
                                                   ? decoder_->embedding
                                                   : torch::empty_like(decoder_->embedding))} {}

void Llama::randomize(const std::string& name, const Tensor& parameter) const {
  if (name.ends_with("norm.weight")) parameter.fill_(1);
  // The numbers are drawn as floats, so that a seed gives the same ones in every precision.
  if (parameter.dim() == 2)
    parameter.copy_(torch::empty(parameter.sizes()).normal_(0, config_.initial_deviation));
  if (config_.padding_token && name.ends_with("embed_tokens.weight"))
    parameter[*config_.padding_token].zero_();
}

Tensor Llama::loss(const Tensor& inputs, const Tensor& targets) const {
  const Autocast autocast{head_.device().type(), compute_, compute_ != head_.scalar_type()};
  const Tensor x = (*decoder_)(inputs);
  const auto project = [&](const Tensor& head) { return torch::linear(x, head); };
  const Tensor logits = ddp::run_block(project, head_).to(torch::kFloat);
  return torch::cross_entropy_loss(logits.flatten(0, 1), targets.flatten(), {}, at::Reduction::Sum);
}

}  // namespace llama

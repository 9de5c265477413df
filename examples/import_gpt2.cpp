// Loads Hugging Face's GPT-2 into libtorch's own layers, under a new head for two classes, and
// prints the features of a short text. Run it with the model's folder.
#include <torch/torch.h>

#include <CLI/CLI.hpp>
#include <cstdint>
#include <exception>
#include <fstream>
#include <iostream>
#include <nlohmann/json.hpp>
#include <string>
#include <vector>

#include <ddp/ddp.hpp>
#include <ddp/torch.hpp>

namespace nn = torch::nn;

struct Block : nn::Module {
  Block(std::int64_t width, std::int64_t head_count)
      : heads{head_count},
        ln_1{register_module("ln_1", nn::LayerNorm{std::vector{width}})},
        qkv{register_module("qkv", nn::Linear{width, 3 * width})},
        out{register_module("out", nn::Linear{width, width})},
        ln_2{register_module("ln_2", nn::LayerNorm{std::vector{width}})},
        up{register_module("up", nn::Linear{width, 4 * width})},
        down{register_module("down", nn::Linear{4 * width, width})} {}

  /// `x` is [length, width].
  torch::Tensor forward(torch::Tensor x) {
    const torch::Tensor parts = qkv(ln_1(x)).unflatten(1, {3, heads, -1}).permute({1, 2, 0, 3});
    const torch::Tensor mixed = torch::scaled_dot_product_attention(parts[0], parts[1], parts[2],
                                                                    {}, 0, /*is_causal=*/true);
    x = x + out(mixed.transpose(0, 1).flatten(1));
    return x + down(torch::gelu(up(ln_2(x)), "tanh"));
  }

  std::int64_t heads;
  nn::LayerNorm ln_1;
  nn::Linear qkv, out;
  nn::LayerNorm ln_2;
  nn::Linear up, down;
};

struct Classifier : nn::Module {
  explicit Classifier(const nlohmann::json& config) {
    const auto size = [&](const char* key) { return config.at(key).get<std::int64_t>(); };
    const std::int64_t width = size("n_embd");
    wte = register_module("wte", nn::Embedding{size("vocab_size"), width});
    wpe = register_module("wpe", nn::Embedding{size("n_positions"), width});
    for (std::int64_t i = 0; i < size("n_layer"); ++i)
      blocks->push_back(Block{width, size("n_head")});
    ln_f = register_module("ln_f", nn::LayerNorm{std::vector{width}});
    head = register_module("head", nn::Linear{width, 2});
  }

  /// Returns the last token's hidden state, which is the input of the head.
  torch::Tensor features(const torch::Tensor& tokens) {
    return ln_f(blocks->forward(wte(tokens) + wpe(torch::arange(tokens.size(0)))))[-1];
  }

  nn::Embedding wte{nullptr}, wpe{nullptr};
  nn::Sequential blocks = register_module("h", nn::Sequential{});
  nn::LayerNorm ln_f{nullptr};
  nn::Linear head{nullptr};
};

void print_features(const std::string& folder) {
  const ddp::WeightsInfo file = ddp::inspect_weights(folder);
  const std::string prefix = file.tensors.contains("wte.weight") ? "" : "transformer.";
  if (!file.tensors.contains(prefix + "wte.weight")) throw ddp::Error{"the model is no GPT-2"};
  Classifier classifier(nlohmann::json::parse(std::ifstream{folder + "/config.json"}));
  ddp::TorchModel model{classifier};
  ddp::import_weights(model, folder,
                      {.prefix = prefix,
                       .allow_unused = true,  // Older files also hold the attention masks.
                       .rename = {{"h.*.attn.c_attn.*", "h.*.qkv.*"},
                                  {"h.*.attn.c_proj.*", "h.*.out.*"},
                                  {"h.*.mlp.c_fc.*", "h.*.up.*"},
                                  {"h.*.mlp.c_proj.*", "h.*.down.*"}},
                       .transpose = {"h.*.c_*.weight"},  // GPT-2 keeps them as [inputs, outputs].
                       .skip = {"head.*"}});

  const torch::Tensor features = classifier.features(torch::arange(8));
  for (std::int64_t i = 0; i < features.size(0); ++i)
    std::cout << features[i].item<float>() << '\n';
}

int main(int argc, char** argv) try {
  std::string folder;
  CLI::App app{"Loads GPT-2 into libtorch's layers, and prints the features of a short text."};
  app.add_option("folder", folder, "the model's folder")->required()->check(CLI::ExistingDirectory);
  CLI11_PARSE(app, argc, argv);
  print_features(folder);
  return 0;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}

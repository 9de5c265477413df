// Loads Hugging Face's GPT-2 into libtorch's own layers, under a new head for two classes, and
// prints the features of a short text. Run it with the model's folder.
#include <torch/torch.h>

#include <cstdint>
#include <iostream>
#include <string>
#include <vector>

#include <ddp/ddp.hpp>
#include <ddp/torch.hpp>

namespace nn = torch::nn;

struct Block : nn::Module {
  explicit Block(std::int64_t width)
      : ln_1{register_module("ln_1", nn::LayerNorm{std::vector{width}})},
        qkv{register_module("qkv", nn::Linear{width, 3 * width})},
        out{register_module("out", nn::Linear{width, width})},
        ln_2{register_module("ln_2", nn::LayerNorm{std::vector{width}})},
        up{register_module("up", nn::Linear{width, 4 * width})},
        down{register_module("down", nn::Linear{4 * width, width})} {}

  /// `x` is [length, width]. In every size of GPT-2 a head has 64 elements.
  torch::Tensor forward(torch::Tensor x) {
    const torch::Tensor parts = qkv(ln_1(x)).unflatten(1, {3, -1, 64}).permute({1, 2, 0, 3});
    const torch::Tensor mixed = torch::scaled_dot_product_attention(parts[0], parts[1], parts[2],
                                                                    {}, 0, /*is_causal=*/true);
    x = x + out(mixed.transpose(0, 1).flatten(1));
    return x + down(torch::gelu(up(ln_2(x)), "tanh"));
  }

  nn::LayerNorm ln_1;
  nn::Linear qkv, out;
  nn::LayerNorm ln_2;
  nn::Linear up, down;
};

struct Classifier : nn::Module {
  Classifier(const ddp::WeightsInfo& file, const std::string& prefix) {
    const auto table = [&](const std::string& name) {
      const std::vector<std::int64_t>& shape = file.tensors.at(prefix + name + ".weight").shape;
      return register_module(name, nn::Embedding{shape.at(0), shape.at(1)});
    };
    wte = table("wte");
    wpe = table("wpe");
    const std::int64_t width = wte->weight.size(1);
    while (file.tensors.contains(prefix + "h." + std::to_string(blocks->size()) + ".ln_1.weight"))
      blocks->push_back(Block{width});
    ln_f = register_module("ln_f", nn::LayerNorm{std::vector{width}});
    head = register_module("head", nn::Linear{width, 2});
  }

  /// What the head gets: the last token's state.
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
  Classifier classifier{file, prefix};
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

int main(int argc, char** argv) {
  if (argc != 2) {
    std::cerr << "usage: import_gpt2 FOLDER\n";
    return 2;
  }
  return ddp::launch(1, [&](ddp::World& /*world*/) { print_features(argv[1]); });
}

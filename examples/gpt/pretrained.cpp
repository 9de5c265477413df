#include "examples/gpt/pretrained.hpp"

#include <algorithm>
#include <charconv>
#include <stdexcept>
#include <string>

#include <ddp/checkpoint/weights.hpp>

#include "examples/common/printable.hpp"

namespace gpt {

Pretrained::Pretrained(const std::string& file) {
  const ddp::WeightsInfo info = ddp::inspect_weights(file);
  if (info.tensors.contains("transformer.wte.weight")) prefix = "transformer.";
  const auto shape_of = [&](const std::string& table) {
    const auto found = info.tensors.find(prefix + table);
    if (found == info.tensors.end() || found->second.shape.size() != 2 ||
        std::ranges::min(found->second.shape) < 1) {
      throw std::runtime_error{common::quoted_on_one_line(file) +
                               " does not hold a GPT: it has no matrix '" + table + "'"};
    }
    return found->second.shape;
  };
  sizes.vocabulary = shape_of("wte.weight")[0];
  sizes.width = shape_of("wte.weight")[1];
  sizes.context = shape_of("wpe.weight")[0];
  shape_of("h.0.attn.c_attn.weight");
  while (info.tensors.contains(prefix + "h." + std::to_string(sizes.layers) + ".ln_1.weight"))
    ++sizes.layers;
  if (info.metadata.contains("alphabet")) alphabet = info.metadata.at("alphabet");
  if (const auto heads = info.metadata.find("heads"); heads != info.metadata.end()) {
    const std::string& digits = heads->second;
    std::from_chars(digits.data(), digits.data() + digits.size(), sizes.heads);
  }
}

}  // namespace gpt

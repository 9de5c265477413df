#include "examples/gpt/evaluate.hpp"

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <iostream>
#include <random>
#include <span>
#include <vector>

#include <Eigen/Core>

#include <ddp/model/for_each_parameter.hpp>

#include "examples/common/printable.hpp"

namespace gpt {

void print_hash(Gpt& model, const ddp::Mesh& mesh) {
  // The stages continue one FNV-1a hash in turn.
  std::uint64_t hash = 0xcbf2'9ce4'8422'2325;
  for (int stage = 0; stage < mesh.stages(); ++stage) {
    ddp::for_each_parameter(model, [&](const auto& parameter) {
      if (model.stage_of(parameter.name) != stage) return;
      for (const std::byte byte : std::as_bytes(parameter.value))
        hash = (hash ^ std::to_integer<std::uint64_t>(byte)) * 0x100'0000'01b3;
    });
    hash = mesh.pipeline().broadcast(hash, stage % mesh.pipeline().size());
  }
  hash = mesh.tensor().sum(hash);
  if (mesh.world().rank() == 0)
    std::cout << "weights hash " << std::hex << hash << std::dec << '\n';
}

void print_sample(Gpt& model, const common::Dataset& data, const Flags& flags,
                  const ddp::Mesh& mesh, const common::Evaluate& evaluate) {
  constexpr float temperature = 0.8F;
  std::mt19937_64 random{static_cast<std::uint64_t>(flags.seed)};
  std::vector<common::Token> text = data.held_out_window(0).inputs;
  const std::ptrdiff_t prompt = std::ssize(text);
  for (std::int64_t i = 0; i < flags.sample; ++i) {
    const auto length = static_cast<std::size_t>(std::min(model.sizes().context, std::ssize(text)));
    common::Token next = 0;
    evaluate(mesh.data().rank() == 0 ? 1 : 0, [&](ddp::Forward& pass) {
      const Eigen::ArrayXf scores = model.next_scores(std::span{text}.last(length), pass);
      if (!pass.is_last()) return;
      const Eigen::ArrayXf odds = ((scores - scores.maxCoeff()) / temperature).exp();
      next = std::discrete_distribution<common::Token>{odds.begin(), odds.end()}(random);
    });
    text.push_back(mesh.pipeline().max(next));
  }
  text.erase(text.begin(), text.begin() + prompt);
  if (mesh.world().rank() == 0) std::cout << '\n' << common::printable(data.decode(text)) << '\n';
}

}  // namespace gpt

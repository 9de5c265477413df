#include "examples/gpt/generate.hpp"

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <random>
#include <span>
#include <vector>

#include <Eigen/Core>

#include "examples/common/batch.hpp"
#include "examples/gpt/matrix.hpp"
#include "examples/gpt/model.hpp"

namespace gpt {

std::vector<common::Token> generate(Gpt& model, std::vector<common::Token> prompt,
                                    std::int64_t count, std::uint64_t seed) {
  constexpr float temperature = 0.8F;
  std::mt19937_64 random{seed};
  for (std::int64_t i = 0; i < count; ++i) {
    const std::int64_t length = std::min(model.sizes().context, std::ssize(prompt));
    const Matrix& logits =
        model.logits(std::span{prompt}.last(static_cast<std::size_t>(length)), length);
    const auto last = logits.row(length - 1).array();
    const Eigen::ArrayXf odds = ((last - last.maxCoeff()) / temperature).exp();
    prompt.push_back(std::discrete_distribution<common::Token>{odds.begin(), odds.end()}(random));
  }
  return {prompt.end() - count, prompt.end()};
}

}  // namespace gpt

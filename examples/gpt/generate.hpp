#pragma once

#include <cstdint>
#include <vector>

#include "examples/common/batch.hpp"
#include "examples/gpt/model.hpp"

namespace gpt {

/// Returns the `count` tokens that the model generates after `prompt`, which must not be empty.
std::vector<common::Token> generate(Gpt& model, std::vector<common::Token> prompt,
                                    std::int64_t count, std::uint64_t seed);

}  // namespace gpt

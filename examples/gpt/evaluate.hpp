#pragma once

#include <ddp/world/mesh.hpp>

#include "examples/common/dataset.hpp"
#include "examples/common/training.hpp"
#include "examples/gpt/flags.hpp"
#include "examples/gpt/model.hpp"

namespace gpt {

/// Collective. Prints a hash of the weights, which must exist. It does not depend on the stages.
void print_hash(Gpt& model, const ddp::Mesh& mesh);

/// Collective. Prints the tokens that the model writes after the first held-out window.
void print_sample(Gpt& model, const common::Dataset& data, const Flags& flags,
                  const ddp::Mesh& mesh, const common::Evaluate& evaluate);

}  // namespace gpt

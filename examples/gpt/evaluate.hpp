#pragma once

#include <ddp/world/mesh.hpp>

#include "examples/common/dataset.hpp"
#include "examples/gpt/flags.hpp"
#include "examples/gpt/model.hpp"

namespace gpt {

/// Prints the validation loss, the hash of the weights if the run is reproducible, and a sample.
/// Returns that loss. All ranks must call it.
double evaluate(Gpt& model, const common::Dataset& data, const Flags& flags, const ddp::Mesh& mesh);

}  // namespace gpt

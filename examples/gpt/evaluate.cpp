#include "examples/gpt/evaluate.hpp"

#include <cstddef>
#include <cstdint>
#include <iostream>
#include <span>

#include <ddp/model/for_each_parameter.hpp>

#include "examples/common/printable.hpp"
#include "examples/common/training.hpp"
#include "examples/gpt/generate.hpp"

namespace gpt {
namespace {

/// Returns the FNV-1a hash of the bytes of this rank's weights.
std::uint64_t hash_of(Gpt& model) {
  std::uint64_t hash = 0xcbf2'9ce4'8422'2325;
  ddp::for_each_parameter(model, [&](const auto& parameter) {
    for (const std::byte byte : std::as_bytes(parameter.value))
      hash = (hash ^ std::to_integer<std::uint64_t>(byte)) * 0x100'0000'01b3;
  });
  return hash;
}

}  // namespace

double evaluate(Gpt& model, const common::Dataset& data, const Flags& flags,
                const ddp::Mesh& mesh) {
  const double loss = common::report_validation_loss(
      common::held_out_loss(data, flags, mesh.data(), 1,
                            [&](const common::Batch& batch) { return model.loss(batch); }),
      mesh);
  if (mesh.data().rank() != 0) return loss;
  const bool prints = mesh.world().rank() == 0;
  if (flags.reproducible) {
    const std::uint64_t hash = mesh.tensor().sum(hash_of(model));
    if (prints) std::cout << "weights hash " << std::hex << hash << std::dec << '\n';
  }
  std::cout << std::flush;
  if (flags.sample == 0) return loss;
  const auto sample = generate(model, data.held_out_window(0).inputs, flags.sample,
                               static_cast<std::uint64_t>(flags.seed));
  if (prints) std::cout << '\n' << common::printable(data.decode(sample)) << '\n';
  return loss;
}

}  // namespace gpt

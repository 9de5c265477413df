/// Files of weights, for a model without a trainer. A trainer has the same calls as members.
#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "ddp/checkpoint/export_weights.hpp"
#include "ddp/checkpoint/format/section.hpp"
#include "ddp/checkpoint/format/weight_files.hpp"
#include "ddp/checkpoint/import_weights.hpp"
#include "ddp/checkpoint/state/scope.hpp"
#include "ddp/checkpoint/state/state_dict.hpp"
#include "ddp/device/memory.hpp"
#include "ddp/model/tensor.hpp"
#include "ddp/model/visitor.hpp"
#include "ddp/world/world.hpp"

namespace ddp {

/// What a safetensors file holds, or all the shards of a model.
struct WeightsInfo {
  struct Tensor {
    /// As the format spells it: `F32`, `BF16`, `I64`.
    std::string dtype;
    std::vector<std::int64_t> shape;
  };

  std::map<std::string, Tensor> tensors;
  std::map<std::string, std::string> metadata;
};

/// Reads only the headers, so that a model can be built to fit. It takes the paths of an import.
[[nodiscard]] inline WeightsInfo inspect_weights(const std::string& path) {
  const detail::WeightFiles files{path};
  WeightsInfo info{{}, files.metadata()};
  for (const auto& [name, tensor] : files.tensors())
    info.tensors[tensor.stored->name] = {tensor.stored->dtype, tensor.stored->shape};
  return info;
}

namespace detail {

inline StateDict state_of_lone_model(ModelRef model, World& world) {
  return {.world = &world,
          .gpu_of = [](const void* /*address*/,
                       bool is_on_gpu) { return is_on_gpu ? 0 : MemorySpace::host; },
          .emit = [model](const Scope& scope) { scope.in(Section::model).emit_model(model); }};
}

}  // namespace detail

/// Writes a model's values and buffers as one safetensors file, which appears whole or not at all.
template <Model M>
void export_weights(const M& model, const std::string& file, const ExportOptions& options = {}) {
  World alone = detail::make_world({}, {});
  auto& visited = const_cast<M&>(model);  // NOLINT(*-const-cast): an export only reads.
  detail::export_state(detail::state_of_lone_model(detail::ModelRef{visited}, alone), file,
                       options);
}

/// Reads a model's values and buffers by name, converting between floating-point types. `path` is a
/// safetensors file, an index of shards, or a model's folder. If the weights do not fit, it throws
/// and changes nothing.
template <Model M>
ImportReport import_weights(M& model, const std::string& path, const ImportOptions& options = {}) {
  World alone = detail::make_world({}, {});
  return detail::import_state(detail::state_of_lone_model(detail::ModelRef{model}, alone), path,
                              options);
}

}  // namespace ddp

/// Safetensors files of weights, for a model without a trainer. A trainer has the same calls.
#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "ddp/checkpoint/state_dict.hpp"
#include "ddp/detail/annotations.hpp"
#include "ddp/model/tensor.hpp"
#include "ddp/model/visitor.hpp"

namespace ddp {

/// The options of `export_weights`.
struct ExportOptions {
  /// The prefix goes before every name, as in `"transformer."`.
  std::string prefix{};
  /// It goes into the file's header. `format` defaults to `pt`, which `transformers` requires.
  std::map<std::string, std::string> metadata{};
};

/// The options of `import_weights`. In a pattern, `*` stands for any text, dots included. Patterns
/// match the file's names without the prefix, and one that matches nothing is an error.
struct ImportOptions {
  /// Renames the file's tensors that match the pattern `from`.
  struct Rename {
    std::string from;
    /// Each `*` gets the text of the corresponding one in `from`.
    std::string to;
  };

  /// Only tensors whose names start with the prefix are read, and it is removed from their names.
  std::string prefix{};
  /// Whether the model may have tensors that the file lacks. They keep their values.
  bool allow_missing = false;
  /// Whether the file may have tensors that the model lacks.
  bool allow_unused = false;
  /// These rules turn the file's names into the model's. The first that matches applies.
  std::vector<Rename> rename{};
  /// Patterns for the file's matrices that the model holds transposed.
  std::vector<std::string> transpose{};
  /// Patterns for tensors that are not imported, and that the file or the model may lack. A pattern
  /// that matches no name in the file is matched with the renamed names.
  std::vector<std::string> skip{};
};

/// The tensors that `import_weights` did not import.
struct ImportReport {
  /// The model's tensors that `allow_missing` let pass, each with the prefix before its name.
  std::vector<std::string> missing;
  /// The file's tensors that `allow_unused` let pass.
  std::vector<std::string> unused;
  /// The file's tensors that `skip` left out.
  std::vector<std::string> skipped{};
};

/// Describes the tensors in a safetensors file, or in all the shards of a model.
struct WeightsInfo {
  /// Describes one tensor of the file.
  struct Tensor {
    /// The type, as the format spells it: `F32`, `BF16`, `I64`.
    std::string dtype;
    std::vector<std::int64_t> shape;
  };

  std::map<std::string, Tensor> tensors;
  std::map<std::string, std::string> metadata;
};

/// Reads only the headers, so that a model can be built to fit. `path` is as for `import_weights`.
[[nodiscard]] DDP_DECL WeightsInfo inspect_weights(const std::string& path);

namespace detail {

/// Collective. These do the work of `export_weights` and `import_weights`.
DDP_DECL void export_state(StateDict state, const std::string& path, const ExportOptions& options);
DDP_DECL ImportReport import_state(StateDict state, const std::string& path,
                                   const ImportOptions& options);

}  // namespace detail

/// Writes a model's values and buffers as one safetensors file, which appears whole or not at all.
template <Model M>
void export_weights(const M& model, const std::string& file, const ExportOptions& options = {}) {
  auto& visited = const_cast<M&>(model);  // NOLINT(*-const-cast): an export only reads.
  detail::with_state_of(detail::ModelRef{visited}, [&](const detail::StateDict& state) {
    detail::export_state(state, file, options);
  });
}

/// Reads a model's values and buffers by name, converting between floating-point types. `path` is a
/// safetensors file, an index of shards, or a model's folder. If the weights do not fit, it throws
/// and changes nothing.
template <Model M>
ImportReport import_weights(M& model, const std::string& path, const ImportOptions& options = {}) {
  ImportReport report;
  detail::with_state_of(detail::ModelRef{model}, [&](const detail::StateDict& state) {
    report = detail::import_state(state, path, options);
  });
  return report;
}

}  // namespace ddp

#if !defined(DDP_SEPARATE_COMPILATION)
#include "ddp/checkpoint/impl/export_weights.ipp"
#include "ddp/checkpoint/impl/import_weights.ipp"
#endif

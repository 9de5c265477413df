/// A model's folder, as `save_pretrained` writes it and `from_pretrained` reads it.
#pragma once

#include <filesystem>
#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "examples/llama/config.hpp"

namespace llama {

/// This metadata key marks the weights that this program has exported.
inline constexpr const char* export_mark = "exported_by";

struct ModelFolder {
  /// Reads the configuration and the headers of the weights. Throws, naming the file, if they are
  /// not a Llama's. Weights in another format are an error, so that they are not left out
  /// unnoticed.
  static ModelFolder open(const std::filesystem::path& path);

  /// The path is empty if the model does not come from a folder.
  std::filesystem::path path{};
  Config config{};
  bool has_weights = false;
  bool has_tokenizer = false;
  /// Old files hold the rotary frequencies, which follow from the configuration.
  std::vector<std::string> derived_tensors{};
  std::map<std::string, std::string> metadata{};
  /// These bytes are sampled from all over the files, to distinguish two models of the same size.
  std::string sample_of_weights{};
};

/// Creates the folder for an export, and throws before training starts if the export would fail. It
/// rejects a folder whose model or `config.json` is not from an earlier export.
void prepare_export(const ModelFolder& source, const std::filesystem::path& target);

/// Writes the configuration and the source's tokenizer, which are all of an export but its weights.
void export_settings(const ModelFolder& source, const std::filesystem::path& target,
                     std::string_view dtype);

}  // namespace llama

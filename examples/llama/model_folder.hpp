/// A model's folder, as `save_pretrained` writes it and `from_pretrained` reads it.
#pragma once

#include <filesystem>
#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "examples/llama/config.hpp"

namespace llama {

/// A key in the metadata of the weights that this program exports.
inline constexpr const char* export_mark = "exported_by";

struct ModelFolder {
  /// Reads the configuration and the headers of the weights. Throws, naming the file, if they are
  /// not a Llama's. Weights in another format are an error, so that they are not left out
  /// unnoticed.
  static ModelFolder open(const std::filesystem::path& path);

  /// Empty for a model that comes from no folder.
  std::filesystem::path path{};
  Config config{};
  bool has_weights = false;
  bool has_tokenizer = false;
  /// Old files hold the rotary frequencies, which follow from the configuration.
  std::vector<std::string> derived_tensors{};
  std::map<std::string, std::string> metadata{};
  /// Bytes from all over the files, which tell two models of one size apart.
  std::string sample_of_weights{};
};

/// Creates the folder of an export, and throws now what would otherwise stop it after training. It
/// refuses a folder whose model or `config.json` is not an earlier export.
void prepare_export(const ModelFolder& source, const std::filesystem::path& target);

/// Writes all of an export but its weights: the configuration, and the source's tokenizer.
void export_settings(const ModelFolder& source, const std::filesystem::path& target,
                     std::string_view dtype);

}  // namespace llama

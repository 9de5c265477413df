#include "examples/llama/model_folder.hpp"

#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <cstdint>
#include <exception>
#include <filesystem>
#include <fstream>
#include <iterator>
#include <set>
#include <stdexcept>
#include <string>
#include <string_view>
#include <system_error>

#include <ddp/checkpoint/weights.hpp>

#include "examples/common/printable.hpp"

namespace llama {
namespace {

namespace fs = std::filesystem;

[[noreturn]] void refuse(const std::string& action, const fs::path& path, std::string_view reason) {
  throw std::runtime_error{"cannot " + action + " " + common::quoted_on_one_line(path.string()) +
                           ": " + common::on_one_line(reason)};
}

std::string last_error() { return std::generic_category().message(errno); }

std::string read_file(const fs::path& file, std::uintmax_t limit) {
  std::error_code error;
  const std::uintmax_t size = fs::file_size(file, error);
  if (error) refuse("read", file, error.message());
  if (size > limit) refuse("read", file, "it is over " + std::to_string(limit) + " bytes");
  std::ifstream stream{file, std::ios::binary};
  if (!stream) refuse("read", file, last_error());
  return {std::istreambuf_iterator<char>{stream}, {}};
}

/// Replaces the file atomically with a rename. If the file is a link, for example into Hugging
/// Face's cache, its target stays unchanged.
void replace_file(const fs::path& file, const std::string& bytes) {
  const fs::path draft = fs::path{file} += ".part";
  if (!(std::ofstream{draft, std::ios::binary} << bytes << std::flush))
    refuse("write", draft, last_error());
  fs::rename(draft, file);
}

Config read_config(const fs::path& file) {
  const std::string json = read_file(file, 1U << 20U);
  try {
    return Config::parse(json);
  } catch (const std::exception& error) {
    refuse("use", file, error.what());
  }
}

bool is_tokenizer_file(const std::string& name) {
  constexpr std::array starts{"tokenizer",      "special_tokens_map.", "added_tokens.",
                              "chat_template.", "vocab.json",          "merges.txt"};
  return std::ranges::any_of(starts, [&](const char* start) { return name.starts_with(start); });
}

/// The partial files of an interrupted download also count as weights.
bool looks_like_weights(const std::string& name) {
  constexpr std::array starts{"model.", "model-", "pytorch_model", "adapter_model"};
  constexpr std::array ends{".safetensors", ".pth",     ".pt",        ".gguf",
                            ".h5",          ".msgpack", ".incomplete"};
  return !name.ends_with(".py") && !name.ends_with(".md") &&
         (std::ranges::any_of(starts, [&](const char* start) { return name.starts_with(start); }) ||
          std::ranges::any_of(ends, [&](const char* end) { return name.ends_with(end); }));
}

/// Returns the sorted names in a folder, or no names if the folder does not exist.
std::set<std::string> names_in(const fs::path& folder) {
  std::set<std::string> names;
  if (!fs::is_directory(folder)) return names;
  for (const fs::directory_entry& entry : fs::directory_iterator{folder})
    names.insert(entry.path().filename());
  return names;
}

std::string sample_of(const fs::path& file) {
  constexpr std::streamoff pieces = 256;
  std::ifstream stream{file, std::ios::binary};
  const auto size = static_cast<std::streamoff>(fs::file_size(file));
  std::string sample;
  for (std::streamoff i = 1; i < pieces; ++i) {
    std::array<char, 16> piece{};
    stream.seekg(size / pieces * i);
    stream.read(piece.data(), piece.size());
    sample.append(piece.data(), piece.size());
  }
  return sample;
}

/// The import would also reject weights that do not fit the configuration, but its error could not
/// name the setting.
void require_fit(const ModelFolder& folder, const ddp::WeightsInfo& weights) {
  const Config& config = folder.config;
  const auto has = [&](std::int64_t layer, const char* name) {
    return weights.tensors.contains("model.layers." + std::to_string(layer) + "." + name);
  };
  const auto require = [&](bool fits, const std::string& key) {
    if (!fits)
      refuse("start from", folder.path, "its weights do not fit '" + key + "' in config.json");
  };
  require(has(0, "mlp.up_proj.weight"), "architectures");
  require(has(config.layers - 1, "mlp.up_proj.weight") && !has(config.layers, "mlp.up_proj.weight"),
          "num_hidden_layers");
  require(has(0, "self_attn.q_proj.bias") == config.has_attention_bias, "attention_bias");
  require(has(0, "mlp.up_proj.bias") == config.has_mlp_bias, "mlp_bias");
  require(config.is_head_tied || weights.tensors.contains("lm_head.weight"), "tie_word_embeddings");
}

}  // namespace

ModelFolder ModelFolder::open(const fs::path& path) {
  if (!fs::is_directory(path)) {
    refuse("start from", path,
           fs::exists(path) ? "name the folder that holds config.json"
                            : "there is no such folder; 'hf download NAME --local-dir FOLDER' "
                              "fetches a model from Hugging Face");
  }
  ModelFolder folder{path, read_config(path / "config.json")};
  std::set<std::string> names = names_in(path);
  folder.has_weights =
      names.contains("model.safetensors") || names.contains("model.safetensors.index.json");
  folder.has_tokenizer = std::ranges::any_of(names, is_tokenizer_file);
  if (!folder.has_weights) {
    names.merge(names_in(path / ".cache/huggingface/download"));
    const auto other = std::ranges::find_if(names, looks_like_weights);
    if (other == names.end()) return folder;
    refuse("start from", path,
           "it has " + *other + ", but neither model.safetensors nor model.safetensors.index.json");
  }

  const ddp::WeightsInfo weights = ddp::inspect_weights(path);
  require_fit(folder, weights);
  folder.metadata = weights.metadata;
  for (const std::string& name : names) {
    if (name.starts_with("model") && name.ends_with(".safetensors"))
      folder.sample_of_weights += sample_of(path / name);
  }
  for (const auto& [name, tensor] : weights.tensors) {
    if (name.ends_with("rotary_emb.inv_freq")) folder.derived_tensors.push_back(name);
  }
  return folder;
}

void prepare_export(const ModelFolder& source, const fs::path& target) {
  std::error_code error;
  fs::create_directories(target, error);
  if (error) refuse("make the folder", target, error.message());
  if (::access(target.c_str(), W_OK | X_OK) != 0) refuse("export to", target, last_error());
  if (!source.path.empty() && fs::equivalent(source.path, target))
    refuse("export to", target, "that would overwrite the model of --init");
  const std::set<std::string> names = names_in(target);
  if (names.contains("model.safetensors") &&
      ddp::inspect_weights(target).metadata.contains(export_mark))
    return;
  for (const std::string& name : names) {
    if (name == "config.json" || looks_like_weights(name))
      refuse("export to", target,
             "its " + name + " is not from an earlier export; name a new folder");
  }
}

void export_settings(const ModelFolder& source, const fs::path& target, std::string_view dtype) {
  replace_file(target / "config.json", source.config.json_for(dtype));
  for (const std::string& name : names_in(source.path)) {
    const fs::path file = source.path / name;
    if (fs::is_regular_file(file) && (is_tokenizer_file(name) || name == "generation_config.json"))
      replace_file(target / name, read_file(file, 1U << 30U));
  }
}

}  // namespace llama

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

/// A rename replaces the file whole. It also leaves alone what a link of that name points to, such
/// as a file in Hugging Face's cache.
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

bool looks_like_weights(const std::string& name) {
  constexpr std::array ends{".safetensors", ".pth", ".pt", ".gguf", ".h5", ".msgpack", ".onnx"};
  return name.starts_with("pytorch_model") || name.starts_with("adapter_model") ||
         std::ranges::any_of(ends, [&](const char* end) { return name.ends_with(end); });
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
  std::string other_weights;
  for (const fs::directory_entry& entry : fs::directory_iterator{path}) {
    const std::string name = entry.path().filename();
    folder.has_weights |= name == "model.safetensors" || name == "model.safetensors.index.json";
    folder.has_tokenizer |= is_tokenizer_file(name);
    if (looks_like_weights(name)) other_weights = name;
  }
  if (!folder.has_weights && !other_weights.empty()) {
    refuse("start from", path,
           "it has " + other_weights +
               ", but neither model.safetensors nor model.safetensors.index.json");
  }
  if (!folder.has_weights) return folder;

  const ddp::WeightsInfo weights = ddp::inspect_weights(path);
  folder.metadata = weights.metadata;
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
  for (const char* name : {"model.safetensors", "config.json"}) {
    if (fs::is_directory(target / name)) refuse("export to", target / name, "it is a folder");
  }
  if (fs::exists(target / "ddp-checkpoint.json")) refuse("export to", target, "it is a checkpoint");
}

void export_settings(const ModelFolder& source, const fs::path& target, std::string_view dtype) {
  replace_file(target / "config.json", source.config.json_for(dtype));
  if (source.path.empty()) return;
  for (const fs::directory_entry& entry : fs::directory_iterator{source.path}) {
    const std::string name = entry.path().filename();
    if (entry.is_regular_file() && (is_tokenizer_file(name) || name == "generation_config.json"))
      replace_file(target / name, read_file(entry.path(), 1U << 30U));
  }
}

}  // namespace llama

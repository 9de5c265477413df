#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace llama {

/// Holds the settings of a Hugging Face `config.json` that affect what the model computes.
struct Config {
  /// Reads the format of `transformers` 4 or 5. Throws, naming the setting, if a setting is unknown
  /// or asks for something that the model does not implement.
  static Config parse(const std::string& json);

  /// Returns the configuration of a small model, for a run without `--init`.
  static Config small(std::int64_t vocabulary, std::int64_t context);

  [[nodiscard]] double parameters() const;

  /// Describes the settings that cannot be inferred from the tensors' shapes.
  [[nodiscard]] std::string describe_hidden_settings() const;

  /// Returns the original JSON, updated for weights of a type such as `"bfloat16"`.
  [[nodiscard]] std::string json_for(std::string_view dtype) const;

  std::int64_t vocabulary = 0;
  std::int64_t width = 0;
  std::int64_t mlp_width = 0;
  std::int64_t layers = 0;
  std::int64_t heads = 0;
  /// Each key and value head serves `heads / key_heads` query heads.
  std::int64_t key_heads = 0;
  std::int64_t head_width = 0;
  std::int64_t max_context = 0;
  double norm_epsilon = 0;
  double initial_deviation = 0;
  bool is_head_tied = false;
  bool has_attention_bias = false;
  bool has_mlp_bias = false;
  /// Looking this token up gives its embedding no gradient.
  std::optional<std::int64_t> padding_token{};
  /// Each pair of a head's elements rotates by one of these angles from one position to the next.
  std::vector<double> frequencies{};
  std::string json{};
};

}  // namespace llama

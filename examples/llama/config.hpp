#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace llama {

/// All that a Hugging Face `config.json` says about the model's mathematics.
struct Config {
  /// Reads the form of `transformers` 4 or 5. Throws, naming the setting, if the model would have
  /// to compute something that it cannot, or if the setting is unknown.
  static Config parse(const std::string& json);

  /// A small model, for a run without `--init`.
  static Config small(std::int64_t vocabulary, std::int64_t context);

  [[nodiscard]] double parameters() const;

  /// Describes the settings that no tensor's shape shows.
  [[nodiscard]] std::string describe_hidden_settings() const;

  /// The original settings, for weights of a type such as `"bfloat16"`.
  [[nodiscard]] std::string json_for(std::string_view dtype) const;

  std::int64_t vocabulary = 0;
  std::int64_t width = 0;
  std::int64_t mlp_width = 0;
  std::int64_t layers = 0;
  std::int64_t heads = 0;
  /// Each key and value serves `heads / key_heads` queries.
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
  /// The angle by which each pair of a head's elements turns from one position to the next.
  std::vector<double> frequencies{};
  std::string json{};
};

}  // namespace llama

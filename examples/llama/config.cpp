#include "examples/llama/config.hpp"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdint>
#include <initializer_list>
#include <nlohmann/json.hpp>
#include <numbers>
#include <stdexcept>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "examples/common/printable.hpp"

namespace llama {
namespace {

using Json = nlohmann::ordered_json;

constexpr std::int64_t largest_size = 1 << 24;

/// These keys concern generation, outputs, other tasks or the file itself, and never affect the
/// loss.
bool is_irrelevant(std::string_view key) {
  constexpr auto keys = std::to_array<std::string_view>({"add_cross_attention",
                                                         "attn_implementation",
                                                         "bad_words_ids",
                                                         "begin_suppress_tokens",
                                                         "cache_implementation",
                                                         "finetuning_task",
                                                         "problem_type",
                                                         "suppress_tokens",
                                                         "task_specific_params",
                                                         "chunk_size_feed_forward",
                                                         "diversity_penalty",
                                                         "do_sample",
                                                         "dtype",
                                                         "early_stopping",
                                                         "encoder_no_repeat_ngram_size",
                                                         "gradient_checkpointing",
                                                         "id2label",
                                                         "is_decoder",
                                                         "is_llama_config",
                                                         "label2id",
                                                         "length_penalty",
                                                         "max_length",
                                                         "max_sequence_length",
                                                         "min_length",
                                                         "no_repeat_ngram_size",
                                                         "num_beam_groups",
                                                         "num_beams",
                                                         "num_return_sequences",
                                                         "pretraining_tp",
                                                         "remove_invalid_values",
                                                         "repetition_penalty",
                                                         "temperature",
                                                         "tf_legacy_loss",
                                                         "tokenizer_class",
                                                         "top_k",
                                                         "top_p",
                                                         "torch_dtype",
                                                         "torchscript",
                                                         "transformers.js_config",
                                                         "typical_p",
                                                         "use_bfloat16",
                                                         "use_cache"});
  const auto starts_with = [&](std::string_view start) { return key.starts_with(start); };
  return std::ranges::find(keys, key) != keys.end() || key.ends_with("_token_id") ||
         key.ends_with("_version") ||
         std::ranges::any_of(std::array{"_", "output_", "return_dict", "unsloth_"}, starts_with);
}

/// A JSON object whose members are taken out as they are read, so that none can be overlooked. A
/// member that is null counts as absent.
class Settings {
 public:
  Settings(Json object, std::string prefix)
      : left_(std::move(object)), prefix_{std::move(prefix)} {}

  Json take(const std::string& key, const Json& fallback = nullptr) {
    const Json value = left_.value(key, Json{});
    left_.erase(key);
    return value.is_null() ? fallback : value;
  }

  std::int64_t integer(const std::string& key, const Json& fallback, std::int64_t lowest = 1,
                       std::int64_t highest = largest_size) {
    const Json value = take(key, fallback);
    if (value.is_number_integer() && value >= lowest && value <= highest) return value;
    refuse(key, value,
           "a whole number from " + std::to_string(lowest) + " to " + std::to_string(highest));
  }

  double positive(const std::string& key, const Json& fallback = nullptr) {
    const Json value = take(key, fallback);
    if (value.is_number() && value > 0) return value;
    refuse(key, value, "a positive number");
  }

  bool boolean(const std::string& key) { return one_of(key, {false, true}); }

  /// The first choice is the default.
  Json one_of(const std::string& key, const std::vector<Json>& choices) {
    Json value = take(key, choices.front());
    if (std::find(choices.begin(), choices.end(), value) != choices.end()) return value;
    std::string needed;
    for (const Json& choice : choices) needed += (needed.empty() ? "" : " or ") + choice.dump();
    refuse(key, value, needed);
  }

  /// Requires `key` to be absent or equal to `value`, the only value that the model implements.
  void only(const std::string& key, const Json& value) { one_of(key, std::vector<Json>(1, value)); }

  void require_all_read() const {
    for (const auto& [key, value] : left_.items()) {
      if (value.is_null() || is_irrelevant(key)) continue;
      throw std::runtime_error{"this model does not implement the setting " +
                               common::quoted_on_one_line(prefix_ + key) +
                               "; delete it if it has no effect on training"};
    }
  }

  [[noreturn]] void refuse(const std::string& key, const Json& value,
                           const std::string& needed) const {
    throw std::runtime_error{"'" + prefix_ + key + "' is " +
                             common::on_one_line(value.dump().substr(0, 200)) +
                             ", but this model needs " + needed};
  }

 private:
  Json left_;
  std::string prefix_;
};

/// Llama 3 lowers the rotary frequencies whose wavelength exceeds its original context, keeps the
/// high frequencies, and interpolates between the two.
void scale_as_llama3(std::vector<double>& frequencies, Settings& rope, std::int64_t max_context) {
  const double factor = rope.positive("factor");
  const double low = rope.positive("low_freq_factor");
  const double high = rope.positive("high_freq_factor");
  const double context = rope.positive("original_max_position_embeddings", max_context);
  if (high <= low) rope.refuse("high_freq_factor", high, "more than 'low_freq_factor'");
  for (double& frequency : frequencies) {
    const double waves = context * frequency / (2 * std::numbers::pi);
    frequency = std::lerp(frequency / factor, frequency,
                          std::clamp((waves - low) / (high - low), 0.0, 1.0));
  }
}

/// Version 4 of `transformers` has `rope_theta` and `rope_scaling`. Version 5 has both in
/// `rope_parameters`.
std::vector<double> read_frequencies(Settings& settings, const Config& config) {
  const Json old_form = settings.take("rope_scaling");
  const Json new_form = settings.take("rope_parameters");
  const std::string key = old_form.is_null() ? "rope_parameters" : "rope_scaling";
  const Json& given = old_form.is_null() ? new_form : old_form;
  if (!given.is_null() && !given.is_object()) settings.refuse(key, given, "an object");
  if (!new_form.is_null() && new_form != given)
    settings.refuse(key, given, "either that or 'rope_parameters'");
  Settings rope{given.is_null() ? Json::object() : given, key + "."};

  const Json outer_theta = settings.take("rope_theta");
  const double theta = rope.positive("rope_theta", outer_theta.is_null() ? Json(1e4) : outer_theta);
  if (!outer_theta.is_null() && outer_theta != theta)
    settings.refuse("rope_theta", outer_theta, "the same as in '" + key + "'");
  std::vector<double> frequencies;
  for (std::int64_t i = 0; i < config.head_width; i += 2)
    frequencies.push_back(
        std::pow(theta, -static_cast<double>(i) / static_cast<double>(config.head_width)));

  const Json type = rope.one_of(given.contains("rope_type") ? "rope_type" : "type",
                                {"default", "linear", "llama3"});
  rope.only("type", type);
  rope.only("partial_rotary_factor", 1);
  if (type == "llama3") scale_as_llama3(frequencies, rope, config.max_context);
  const double factor = type == "linear" ? rope.positive("factor") : 1;
  for (double& frequency : frequencies) frequency /= factor;
  rope.require_all_read();
  return frequencies;
}

Json parse_object(const std::string& json) {
  const auto limit_depth = [](int depth, Json::parse_event_t /*event*/, Json& /*value*/) {
    if (depth > 64) throw std::runtime_error{"its JSON nests over 64 levels deep"};
    return true;
  };
  Json object = Json::parse(json, limit_depth);
  if (!object.is_object()) throw std::runtime_error{"it holds no JSON object"};
  return object;
}

}  // namespace

/// The defaults are those of `transformers.LlamaConfig`.
Config Config::parse(const std::string& json) {
  Settings settings{parse_object(json), ""};
  settings.only("model_type", "llama");
  settings.only("architectures", Json::array({"LlamaForCausalLM"}));
  settings.one_of("hidden_act", {"silu", "swish"});
  settings.only("attention_dropout", 0);
  settings.only("partial_rotary_factor", 1);
  settings.only("is_causal", true);
  for (const char* key : {"rope_interleaved", "is_encoder_decoder", "tie_encoder_decoder"})
    settings.only(key, false);
  settings.only("pruned_heads", Json::object());

  Config config{.json = json};
  config.vocabulary = settings.integer("vocab_size", 32'000);
  config.width = settings.integer("hidden_size", 4096);
  config.mlp_width = settings.integer("intermediate_size", 11'008);
  config.layers = settings.integer("num_hidden_layers", 32, 1, 1024);
  config.heads = settings.integer("num_attention_heads", 32, 1, 4096);
  config.key_heads = settings.integer("num_key_value_heads", config.heads);
  if (config.heads % config.key_heads != 0)
    settings.refuse("num_key_value_heads", config.key_heads, "a divisor of 'num_attention_heads'");
  if (config.width % config.heads != 0)
    settings.refuse("hidden_size", config.width, "a multiple of 'num_attention_heads'");
  config.head_width = settings.integer("head_dim", config.width / config.heads, 2, 4096);
  if (config.head_width % 2 != 0) settings.refuse("head_dim", config.head_width, "an even number");
  config.max_context = settings.integer("max_position_embeddings", 2048, 1, 1 << 30);
  config.norm_epsilon = settings.positive("rms_norm_eps", 1e-6);
  config.initial_deviation = settings.positive("initializer_range", 0.02);
  config.is_head_tied = settings.boolean("tie_word_embeddings");
  config.has_attention_bias = settings.boolean("attention_bias");
  config.has_mlp_bias = settings.boolean("mlp_bias");
  if (const Json padding = settings.take("pad_token_id"); !padding.is_null()) {
    // As in Python, a negative number counts from the end.
    const std::int64_t token =
        settings.integer("pad_token_id", padding, -config.vocabulary, config.vocabulary - 1);
    config.padding_token = token < 0 ? token + config.vocabulary : token;
  }
  config.frequencies = read_frequencies(settings, config);
  settings.require_all_read();
  return config;
}

Config Config::small(std::int64_t vocabulary, std::int64_t context) {
  return parse(Json{
      {"architectures", {"LlamaForCausalLM"}},
      {"model_type", "llama"},
      {"vocab_size", vocabulary},
      {"hidden_size", 128},
      {"intermediate_size", 384},
      {"num_hidden_layers", 4},
      {"num_attention_heads", 4},
      {"num_key_value_heads", 2},
      {"max_position_embeddings", context},
      {"tie_word_embeddings",
       true}}.dump());
}

double Config::parameters() const {
  const std::int64_t attention = 2 * (heads + key_heads) * head_width;
  const std::int64_t biases =
      (has_attention_bias ? (heads + 2 * key_heads) * head_width + width : 0) +
      (has_mlp_bias ? 2 * mlp_width + width : 0);
  const std::int64_t layer = (attention + 3 * mlp_width + 2) * width + biases;
  return static_cast<double>(layers * layer + ((is_head_tied ? 1 : 2) * vocabulary + 1) * width);
}

std::string Config::describe_hidden_settings() const {
  const std::vector<float> rounded(frequencies.begin(), frequencies.end());
  return Json::array({heads, key_heads, norm_epsilon, padding_token.value_or(-1), rounded}).dump();
}

std::string Config::json_for(std::string_view dtype) const {
  Json settings = Json::parse(json);
  settings["model_type"] = "llama";
  // Version 5 renamed the key, and early releases of version 4 know only the old one.
  if (settings.contains("dtype")) settings["dtype"] = dtype;
  if (settings.contains("torch_dtype") || !settings.contains("dtype"))
    settings["torch_dtype"] = dtype;
  return settings.dump(2) + "\n";
}

}  // namespace llama

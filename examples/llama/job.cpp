#include "examples/llama/job.hpp"

#include <cstdint>
#include <memory>
#include <string>
#include <type_traits>
#include <utility>
#include <vector>

#include <ddp/data/seed.hpp>

#include "examples/common/corpus.hpp"
#include "examples/common/program.hpp"
#include "examples/common/token_files.hpp"

namespace llama {
namespace {

std::int64_t hash_of(const auto& numbers) {
  std::uint64_t hash = 0;
  for (const auto number : numbers)
    hash = ddp::derive_seed(hash, static_cast<std::make_unsigned_t<decltype(number)>>(number));
  return static_cast<std::int64_t>(hash);
}

/// A text's tokens are its distinct bytes, which mean nothing to a model with other tokens.
void require_fit(const common::Corpus& text, const std::string& alphabet,
                 const ModelFolder& model) {
  const auto known = model.metadata.find("alphabet");
  if (model.has_tokenizer) {
    throw common::UsageError{
        "the model of --init has a tokenizer, so give it --tokens; "
        "examples/llama/make_tokens.py makes them from a text"};
  }
  if (known != model.metadata.end() && known->second != alphabet)
    throw common::UsageError{"the weights of --init were trained on a text with other bytes"};
  if (text.vocabulary() > model.config.vocabulary) {
    throw common::UsageError{"the 'vocab_size' of --init is " +
                             std::to_string(model.config.vocabulary) + ", too few for " +
                             text.describe()};
  }
}

}  // namespace

Job::Job(Flags given) : flags{std::move(given)} {
  ModelFolder& model = flags.init;
  std::string alphabet;
  if (flags.tokens.empty()) {
    auto text = std::make_unique<common::Corpus>(flags.data, flags.context);
    if (model.path.empty()) model.config = Config::small(text->vocabulary(), flags.context);
    alphabet = text->alphabet();
    require_fit(*text, alphabet, model);
    metadata["alphabet"] = alphabet;
    data = std::move(text);
  } else {
    data = std::make_unique<common::TokenFiles>(flags.tokens, flags.held_out,
                                                flags.token_options(model.config.vocabulary));
  }

  if (flags.tensor > model.config.key_heads) {
    throw common::UsageError{
        "--tensor can be at most the model's 'num_key_value_heads', which is " +
        std::to_string(model.config.key_heads)};
  }

  const std::int64_t samples = data->training_samples();
  const common::Batch some =
      data->training_batch(std::vector{std::int64_t{0}, samples / 2, samples - 1});
  fixed_settings = {{"context", flags.context},
                    {"hash_of_config", hash_of(model.config.describe_hidden_settings())},
                    {"hash_of_init_weights", hash_of(model.sample_of_weights)},
                    {"hash_of_alphabet", hash_of(alphabet)},
                    {"hash_of_training_tokens", hash_of(some.inputs)}};
  if (!flags.export_to.empty()) prepare_export(model, flags.export_to);
}

}  // namespace llama

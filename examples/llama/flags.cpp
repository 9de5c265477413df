#include "examples/llama/flags.hpp"

#include <algorithm>
#include <cstdint>
#include <optional>
#include <string>

#include "examples/common/command_line.hpp"

namespace llama {

std::optional<Flags> parse_flags(common::Arguments arguments) {
  Flags flags;
  flags.steps = 200;
  flags.batch = 8;
  flags.context = 256;
  flags.lr = 1e-4;
  flags.evaluate = 0;
  std::string init;

  CLI::App app{
      "Trains a Llama in libtorch, on CPUs or GPUs. The last tenth of the data is held out."};
  common::add_path(app, "--init", "FOLDER", init,
                   "a Hugging Face model to start from; with only a config.json, its weights are "
                   "random; by default, a small random model");
  common::add_path(app, "--export", "FOLDER", flags.export_to,
                   "where to write the final model for from_pretrained");
  common::add_choice(app, "--device", flags.device, devices, "what to train on");
  app.add_flag("--autocast", flags.autocast,
               "keeps the weights in fp32, and multiplies in the type of --precision");
  common::add_integer(app, "--threads", flags.threads, 0, 4096,
                      "of each rank; 0 divides the cores among the ranks");
  app.add_flag("--recompute", flags.recompute,
               "saves memory by computing each layer's activations again in the backward pass");
  common::add_training_flags(app, flags);
  app.add_flag("--sequence-parallel", flags.sequence_parallel,
               "also splits the activations between the layers, by position")
      ->needs("--tensor");
  app.get_option("--ranks")->description(
      "processes to train on; on cuda, those of --tensor by default");
  if (!common::parse(app, arguments)) return std::nullopt;

  if (flags.autocast && flags.precision == 0)
    throw common::UsageError{"--autocast needs --precision bf16 or fp16"};
  if (flags.is_on_cuda() && app.count("--ranks") == 0) flags.ranks = flags.tensor;
  if (init.empty() && !flags.tokens.empty()) throw common::UsageError{"--tokens requires --init"};
  if (init.empty()) return flags;

  flags.init = ModelFolder::open(init);
  const std::int64_t longest = flags.init.config.max_context;
  if (app.count("--context") == 0) flags.context = std::min(flags.context, longest);
  if (flags.context > longest) {
    throw common::UsageError{
        "the 'max_position_embeddings' of --init allow a --context of at most " +
        std::to_string(longest)};
  }
  return flags;
}

}  // namespace llama

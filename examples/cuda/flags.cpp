#include "examples/cuda/flags.hpp"

#include <optional>

#include "examples/common/command_line.hpp"

namespace mlp {

/// The limits keep every array below the 2^31 elements that the kernels index.
std::optional<Flags> parse_flags(common::Arguments arguments) {
  using common::add_integer;
  Flags flags;
  CLI::App app{
      "Trains an embedding and an MLP on the bytes of a text, on GPUs. The last tenth is held "
      "out."};
  common::add_path(app, "--data", "FILE", flags.data,
                   "a text of up to 1 GiB; by default the project's");
  add_integer(app, "--ranks", flags.ranks, 1, 256, "GPUs to train on");
  add_integer(app, "--steps", flags.steps, 1, 1'000'000'000, "updates to make");
  add_integer(app, "--seed", flags.seed, 0, 1'000'000'000, "decides the weights and the batches");
  add_integer(app, "--batch", flags.batch, 1, 65'536, "predictions in a step, over all ranks");
  common::add_real(app, "--lr", flags.lr, 0, 10, "the peak learning rate");
  add_integer(app, "--context", flags.sizes.context, 1, 64, "tokens that a prediction sees");
  add_integer(app, "--embedding", flags.sizes.embedding, 1, 256, "numbers for a token");
  add_integer(app, "--hidden", flags.sizes.hidden, 1, 16'384, "units in the hidden layer");
  if (!common::parse(app, arguments)) return std::nullopt;
  return flags;
}

}  // namespace mlp

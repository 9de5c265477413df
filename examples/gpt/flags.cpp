#include "examples/gpt/flags.hpp"

#include <unistd.h>

#include <algorithm>
#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>

#include <ddp/checkpoint/weights.hpp>

#include "examples/common/command_line.hpp"
#include "examples/common/printable.hpp"
#include "examples/gpt/pretrained.hpp"

namespace gpt {
namespace {

void add_flags(CLI::App& app, Flags& flags) {
  using common::add_integer;
  using common::add_path;
  common::add_training_flags(app, flags);
  add_integer(app, "--vocabulary", flags.sizes.vocabulary, 1, 1 << 24,
              "distinct tokens that the token files may have")
      ->needs("--tokens");
  add_integer(app, "--layers", flags.sizes.layers, 1, 1024, "transformer blocks");
  add_integer(app, "--heads", flags.sizes.heads, 1, 1024, "attention heads in a block");
  add_integer(app, "--width", flags.sizes.width, 1, 65'536,
              "numbers for a token; a multiple of the heads");
  add_integer(app, "--sample", flags.sample, 0, 1'000'000,
              "tokens to write at the end; with --tokens, none");
  add_path(app, "--init", "FILE", flags.init,
           "safetensors weights to start from, such as GPT-2's; they set the sizes");
  add_path(app, "--export", "FILE", flags.export_to,
           "where to write the final weights as safetensors");
  app.add_flag("--reproducible", flags.reproducible,
               "gives the same bits on any number of ranks, and prints their hash; micro-batches "
               "then have 3 sequences by default");
  app.add_flag("--noise-scale", flags.noise_scale, "estimates the critical batch, in tokens");
  add_integer(app, "--max-batch", flags.max_batch, 0, 1'000'000,
              "grows the batch toward the critical one, up to this; 0 is never");
  app.add_flag("--tune-buckets", flags.tune_buckets, "fits the buckets to the model and the link");
}

void require_coherent(const Flags& flags) {
  if (flags.stages > 1 && (flags.noise_scale || flags.max_batch > 0))
    throw common::UsageError{
        "a pipeline cannot estimate the noise for --noise-scale or --max-batch"};
  if (flags.max_batch > 0 && flags.max_batch < flags.batch)
    throw common::UsageError{"--max-batch cannot be below --batch"};
  if (flags.max_batch > 0 && flags.reproducible)
    throw common::UsageError{
        "--max-batch follows an estimate that depends on the ranks, so it cannot be "
        "--reproducible"};
}

/// Throws before training starts if the export at the end would fail.
void require_exportable(const Flags& flags) {
  namespace fs = std::filesystem;
  const fs::path file = fs::absolute(flags.export_to);
  const auto refuse = [&](const std::string& reason) {
    throw common::UsageError{"cannot export to " + common::quoted_on_one_line(flags.export_to) +
                             ": " + reason};
  };
  if (!file.has_filename() || (fs::exists(file) && !fs::is_regular_file(file)))
    refuse("name a file, not a folder");
  fs::path folder = file.parent_path();
  while (!fs::exists(folder)) folder = folder.parent_path();
  if (!fs::is_directory(folder) || ::access(folder.c_str(), W_OK | X_OK) != 0)
    refuse("its folder cannot be written");
  try {
    if (fs::exists(file) && fs::file_size(file) > 0) static_cast<void>(ddp::inspect_weights(file));
  } catch (const ddp::Error&) {
    refuse("it holds something other than weights");
  }
}

void adopt_sizes_of_init(const CLI::App& app, Flags& flags) {
  const Sizes found = Pretrained{flags.init}.sizes;
  const auto adopt = [&](const std::string& flag, std::int64_t& size, std::int64_t in_file) {
    if (app.count(flag) > 0 && size != in_file)
      throw common::UsageError{"the weights of --init have " + flag + " " +
                               std::to_string(in_file)};
    size = in_file;
  };
  adopt("--vocabulary", flags.sizes.vocabulary, found.vocabulary);
  adopt("--layers", flags.sizes.layers, found.layers);
  adopt("--width", flags.sizes.width, found.width);
  if (found.heads > 0) {
    adopt("--heads", flags.sizes.heads, found.heads);
  } else if (app.count("--heads") == 0) {
    flags.sizes.heads = std::max<std::int64_t>(1, found.width / 64);  // GPT-2's heads are 64 wide.
  }
  if (app.count("--context") == 0) flags.context = std::min(flags.context, found.context);
  if (flags.context > found.context)
    throw common::UsageError{"the weights of --init allow a --context of at most " +
                             std::to_string(found.context)};
  flags.sizes.context = found.context;
}

}  // namespace

std::optional<Flags> parse_flags(common::Arguments arguments) {
  Flags flags;
  CLI::App app{
      "Trains a GPT on the bytes of a text or on token files, across processes. The last tenth is "
      "held out."};
  add_flags(app, flags);
  if (!common::parse(app, arguments)) return std::nullopt;
  require_coherent(flags);
  if (!flags.export_to.empty()) require_exportable(flags);
  if (!flags.tokens.empty() && app.count("--sample") == 0) flags.sample = 0;
  if (flags.reproducible && flags.micro_batch == 0) flags.micro_batch = 3;
  flags.sizes.context = flags.context;
  if (!flags.init.empty()) adopt_sizes_of_init(app, flags);
  if (flags.tensor > flags.sizes.heads)
    throw common::UsageError{"--tensor can be at most --heads, which is " +
                             std::to_string(flags.sizes.heads)};
  if (flags.sizes.width % flags.sizes.heads != 0) {
    throw common::UsageError{"--width (" + std::to_string(flags.sizes.width) +
                             ") must be a multiple of --heads (" +
                             std::to_string(flags.sizes.heads) + ")"};
  }
  return flags;
}

}  // namespace gpt

#include "examples/gpt/flags.hpp"

#include <sched.h>

#include <algorithm>
#include <array>
#include <limits>
#include <optional>
#include <string>
#include <string_view>

namespace gpt {
namespace {

constexpr std::array<std::string_view, 3> precisions{"fp32", "bf16", "fp16"};
constexpr std::array<std::string_view, 4> shardings{"replicated", "zero1", "zero2", "zero3"};

auto table_for(Flags& flags) {
  using common::Integer;
  constexpr std::int64_t any = std::numeric_limits<std::int64_t>::max();
  return std::to_array<common::Flag>({
      {"--data", "FILE", "a text file of up to 1 GiB", common::TextFile{&flags.data}},
      {"--ranks", "N", "processes to train on", Integer{&flags.ranks, 1, 256}},
      {"--steps", "N", "updates to make", Integer{&flags.steps, 1, 1'000'000'000}},
      {"--seed", "N", "decides the weights, the batches and the sample",
       Integer{&flags.seed, 0, any}},
      {"--batch", "N", "sequences in a step, over all ranks", Integer{&flags.batch, 1, 1'000'000}},
      {"--lr", "X", "the peak learning rate", common::Number<double>{&flags.lr, 0, 10}},
      {"--precision", "P", "of the weights and gradients: fp32, bf16 or fp16",
       common::Choice{&flags.precision, precisions}},
      {"--sharding", "S", "replicated, zero1, zero2 or zero3",
       common::Choice{&flags.sharding, shardings}},
      {"--context", "N", "tokens in a sequence", Integer{&flags.sizes.context, 1, 65'536}},
      {"--layers", "N", "transformer blocks", Integer{&flags.sizes.layers, 1, 1024}},
      {"--heads", "N", "attention heads in a block", Integer{&flags.sizes.heads, 1, 1024}},
      {"--width", "N", "numbers for a token; a multiple of the heads",
       Integer{&flags.sizes.width, 1, 65'536}},
      {"--sample", "N", "bytes of text to write at the end", Integer{&flags.sample, 0, 1'000'000}},
  });
}

}  // namespace

std::int64_t default_ranks() {
  cpu_set_t allowed{};
  const bool known = ::sched_getaffinity(0, sizeof allowed, &allowed) == 0;
  return known ? std::clamp(CPU_COUNT(&allowed), 1, 4) : 4;  // Unknown only past 1,024 cores.
}

std::optional<Flags> parse_flags(common::Arguments arguments) {
  constexpr std::string_view summary =
      "Trains a GPT on the bytes of a text, across processes. The last tenth is held out.";
  Flags flags;
  if (!common::parse(arguments, table_for(flags), summary)) return std::nullopt;
  if (flags.sizes.width % flags.sizes.heads != 0) {
    throw common::UsageError{"--width (" + std::to_string(flags.sizes.width) +
                             ") must be a multiple of --heads (" +
                             std::to_string(flags.sizes.heads) + ")"};
  }
  return flags;
}

}  // namespace gpt

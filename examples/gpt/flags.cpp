#include "examples/gpt/flags.hpp"

#include <sched.h>

#include <algorithm>
#include <array>
#include <charconv>
#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <iomanip>
#include <limits>
#include <span>
#include <sstream>
#include <string>
#include <string_view>
#include <system_error>
#include <variant>

#include "examples/gpt/printable.hpp"

namespace gpt {
namespace {

template <class T>
struct Number {
  T* value;
  T lowest;
  T highest;
};

struct Flag {
  std::string_view name;
  std::string_view placeholder;
  std::string_view meaning;
  std::variant<std::filesystem::path*, Number<std::int64_t>, Number<double>> target;
};

auto table_for(Flags& flags) {
  using Integer = Number<std::int64_t>;
  constexpr std::int64_t any = std::numeric_limits<std::int64_t>::max();
  return std::to_array<Flag>({
      {"--data", "FILE", "a text file of up to 1 GiB", &flags.data},
      {"--ranks", "N", "processes to train on", Integer{&flags.ranks, 1, 256}},
      {"--steps", "N", "updates to make", Integer{&flags.steps, 1, 1'000'000'000}},
      {"--seed", "N", "decides the weights, the batches and the sample",
       Integer{&flags.seed, 0, any}},
      {"--batch", "N", "sequences in a step, over all ranks", Integer{&flags.batch, 1, 1'000'000}},
      {"--lr", "X", "the peak learning rate", Number<double>{&flags.lr, 0, 10}},
      {"--context", "N", "tokens in a sequence", Integer{&flags.sizes.context, 1, 65'536}},
      {"--layers", "N", "transformer blocks", Integer{&flags.sizes.layers, 1, 1024}},
      {"--heads", "N", "attention heads in a block", Integer{&flags.sizes.heads, 1, 1024}},
      {"--width", "N", "numbers for a token; a multiple of the heads",
       Integer{&flags.sizes.width, 1, 65'536}},
      {"--sample", "N", "bytes of text to write at the end", Integer{&flags.sample, 0, 1'000'000}},
  });
}

void assign(std::string_view name, std::filesystem::path* path, std::string_view text) {
  if (text.empty()) throw UsageError{std::string{name} + " needs a file name"};
  *path = text;
}

template <class T>
void assign(std::string_view name, const Number<T>& number, std::string_view text) {
  const char* start = text.data();
  const char* end = start + text.size();
  const auto [stop, error] = std::from_chars(start, end, *number.value);
  if (error == std::errc{} && stop == end && *number.value >= number.lowest &&
      *number.value <= number.highest) {
    return;
  }
  std::ostringstream message;
  message << name << " needs a " << (std::numeric_limits<T>::is_integer ? "whole " : "")
          << "number from " << number.lowest << " to " << number.highest << ", not "
          << quoted_on_one_line(text);
  throw UsageError{message.str()};
}

void print_default(std::ostream& out, const std::filesystem::path* /*path*/) {
  out << "this project's docs and headers";
}

template <class T>
void print_default(std::ostream& out, const Number<T>& number) {
  out << *number.value;
}

}  // namespace

std::int64_t default_ranks() {
  cpu_set_t allowed{};
  const bool known = ::sched_getaffinity(0, sizeof allowed, &allowed) == 0;
  return known ? std::clamp(CPU_COUNT(&allowed), 1, 4) : 4;  // Unknown only past 1,024 cores.
}

Flags parse_flags(std::span<const std::string_view> arguments) {
  Flags flags;
  const auto table = table_for(flags);
  for (std::size_t i = 0; i < arguments.size(); ++i) {
    const std::string_view argument = arguments[i];
    if (argument == "--help" || argument == "-h") return {.help = true};

    const std::string_view name = argument.substr(0, argument.find('='));
    const auto* flag = std::ranges::find(table, name, &Flag::name);
    if (flag == table.end()) {
      throw UsageError{"unknown flag " + quoted_on_one_line(name) + "; see --help"};
    }
    const bool is_joined = name.size() < argument.size();
    if (!is_joined && ++i == arguments.size())
      throw UsageError{std::string{name} + " needs a value"};
    const std::string_view text = is_joined ? argument.substr(name.size() + 1) : arguments[i];
    std::visit([&](const auto& target) { assign(name, target, text); }, flag->target);
  }
  if (flags.sizes.width % flags.sizes.heads != 0) {
    throw UsageError{"--width (" + std::to_string(flags.sizes.width) +
                     ") must be a multiple of --heads (" + std::to_string(flags.sizes.heads) + ")"};
  }
  return flags;
}

std::string help_text() {
  std::ostringstream out;
  out << "Trains a GPT on the bytes of a text, across processes. The last tenth is held out.\n\n";
  Flags defaults;
  for (const Flag& flag : table_for(defaults)) {
    out << "  " << std::left << std::setw(14)
        << std::string{flag.name} + " " + std::string{flag.placeholder} << flag.meaning << " [";
    std::visit([&](const auto& target) { print_default(out, target); }, flag.target);
    out << "]\n";
  }
  out << "  --help        shows this text\n";
  return out.str();
}

}  // namespace gpt

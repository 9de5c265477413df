#include "tests/fuzz/parsers.hpp"

#include <sys/mman.h>
#include <unistd.h>

#include <cstddef>
#include <cstdint>
#include <cstdlib>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "ddp/checkpoint/format/manifest.hpp"
#include "ddp/checkpoint/format/safetensors.hpp"
#include "ddp/checkpoint/format/tensor_file.hpp"
#include "ddp/data/token_file.hpp"
#include "ddp/detail/posix/file_descriptor.hpp"
#include "ddp/error.hpp"

namespace test {
namespace {

void abort_unless(bool holds) {
  if (!holds) std::abort();
}

/// What `open(path)` makes of a file in memory that holds `bytes`, unless it refuses.
template <class Parsed>
std::optional<Parsed> open_as(std::string_view bytes) {
  const ddp::detail::FileDescriptor file{::memfd_create("fuzz", 0), "create a file"};
  abort_unless(::write(file.number(), bytes.data(), bytes.size()) == std::ssize(bytes));
  try {
    return Parsed{"/proc/self/fd/" + std::to_string(file.number())};
  } catch (const ddp::Error&) {
    return std::nullopt;
  }
}

}  // namespace

bool fuzz_safetensors(std::string_view bytes) {
  const auto file = open_as<ddp::detail::TensorFile>(bytes);
  if (!file) return false;
  abort_unless(file->crc_shares(0, 1).size() ==
               file->table().tensors().size());  // It reads every tensor.
  const std::string json = file->table().json();
  abort_unless(ddp::detail::TensorTable::parse(json).json() == json);
  return true;
}

bool fuzz_manifest(std::string_view bytes) {
  std::string json;
  try {
    json = ddp::detail::Manifest::parse(bytes).json();
  } catch (const ddp::Error&) {
    return false;
  }
  abort_unless(ddp::detail::Manifest::parse(json).json() == json);
  return true;
}

bool fuzz_token_file(std::string_view bytes) {
  const auto file = open_as<ddp::detail::TokenFile>(bytes);
  if (!file) return false;
  const auto layout = ddp::detail::parse_token_file(std::as_bytes(std::span{bytes}));
  abort_unless(layout.offset + file->size() * layout.token_bytes == std::ssize(bytes));
  std::vector<std::int32_t> tokens(static_cast<std::size_t>(file->size()));
  file->read(0, tokens, std::int64_t{1} << 32U);
  return true;
}

}  // namespace test

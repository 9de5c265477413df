// The entry for libFuzzer. tools/fuzz builds it, and names a parser in the environment.
#include <cstddef>
#include <cstdint>
#include <cstdlib>
#include <map>
#include <string_view>

#include "tests/fuzz/parsers.hpp"

// NOLINTNEXTLINE(readability-identifier-naming): libFuzzer sets this name.
extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* bytes, std::size_t size) {
  static const auto parse = [] {
    const std::map<std::string_view, bool (*)(std::string_view)> targets{
        {"safetensors", test::fuzz_safetensors},
        {"manifest", test::fuzz_manifest},
        {"token_file", test::fuzz_token_file},
        {"wire", test::fuzz_wire}};
    const char* name = std::getenv("DDP_FUZZ_TARGET");  // NOLINT(concurrency-mt-unsafe)
    return targets.at(name != nullptr ? name : "");
  }();
  parse({reinterpret_cast<const char*>(bytes), size});
  return 0;
}

#include "ddp/data/token_dataset.hpp"

#include <array>
#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include <doctest/doctest.h>

#include "ddp/data/sampler.hpp"
#include "ddp/detail/posix/file.hpp"

#include "tests/support/checks.hpp"
#include "tests/support/files.hpp"
#include "tests/support/ranks.hpp"

namespace {

using test::check_mentions;
using test::error_of;
using Ids = std::vector<std::int64_t>;
using Tokens = std::vector<std::int32_t>;

std::string bare(const std::vector<std::uint16_t>& tokens) { return test::bytes_of(tokens); }

std::string llm_c_header(std::int32_t magic, std::int32_t version, std::int32_t tokens) {
  std::vector<std::int32_t> words{magic, version, tokens};
  words.resize(256);
  return test::bytes_of(words);
}

TEST_CASE("shards of every format are one sequence, in the order of their numbers") {
  const test::Scratch scratch;
  const std::string folder = scratch / "狐 [a]/";
  test::write_file(folder + "train_9.bin", bare({0, 1, 65'535}));
  test::write_file(folder + "train_10.bin", llm_c_header(2024'05'20, 1, 2) + bare({3, 4}));
  test::write_file(folder + "train_11.bin", llm_c_header(2024'05'20, 1, 0));
  test::write_file(folder + "train_100.bin",
                   llm_c_header(2024'08'01, 7, 2) + test::bytes_of(Tokens{128'000, 6}));
  test::write_file(folder + "val[1].bin", bare({7, 8}));

  const ddp::TokenDataset data{folder + "train_*.bin", {.length = 3}};
  CHECK(data.tokens() == 7);
  CHECK(data.samples() == 2);
  const ddp::TokenBatch batch = data.batch(Ids{1, 0});
  CHECK(batch.length == 3);
  CHECK(batch.inputs == Tokens{3, 4, 128'000, 0, 1, 65'535});
  CHECK(batch.targets == Tokens{4, 128'000, 6, 1, 65'535, 3});
  CHECK(data.batch({}).inputs.empty());

  const ddp::TokenDataset listed{{folder + "val[1].bin", folder + "train_9.bin"},
                                 {.length = 2, .stride = 1}};
  CHECK(listed.samples() == 3);
  CHECK(listed.batch(Ids{1}).inputs == Tokens{8, 0});
}

/// A file as `numpy.save` writes it.
std::string npy(const std::string& descr, const std::string& shape, const std::string& elements,
                const std::string& is_fortran = "False") {
  std::string dict =
      "{'descr': '" + descr + "', 'fortran_order': " + is_fortran + ", 'shape': " + shape + ", }";
  dict.resize(117, ' ');
  return std::string{"\x93NUMPY\1\0v\0", 10} + dict + "\n" + elements;
}

Tokens all_tokens(const std::string& pattern) {
  const ddp::TokenDataset data{pattern, {.length = 1}};
  Tokens tokens(static_cast<std::size_t>(data.tokens()));
  data.read(0, tokens);
  return tokens;
}

TEST_CASE("NumPy's own files are read row after row, in each version of the format") {
  CHECK(all_tokens("tests/reference/tokens_*.npy") ==
        Tokens{1, 2, 3, 4, 5, 128'000, 7, 65'535, 9, 2'147'483'647});
}

TEST_CASE("a .npy file may hold any type of integer, in either byte order") {
  const test::Scratch scratch;
  for (const char* type : {"i1", "u1", "i2", "u2", "i4", "u4", "i8", "u8"}) {
    const std::string zeros(static_cast<std::size_t>(type[1] - '1'), '\0');
    std::string two = "\5" + zeros;
    two += "\177" + zeros;
    test::write_file(scratch / "a.npy", npy(std::string{"<"} + type, "(2,)", two));
    test::write_file(scratch / "b.npy", npy(std::string{">"} + type, "()", zeros + "\6"));
    test::write_file(scratch / "c.npy", npy(std::string{"|"} + type, "(0, 4)", ""));
    CAPTURE(type);
    CHECK(all_tokens(scratch / "*.npy") == Tokens{5, 127, 6});
  }
}

TEST_CASE("tokens beyond 2 and 4 GiB of a sparse file are read") {
  const test::Scratch scratch;
  const auto file = ddp::detail::File::for_writing(scratch / "sparse.bin");
  const std::array<std::uint16_t, 2> pair{11, 12};
  const Ids starts{(std::int64_t{1} << 30U) + 3, (std::int64_t{1} << 32U) + 7};
  for (const std::int64_t start : starts) file.write(2 * start, std::as_bytes(std::span{pair}));
  const ddp::TokenDataset data{scratch / "sparse.bin", {.length = 1}};
  CHECK(data.samples() == starts.back() + 1);
  CHECK(data.batch(starts).inputs == Tokens{11, 11});
  CHECK(data.batch(starts).targets == Tokens{12, 12});
}

TEST_CASE("100 tokens serve 8 ranks that would like 4 x 16 each") {
  const test::Scratch scratch;
  test::write_file(scratch / "few.bin", bare(std::vector<std::uint16_t>(100)));
  const ddp::TokenDataset data{scratch / "few.bin", {.length = 16}};
  test::on_threads(8, [&](ddp::World& world) {
    ddp::Sampler sampler{world, {.samples = data.samples(), .global_batch = 32}};
    CHECK(world.sum(data.batch(sampler.next()).targets.size()) == 96);
  });
  check_mentions(error_of([&] { ddp::TokenDataset{scratch / "few.bin", {.length = 100}}; }),
                 {"needs 101 tokens", "there are 100", "few.bin"});
}

TEST_CASE("a bad file is refused by name") {
  const test::Scratch scratch;
  const auto error_for = [&](const std::string& bytes) {
    test::write_file(scratch / "bad.bin", bytes);
    std::string error = error_of([&] {
      static_cast<void>(
          ddp::TokenDataset{scratch / "bad.bin", {.length = 1, .vocabulary = 50}}.batch(Ids{0}));
    });
    check_mentions(error, {"bad.bin"});
    return error;
  };
  check_mentions(error_for(""), {"is empty"});
  check_mentions(error_for(std::string(298, 'a') + "\r\n"), {"it is a text"});
  check_mentions(error_for("odd"), {"not whole 16-bit tokens"});
  check_mentions(error_for(bare({49, 50})), {"token 1 of", "is 50", "only 50"});
  check_mentions(error_for(llm_c_header(2024'05'20, 1, 3) + bare({1, 2})),
                 {"promises 3 tokens", "it has 1028"});
  check_mentions(error_for(llm_c_header(2024'05'20, 1, 3).substr(0, 100)), {"promises 3 tokens"});
  check_mentions(error_for(llm_c_header(2024'05'20, 2, 0)), {"version 2"});
  check_mentions(error_for(llm_c_header(2024'03'26, 3, 0)), {"format 20240326"});
  check_mentions(error_for("\x93NUMPY and so on"), {"version 32 of the .npy"});
  check_mentions(error_for(npy("<f4", "(1,)", "abcd")), {"'<f4', but tokens are integers"});
  check_mentions(error_for(npy("|O", "(1,)", "abcd")), {"'|O'"});
  check_mentions(error_for(npy("<i2", "(2,)", bare({1, 65'436}))), {"token 1 of", "is -100"});
  check_mentions(error_for(npy("<u8", "(2,)", test::bytes_of(Ids{1, 1LL << 32U}))),
                 {"is 4294967296"});
  check_mentions(error_for(npy("<u2", "(3,)", bare({1, 2}))), {"does not fit the 4 bytes"});
  check_mentions(error_for(npy("<u2", "(4611686018427387904, 4)", "")), {"does not fit"});
  check_mentions(error_for(npy("<u2", "(2, x)", bare({1, 2}))), {"no valid shape"});
  check_mentions(error_for(npy("|u1", "(2, 2)", "abcd", "True")), {"Fortran order"});
  check_mentions(error_for(npy("<u2", "(2,)", "").substr(0, 50)), {"cut short"});
  check_mentions(error_for(std::string{"PK\3\4\x2d\0\0\0\0\0\0\0", 12}), {"zip archive"});
  check_mentions(error_of([&] { ddp::TokenDataset{scratch / "absent", {.length = 1}}; }),
                 {"absent", "No such file"});
  check_mentions(error_of([&] { ddp::TokenDataset{scratch / "*.txt", {.length = 1}}; }),
                 {"no file matches", "*.txt"});
  check_mentions(error_of([&] { ddp::TokenDataset{scratch.path(), {.length = 1}}; }),
                 {"Is a directory"});
}

TEST_CASE("bad requests are refused") {
  const test::Scratch scratch;
  test::write_file(scratch / "three.bin", bare({1, 2, 3}));
  check_mentions(error_of([&] { ddp::TokenDataset{scratch / "three.bin", {}}; }),
                 {"'length' must be at least 1"});
  const ddp::TokenDataset data{scratch / "three.bin", {.length = 1}};
  check_mentions(error_of([&] { static_cast<void>(data.batch(Ids{2})); }), {"no sample 2 among 2"});
  Tokens two(2);
  check_mentions(error_of([&] { data.read(2, two); }), {"there are 3"});
}

TEST_CASE("the width of bare tokens is never guessed where it may be 32 bits") {
  const test::Scratch scratch;
  const std::string file = scratch / "wide.bin";
  const auto first_two = [&](const ddp::TokenDatasetOptions& options) {
    Tokens tokens(2);
    ddp::TokenDataset{file, options}.read(0, tokens);
    return tokens;
  };
  test::write_file(file, test::bytes_of(Tokens{128'000, 791}));
  check_mentions(error_of([&] { first_two({.length = 1, .vocabulary = 128'256}); }),
                 {"too large for 16 bits", "'token_bytes'"});
  CHECK(first_two({.length = 1, .vocabulary = 128'256, .token_bytes = 4}) == Tokens{128'000, 791});
  CHECK(first_two({.length = 1, .vocabulary = 128'256, .token_bytes = 2}) == Tokens{62'464, 1});
  check_mentions(error_of([&] { first_two({.length = 1, .token_bytes = 3}); }),
                 {"1, 2, 4 or 8, not 3"});
  test::write_file(file, test::bytes_of(Tokens(100, 791)));
  check_mentions(error_of([&] { first_two({.length = 1, .vocabulary = 50'257}); }),
                 {"looks like 32-bit tokens"});
}

}  // namespace

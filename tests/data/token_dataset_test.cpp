#include "ddp/data/token_dataset.hpp"

#include <array>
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
  check_mentions(error_for("odd"), {"not whole 16-bit tokens"});
  check_mentions(error_for(bare({49, 50})), {"token 1 of", "is 50", "only 50"});
  check_mentions(error_for(llm_c_header(2024'05'20, 1, 3) + bare({1, 2})),
                 {"promises 3 tokens", "it has 1028"});
  check_mentions(error_for(llm_c_header(2024'05'20, 1, 3).substr(0, 100)), {"promises 3 tokens"});
  check_mentions(error_for(llm_c_header(2024'05'20, 2, 0)), {"version 2"});
  check_mentions(error_for(llm_c_header(2024'03'26, 3, 0)), {"format 20240326"});
  check_mentions(error_for("\x93NUMPY and so on"), {".npy"});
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

}  // namespace

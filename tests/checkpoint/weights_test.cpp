#include <array>
#include <cstddef>
#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include <doctest/doctest.h>

#include "ddp/ddp.hpp"

#include "tests/support/checks.hpp"
#include "tests/support/column_major.hpp"
#include "tests/support/files.hpp"
#include "tests/support/noise.hpp"
#include "tests/support/ranks.hpp"

namespace {

using test::check_mentions;
using test::error_of;

/// Written by the safetensors library; see tests/reference/generate.py.
constexpr const char* from_python = "tests/reference/weights.safetensors";

struct Net {
  std::vector<float> w = std::vector<float>(6), dw = w;
  ddp::Parameter<double> b{{3}};
  std::array<float, 4> table{}, dtable{};
  ddp::Parameter<float> gain{{1}};
  std::array<bool, 3> mask{};
  std::int64_t count = 0;

  void visit_parameters(auto&& visit) {
    visit("w", test::ColumnMajor<float>{w.data(), 2, 3}, test::ColumnMajor<float>{dw.data(), 2, 3});
    visit("b", b);
    visit("table", table, dtable);
    visit("gain", gain);
    visit("mask", ddp::buffer(mask));
    visit("count", ddp::buffer(count));
    visit("head", table, dtable);
  }
};

template <class T>
std::vector<double> rounded_noise(int stream, std::size_t count) {
  std::vector<double> values;
  for (const T x : test::noise<T>(stream, count)) values.push_back(x);
  return values;
}

TEST_CASE("a file from Python is imported by name, in the model's types and order") {
  Net net;
  const ddp::ImportReport report = ddp::import_weights(net, from_python, {.prefix = "net."});
  CHECK(report.missing.size() + report.unused.size() == 0);
  CHECK(test::by_rows(net.w, 2) == test::noise(1, 6));
  CHECK(test::same_bits(net.b.value(), rounded_noise<ddp::bfloat16>(2, 3)));
  CHECK(std::vector<double>(net.table.begin(), net.table.end()) ==
        rounded_noise<ddp::float16>(3, 4));
  CHECK(net.gain.value()[0] == test::noise(4, 1)[0]);
  CHECK(net.mask == std::array{true, false, true});
  CHECK(net.count == (std::int64_t{1} << 40U) + 1);

  const ddp::WeightsInfo info = ddp::inspect_weights(from_python);
  CHECK(info.metadata.at("note") == "a \"b\"\n");
  CHECK(info.tensors.at("other.狐").dtype == "F8_E4M3");
  CHECK(info.tensors.at("net.b").shape == std::vector<std::int64_t>{1, 3});
}

TEST_CASE("an export has the bytes that Python wrote, and a tied tensor once") {
  const test::Scratch scratch;
  Net net;
  ddp::import_weights(net, from_python, {.prefix = "net."});
  const std::string file = scratch / "new/net.safetensors";
  ddp::export_weights(net, file, {.prefix = "net.", .metadata = {{"by", "\"me\""}}});
  for (const char* name : {"net.w", "net.mask", "net.count"}) {
    CHECK(test::stored_bytes(file, name) == test::stored_bytes(from_python, name));
  }
  const ddp::WeightsInfo info = ddp::inspect_weights(file);
  CHECK(info.tensors.contains("net.table"));
  CHECK(!info.tensors.contains("net.head"));
  CHECK(info.metadata == std::map<std::string, std::string>{{"by", "\"me\""}, {"format", "pt"}});
  check_mentions(error_of([&] { ddp::export_weights(net, scratch / "new"); }),
                 {"not a regular file"});
}

struct Pair {
  ddp::Parameter<float> w;
  std::string other_name;
  ddp::Parameter<float> other{{1}};

  void visit_parameters(auto&& visit) {
    visit("w", w);
    visit(other_name, other);
  }
};

TEST_CASE("an import that does not fit changes nothing, unless it is told what to allow") {
  const auto error_for = [](Pair pair) {
    const std::string error =
        error_of([&] { ddp::import_weights(pair, from_python, {.prefix = "net."}); });
    CHECK(pair.w.value()[0] == 0);
    return error;
  };
  const ddp::Parameter<float> fitting{{2, 3}};
  check_mentions(error_for({ddp::Parameter<float>{{3, 2}}, "gain"}),
                 {from_python, "'net.w' is F32 [2, 3] there, but F32 [3, 2]"});
  check_mentions(error_for({fitting, "count"}), {"'net.count' is I64 [] there"});
  check_mentions(error_for({fitting, "new"}), {"no tensor 'net.new'"});
  check_mentions(error_for({fitting, "gain"}), {"'net.b', which the model lacks"});

  Pair pair{fitting, "new"};
  const ddp::ImportReport report = ddp::import_weights(
      pair, from_python, {.prefix = "net.", .allow_missing = true, .allow_unused = true});
  CHECK(report.missing == std::vector<std::string>{"net.new"});
  CHECK(report.unused.size() == 5);
  CHECK(test::same_bits(pair.w.value(), test::noise(1, 6)));
}

TEST_CASE("ranks that import different files get an error, and keep their values") {
  const test::Scratch scratch;
  test::on_threads(2, [&](ddp::World& world) {
    Pair pair{ddp::Parameter<float>{{3}}, "gain"};
    pair.w.value()[2] = static_cast<float>(world.rank() + 1);
    const std::string file = scratch / std::to_string(world.rank());
    ddp::export_weights(pair, file);

    ddp::Trainer trainer{pair, world};
    check_mentions(error_of([&] { trainer.import_weights(file); }), {"'w' with the checksum"});
    CHECK(pair.w.value()[2] == 1);
    trainer.import_weights(scratch / "1");
    CHECK(pair.w.value()[2] == 2);
  });
}

}  // namespace

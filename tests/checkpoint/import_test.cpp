// Imports from folders and shards, and under other names and layouts.
#include <cstdint>
#include <filesystem>
#include <list>
#include <string>
#include <utility>
#include <vector>

#include <doctest/doctest.h>

#include "ddp/ddp.hpp"
#include "ddp/detail/name_pattern.hpp"

#include "tests/support/checks.hpp"
#include "tests/support/column_major.hpp"
#include "tests/support/files.hpp"
#include "tests/support/inline_model.hpp"
#include "tests/support/ranks.hpp"
#include "tests/support/tensors.hpp"

namespace {

using Floats = std::vector<float>;
using test::check_mentions;
using test::error_of;

struct Named {
  Named& add(const std::string& name, const ddp::Shape& shape, float first = 0, float step = 0) {
    for (float& x : tensors.emplace_back(name, shape).second.value())
      x = std::exchange(first, first + step);
    return *this;
  }

  [[nodiscard]] Floats values() const {
    Floats all;
    for (const auto& [name, tensor] : tensors)
      all.insert(all.end(), tensor.value().begin(), tensor.value().end());
    return all;
  }

  void visit_parameters(auto&& visit) {
    for (auto& [name, tensor] : tensors) visit(name, tensor);
  }

  std::list<std::pair<std::string, ddp::Parameter<float>>> tensors;
};

TEST_CASE("a folder, its index and its single file are each a source of weights") {
  const test::Scratch scratch;
  ddp::export_weights(Named{}.add("a", {2}, 1, 1), scratch / "one.safetensors");
  ddp::export_weights(Named{}.add("b", {1}, 3), scratch / "two.safetensors");
  const std::string index = scratch / "model.safetensors.index.json";
  const auto write_index = [&](const std::string& map) {
    test::write_file(
        index,
        "\xef\xbb\xbf{\"metadata\": {\"total_size\": 12},\r\n\"weight_map\": {" + map + "}}\r\n");
  };
  const auto values_from = [](const std::string& path) {
    Named model;
    ddp::import_weights(model.add("a", {2}).add("b", {1}), path);
    return model.values();
  };
  const auto error_from = [&](const std::string& path) {
    return error_of([&] { values_from(path); });
  };

  check_mentions(error_from(scratch.path()), {"has neither model.safetensors nor"});
  write_index(R"("a": "one.safetensors", "b": "two.safetensors")");
  CHECK(values_from(index) == Floats{1, 2, 3});
  CHECK(values_from(scratch / "") == Floats{1, 2, 3});
  CHECK(ddp::inspect_weights(scratch.path()).tensors.size() == 2);

  write_index(R"("a": "one.safetensors", "b": "two.safetensors", "c": "lost.safetensors")");
  check_mentions(error_from(scratch.path()), {"lost.safetensors", "No such file"});
  write_index(R"("a": "one.safetensors", "b": "one.safetensors")");
  check_mentions(error_from(index), {"'one.safetensors' lacks the tensor 'b'"});
  std::filesystem::copy(scratch / "one.safetensors", scratch / "again.safetensors");
  write_index(R"("a": "one.safetensors", "b": "again.safetensors")");
  check_mentions(error_from(index), {"'a' is in both"});
  write_index(R"("a": "../one.safetensors")");
  check_mentions(error_from(index), {"is not a file beside it"});
  test::write_file(scratch / "config.json", R"({"model_type": "llama"})");
  check_mentions(error_from(scratch / "config.json"), {"no 'weight_map'"});

  ddp::export_weights(Named{}.add("a", {2}, 7).add("b", {1}, 8), scratch / "model.safetensors");
  CHECK(values_from(scratch.path()) == Floats{7, 7, 8});
}

TEST_CASE("a file of another kind is named for what it is") {
  const test::Scratch scratch;
  const auto error_for = [&](const std::string& bytes) {
    test::write_file(scratch / "model.safetensors", bytes);
    return error_of([&] { static_cast<void>(ddp::inspect_weights(scratch.path())); });
  };
  check_mentions(error_for("PK\3\4 and so on"), {"zip archive", "torch.save"});
  check_mentions(error_for("version https://git-lfs.github.com/spec/v1\n"), {"git lfs pull"});
}

TEST_CASE("a pattern's stars span dots, and carry their text into a new name") {
  const auto renamed = [](const char* from, const char* to, const char* name) -> std::string {
    const auto wildcards = ddp::detail::match_pattern(from, name);
    return wildcards ? ddp::detail::fill_pattern(to, *wildcards) : "no match";
  };
  CHECK(renamed("h.*.c_fc.*", "blocks.*.up.*", "h.11.mlp.c_fc.bias") == "blocks.11.mlp.up.bias");
  CHECK(renamed("*.w", "*", "a.w.w") == "a.w");
  CHECK(renamed("*", "net.*", "") == "net.");
  CHECK(renamed("a", "b", "a") == "b");
  CHECK(renamed("a", "b", "ab") == "no match");
  CHECK(renamed("ab*ba", "*", "aba") == "no match");
  CHECK(renamed("*.attn.bias", "*", "h.0.attn.c_attn.bias") == "no match");
}

TEST_CASE("a backbone is renamed, and loads under a new head") {
  const test::Scratch scratch;
  const std::string file = scratch / "old.safetensors";
  Named old;
  old.add("h.0.w", {1}, 1).add("h.1.w", {1}, 2).add("h.0.mask", {1}).add("fc.w", {3}, 9);
  ddp::export_weights(old, file, {.prefix = "net."});
  Named model;
  model.add("blocks.0.w", {1}).add("blocks.1.w", {1}).add("head.w", {2}, 5).add("head.b", {1}, 6);
  const auto error_with = [&](std::vector<ddp::ImportOptions::Rename> rename,
                              std::vector<std::string> skip) {
    return error_of([&] {
      ddp::import_weights(model, file,
                          {.prefix = "net.", .rename = std::move(rename), .skip = std::move(skip)});
    });
  };

  check_mentions(error_with({{"h.*", "blocks"}}, {}), {"equally many '*'"});
  check_mentions(error_with({{"net.h.*", "blocks.*"}}, {}), {"'net.h.*'", "names such as 'fc.w'"});
  check_mentions(error_with({{"h.0.w", "h.1.w"}}, {}), {"both 'net.h.0.w' and 'net.h.1.w'"});
  check_mentions(error_with({{"h.*", "blocks.*"}}, {"*.mask", "head.*", "fc.*", "haed.*"}),
                 {"'haed.*' of the option 'skip' matches no tensor"});
  check_mentions(error_of([&] { ddp::import_weights(old, file, {.allow_missing = true}); }),
                 {"nor any other", "try the prefix 'net.'"});
  check_mentions(error_with({{"h.*", "layers.*"}}, {}), {"no tensor for the model's 'blocks.0.w'"});
  check_mentions(error_with({}, {"*"}), {"leaves nothing to import"});
  CHECK(model.values() == Floats{0, 0, 5, 5, 6});

  CHECK(error_with({{"h.*", "blocks.*"}, {"fc.*", "head.*"}}, {"*.mask", "fc.w", "head.b"}) ==
        "no error");
  CHECK(model.values() == Floats{1, 2, 5, 5, 6});
  CHECK(error_with({{"h.*", "blocks.*"}, {"fc.*", "head.*"}}, {"*.mask", "head.*"}) == "no error");
}

TEST_CASE("a renamed tensor can take the place of one that is skipped") {
  const test::Scratch scratch;
  ddp::export_weights(Named{}.add("w", {1}, 1).add("ema.w", {1}, 2), scratch / "model.safetensors");
  Named model;
  const ddp::ImportReport report = ddp::import_weights(model.add("w", {1}), scratch.path(),
                                                       {.rename = {{"ema.*", "*"}}, .skip = {"w"}});
  CHECK(model.values() == Floats{2});
  CHECK(report.skipped == std::vector<std::string>{"w"});
}

TEST_CASE("a matrix is transposed into any order of storage") {
  const test::Scratch scratch;
  const std::string file = scratch / "w.safetensors";
  ddp::export_weights(Named{}.add("w", {2, 3}, 1, 1), file);
  const ddp::ImportOptions options{.transpose = {"w"}};

  for (const ddp::Shape& shape : {ddp::Shape{3, 2}, ddp::Shape{6}, ddp::Shape{3, 2, 1, 1}}) {
    Named model;
    ddp::import_weights(model.add("w", shape), file, options);
    CHECK(model.values() == Floats{1, 4, 2, 5, 3, 6});
  }
  Floats w(6);
  test::InlineModel by_columns{
      [&](auto& visit) { visit("w", ddp::buffer(test::ColumnMajor<float>{w.data(), 3, 2})); }};
  ddp::import_weights(by_columns, file, options);
  CHECK(w == Floats{1, 2, 3, 4, 5, 6});

  Named same;
  same.add("w", {2, 3});
  check_mentions(error_of([&] { ddp::import_weights(same, file, options); }),
                 {"F32 [3, 2] when transposed, but F32 [2, 3]"});
  check_mentions(error_of([&] { ddp::import_weights(same, file, {.transpose = {"W"}}); }),
                 {"'W' of the option 'transpose' matches no tensor"});
  ddp::export_weights(Named{}.add("w", {6}), file);
  check_mentions(error_of([&] { ddp::import_weights(same, file, options); }), {"only a matrix"});
}

TEST_CASE("each rank's shard of a transposed matrix gets its own elements") {
  constexpr std::int64_t rows = 37;
  constexpr std::int64_t columns = 53;
  const test::Scratch scratch;
  ddp::export_weights(Named{}.add("w", {rows, columns}, 0, 1), scratch / "model.safetensors");
  Floats expected;
  for (std::int64_t i = 0; i < rows * columns; ++i) {
    const std::int64_t place_in_file = i % rows * columns + i / rows;
    expected.push_back(static_cast<float>(place_in_file));
  }
  test::on_threads(3, [&](ddp::World& world) {
    Named model;
    ddp::Trainer trainer{model.add("w", {columns, rows}), world, ddp::Zero3{}};
    const std::vector<std::string> only_on_one(world.rank() == 1 ? 1 : 0, "w");
    check_mentions(
        error_of([&] { trainer.import_weights(scratch.path(), {.transpose = only_on_one}); }),
        {"is F32 [37, 53] there"});
    trainer.import_weights(scratch.path(), {.transpose = {"*"}});
    CHECK(trainer.with_values([&] { return model.values(); }) == expected);
  });
}

TEST_CASE("two copies of a tied tensor must be equal, unless one is skipped") {
  const test::Scratch scratch;
  const std::string file = scratch / "w.safetensors";
  ddp::Parameter<float> w{{2}};
  test::InlineModel tied{[&](auto& visit) {
    visit("embedding", w);
    visit("head", w);
  }};
  ddp::export_weights(Named{}.add("embedding", {2}, 1).add("head", {2}, 1, 6), file);
  check_mentions(error_of([&] { ddp::import_weights(tied, file); }),
                 {"'embedding' and 'head' differ there, but are tied"});
  CHECK(w.value()[1] == 0);
  ddp::import_weights(tied, file, {.skip = {"embedding"}});
  CHECK(w.value()[1] == 7);
  ddp::export_weights(Named{}.add("embedding", {2}, 3).add("head", {2}, 3), file);
  ddp::import_weights(tied, file);
  CHECK(w.value()[1] == 3);
}

TEST_CASE("a number that is too large for the model's type is refused before anything changes") {
  const test::Scratch scratch;
  ddp::export_weights(Named{}.add("0.w", {1}, 1).add("1.w", {2}, 65'504, 1e6), scratch / "large");
  test::Tensors<ddp::float16> model{{1, 2}};
  check_mentions(error_of([&] { ddp::import_weights(model, scratch / "large"); }),
                 {"'1.w' holds 1065504", "too large for float16"});
  CHECK(float{model.values()[0]} == 0);
}

TEST_CASE("ranks whose files differ only far into a sharded tensor are refused") {
  const test::Scratch scratch;
  test::on_threads(2, [&](ddp::World& world) {
    const std::string file = scratch / std::to_string(world.rank());
    test::Tensors model{{300'000}};
    model.value(0).back() = static_cast<float>(world.rank());
    ddp::export_weights(model, file);
    ddp::Trainer<test::Tensors<>, ddp::Host, ddp::Sgd, ddp::Zero1> trainer{model, world};
    check_mentions(error_of([&] { trainer.import_weights(file); }), {"the ranks differ", "'0.w'"});
  });
}

}  // namespace

#include <array>
#include <cstddef>
#include <cstdint>
#include <list>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include <doctest/doctest.h>

#include "ddp/model/for_each_parameter.hpp"
#include "ddp/model/parameter.hpp"
#include "ddp/model/parameter_table.hpp"
#include "ddp/model/storage.hpp"

#include "tests/support/checks.hpp"
#include "tests/support/inline_model.hpp"

namespace elsewhere {

struct Foreign {
  std::array<double, 2> w{}, dw{};
};

void visit_parameters(Foreign& model, auto&& visit) { visit("w", model.w, model.dw); }

}  // namespace elsewhere

namespace {

using test::check_mentions;
using test::error_of;
using test::layout_error;

struct Leaf {
  ddp::Parameter<float> w{{2, 3}};
  void visit_parameters(auto&& visit) { visit("w", w); }
};

struct Everything {
  std::vector<float> vector = std::vector<float>(4), dvector = vector;
  std::array<float, 6> flat{}, dflat{};
  float scalar = 0, dscalar = 0;
  Leaf leaf;
  std::list<Leaf> blocks{2};
  std::vector<std::vector<ddp::Parameter<float>>> grid{{ddp::Parameter<float>{{1}}}};
  std::unique_ptr<Leaf> pointer = std::make_unique<Leaf>();
  std::optional<Leaf> absent;
  elsewhere::Foreign foreign;
  std::array<std::int64_t, 3> counts{};

  template <class Visit>
  void visit_parameters(Visit visit) {
    visit("vector", vector, dvector, ddp::ParameterOptions{.weight_decay = false, .lr_scale = 0.5});
    visit(std::string{"span"}, std::span{flat}.first(2), std::span{dflat}.first(2));
    visit("scalar", scalar, dscalar, {.lr_scale = 2});
    visit("leaf", leaf);
    visit("blocks", blocks);
    visit("grid", grid);
    visit("pointer", pointer);
    visit("absent", absent);
    visit("foreign", foreign);
    visit("counts", ddp::buffer(counts));
    visit("again", leaf.w);
  }
};

static_assert(ddp::Model<Everything> && ddp::Model<elsewhere::Foreign> && !ddp::Model<int>);

TEST_CASE("every form of visit reaches the layout, in order, under a dotted name") {
  Everything model;
  CHECK(ddp::detail::ParameterTable{ddp::detail::ModelRef{model}}.describe() ==
        "parameter 'vector' of float32 [4], without weight decay, lr_scale 0.5\n"
        "parameter 'span' of float32 [2]\n"
        "parameter 'scalar' of float32 [], lr_scale 2\n"
        "parameter 'leaf.w' of float32 [2, 3], tied\n"
        "parameter 'blocks.0.w' of float32 [2, 3]\n"
        "parameter 'blocks.1.w' of float32 [2, 3]\n"
        "parameter 'grid.0.0' of float32 [1]\n"
        "parameter 'pointer.w' of float32 [2, 3]\n"
        "parameter 'foreign.w' of float64 [2]\n"
        "buffer 'counts' of int64 [3]\n"
        "parameter 'leaf.w' of float32 [2, 3], tied\n");
}

TEST_CASE("for_each_parameter gives each trained tensor once, writable and in its own type") {
  Everything model;
  std::string names;
  ddp::for_each_parameter(model, [&](auto& parameter) {
    names += std::string{parameter.name} + " ";
    for (auto& x : parameter.value) x += 1;
    for (auto& x : parameter.grad) x = parameter.options.weight_decay ? 2 : 3;
  });
  CHECK(names == "vector span scalar leaf.w blocks.0.w blocks.1.w grid.0.0 pointer.w foreign.w ");
  CHECK(model.leaf.w.value()[5] == 1);
  CHECK(model.foreign.dw[1] == 2);
  CHECK(model.dvector[0] == 3);
  CHECK(model.flat == std::array<float, 6>{1, 1, 0, 0, 0, 0});
}

TEST_CASE("a model that breaks a rule is refused by name") {
  std::array<float, 16> memory{};
  const auto at = [&](std::size_t first, std::size_t size) {
    return std::span{memory}.subspan(first, size);
  };
  const auto error_for = [](std::span<float> a, std::span<float> da, std::span<float> b,
                            std::span<float> db, ddp::ParameterOptions options = {}) {
    return layout_error([&](auto&& visit) {
      visit("a", a, da);
      visit("b", b, db, options);
    });
  };
  CHECK(error_for(at(0, 4), at(4, 4), at(8, 4), at(12, 4)) == "no error");
  CHECK(error_for(at(0, 4), at(4, 4), at(0, 4), at(4, 4)) == "no error");
  CHECK(error_for(at(0, 4), at(4, 4), at(0, 0), at(0, 0)) == "no error");
  CHECK(error_for(at(0, 4), at(8, 4), at(3, 4), at(12, 4)) == "'a' and 'b' overlap");
  CHECK(error_for(at(0, 4), at(8, 4), at(0, 2), at(12, 2)) == "'a' and 'b' overlap in part");
  check_mentions(error_for(at(0, 4), at(8, 4), at(4, 4), at(8, 4)),
                 {"the gradient of 'a'", "the gradient of 'b'", "overlap"});
  check_mentions(error_for(at(0, 4), at(0, 4), at(8, 4), at(12, 4)), {"the gradient of 'a'"});
  check_mentions(error_for(at(0, 4), at(4, 4), at(0, 4), at(8, 4)), {"'b'", "share a gradient"});
  check_mentions(error_for(at(0, 4), at(4, 4), at(0, 4), at(4, 4), {.lr_scale = 2}),
                 {"'a' and 'b'", "same options"});
  CHECK(error_for(at(0, 4), at(4, 4), at(8, 4), at(12, 3)) ==
        "'b' has 4 elements, but its gradient has 3");
  check_mentions(error_for(at(0, 4), at(4, 4), at(8, 4), at(12, 4), {.lr_scale = -1}),
                 {"lr_scale of 'b'"});
  check_mentions(layout_error([&](auto&& visit) {
                   visit("a", at(0, 4), at(4, 4));
                   visit("b", ddp::buffer(at(0, 4)));
                 }),
                 {"'a' and 'b'", "buffer"});
}

TEST_CASE("names clash however they were joined") {
  Leaf first;
  Leaf second;
  CHECK(layout_error([&](auto&& visit) {
          visit("leaf", first);
          visit("leaf.w", second.w);
        }) == "the name 'leaf.w' is visited twice");
}

struct Cyclic {
  Cyclic* self = this;
  void visit_parameters(auto&& visit) { visit("self", self); }  // NOLINT(misc-no-recursion)
};

TEST_CASE("a model that contains itself gets an error, not a stack overflow") {
  Cyclic model;
  check_mentions(error_of([&] { ddp::for_each_parameter(model, [](auto&) {}); }), {"256 deep"});
}

TEST_CASE("a shape takes any integer types, and refuses nonsense") {
  const std::size_t rows = 3;
  const short columns = 5;
  const ddp::Parameter<float> w{{rows, columns}};
  CHECK(w.shape() == ddp::Shape{3, 5});
  CHECK(std::vector(w.value().begin(), w.value().end()) == std::vector<float>(15));
  CHECK(ddp::Parameter<float>{{4, 0}}.grad().empty());
  CHECK(ddp::Shape{}.size() == 1);
  check_mentions(error_of([] { ddp::Shape{2, -1}; }), {"negative extent -1"});
  check_mentions(error_of([] { ddp::Shape{1LL << 40, 1LL << 40}; }), {"at most"});
  check_mentions(error_of([] { ddp::Shape{1, 1, 1, 1, 1, 1, 1, 1, 1}; }), {"8 dimensions"});
}

TEST_CASE("a parameter copies deeply, assigns in place and moves its memory") {
  ddp::Parameter<float> a{{2}};
  a.value()[0] = 1;
  a.grad()[1] = 2;
  ddp::Parameter<float> b = a;
  a.value()[0] = 5;
  CHECK(b.value()[0] == 1);
  CHECK(b.grad()[1] == 2);

  const float* place = b.value().data();
  b = a;
  CHECK(b.value()[0] == 5);
  CHECK(b.value().data() == place);

  ddp::Parameter<float> other_shape{{7, 7}};
  other_shape = a;
  CHECK(other_shape.shape() == a.shape());
  CHECK(other_shape.value()[0] == 5);

  const ddp::Parameter<float> moved = std::move(b);
  CHECK(moved.value().data() == place);
}

}  // namespace

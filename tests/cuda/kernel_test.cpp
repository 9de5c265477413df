// The kernels against the CPU's.
#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <limits>
#include <memory>
#include <span>
#include <utility>
#include <vector>

#include <doctest/doctest.h>

#include "ddp/device/cpu/cpu.hpp"
#include "ddp/device/cpu/norm.hpp"
#include "ddp/device/norm_order.hpp"
#include "ddp/policy/optimizer/adam.hpp"
#include "ddp/policy/optimizer/sgd.hpp"
#include "ddp/step/store/segment_table.hpp"

#include "tests/cuda/platform.hpp"
#include "tests/support/checks.hpp"
#include "tests/support/halves.hpp"
#include "tests/support/noise.hpp"
#include "tests/support/ranks.hpp"
#include "tests/support/rules.hpp"

namespace {

using namespace ddp::detail;

constexpr std::array<std::int32_t, 1> first_row{};

template <class Device, class Value = float, class Wire = Value>
std::unique_ptr<Backend> backend_on(ddp::World& world) {
  return DeviceTraits<Device>::template make_backend<Value, Wire>({&supervisor_of(world)});
}

template <class T>
ddp::Memory upload(const MemorySpace& space, const std::vector<T>& values) {
  ddp::Memory memory = space.allocate(std::span{values}.size_bytes());
  space.copy(std::as_bytes(std::span{values}), memory.as<T>().data(), {});
  return memory;
}

/// The values and the norms of three clipped updates. The values lie end to end, so most tensors
/// are misaligned. Every seventh gradient is so small that its square is subnormal.
template <class D, class Value, class Grad, class Optimizer>
std::vector<double> three_updates(ddp::World& world, const Optimizer& optimizer) {
  using Rule = RuleOf<Optimizer>;
  using T = Wide<Value>;
  constexpr std::int64_t capacity = 30'000;
  const auto device = backend_on<D, Value, Grad>(world);
  const MemorySpace space = device->space();
  const ddp::Memory values = upload(space, test::noise<Value>(0, capacity));
  const ddp::Memory gradients = space.allocate(capacity * sizeof(Grad));
  const ddp::Memory state = space.allocate(capacity * sizeof(T) * (Rule::states + 1));
  const ddp::Memory sum = space.allocate(sizeof(double));

  SegmentTable table;
  Value* next = values.as<Value>().data();
  for (const std::int64_t size : {1000, 1, 17'003, 2, 3, 16, 8200}) {
    table.add({std::exchange(next, next + size), gradients.as<Grad>().data() + table.size(), size,
               size % 3});
  }
  table.upload(space);
  const std::vector<std::int32_t> rows{CoefficientTable::untouched, Rule::coefficients, 0};
  device->prepare({table.size(), 2 * Rule::coefficients, rows.size()});

  std::vector<double> results;
  for (std::int64_t step = 1; step <= 3; ++step) {
    std::vector<Grad> fresh = test::noise<Grad>(step, capacity);
    for (std::size_t i = 0; i < fresh.size(); ++i)
      fresh[i] *= i % 7 == 0 ? std::sqrt(std::numeric_limits<T>::min()) : 1 / T{3};
    space.copy(std::as_bytes(std::span{fresh}), gradients.as<Grad>().data(), {});
    std::vector<double> coefficients;
    for (const bool decays : {false, true}) {
      for (const double x : optimizer.coefficients({step, 0.01, decays})) coefficients.push_back(x);
    }
    device->sum_squares(table.all(), data_type_of<Grad>(), sum.as<double>().data(), Store::assign);
    device->decide(sum.as<double>().data(), 3, 2, {coefficients, rows});
    device->update(DeviceTraits<D>::template update<Rule, Value, Grad>,
                   {table.all(), state.as<T>().data(), capacity});
    const Decision decision = device->synchronize();
    CHECK(decision.update);
    results.push_back(decision.grad_norm);
  }
  for (const T x : test::read(values.as<Value>())) results.push_back(x);
  for (const T x : test::read(state.as<T>().first(Rule::states > 0 ? 1000 : 0)))
    results.push_back(x);
  return results;
}

template <class Value, class Grad = Value>
void check_bits(const auto& optimizer) {
  test::on_threads(1, [&](ddp::World& world) {
    CHECK(test::same_bits(three_updates<ddp::Cuda, Value, Grad>(world, optimizer),
                          three_updates<ddp::Cpu, Value, Grad>(world, optimizer)));
  });
}

TEST_CASE("the norm and the update have the CPU's bits, for a user's rule too") {
  check_bits<float>(ddp::AdamW{});
  check_bits<double>(ddp::AdamW{});
  check_bits<float>(ddp::Sgd{.momentum = 0.9, .nesterov = true, .weight_decay = 0.1});
  check_bits<float>(test::EveryOperation{});
  check_bits<float>(test::Descent{});
  check_bits<ddp::bfloat16>(ddp::AdamW{});
  check_bits<ddp::float16>(ddp::AdamW{});
  check_bits<ddp::bfloat16, float>(ddp::AdamW{});
  check_bits<float, ddp::bfloat16>(ddp::AdamW{});
}

/// The integers, the norm and the values of an update with the sum of two gradients.
template <class D, class Value>
std::vector<double> exact_update(ddp::World& world) {
  using T = Wide<Value>;
  constexpr std::int64_t capacity = 10'000;
  const auto device = backend_on<D, Value, Fixed>(world);
  const MemorySpace space = device->space();
  const ddp::Memory values = upload(space, test::noise<Value>(0, capacity));
  const ddp::Memory gradients = upload(space, test::noise<Value>(1, capacity));
  const ddp::Memory integers = space.allocate(capacity * sizeof(Fixed));
  const ddp::Memory state = space.allocate(capacity * sizeof(T) * 3);
  const ddp::Memory exact_sum = space.allocate(sizeof(ExactSum));
  const ddp::Memory sum = space.allocate(sizeof(double));

  SegmentTable encoding;
  SegmentTable updating;
  for (std::int64_t start = 0; const std::int64_t size : {1000, 1, 8203, 2, 3, 16}) {
    Fixed* terms = integers.as<Fixed>().data() + encoding.size();
    encoding.add({terms, gradients.as<Value>().data() + start, size});
    updating.add({values.as<Value>().data() + start, terms, size});
    start += size;
  }
  encoding.upload(space);
  updating.upload(space);
  device->prepare({updating.size(), RuleOf<ddp::AdamW>::coefficients});

  ExactSum* exact = exact_sum.as<ExactSum>().data();
  device->encode(encoding.all(), data_type_of<Value>(), Store::assign, {0x1p46, exact});
  device->encode(encoding.all(), data_type_of<Value>(), Store::add, {0x1p7, exact});
  device->sum_squares_exactly(updating.all(), exact);
  device->close(exact, sum.as<double>().data());
  const auto coefficients = ddp::AdamW{}.coefficients({1, 0.01, true});
  device->decide(sum.as<double>().data(), 0x3p46, 2, {coefficients, first_row});
  device->update(DeviceTraits<D>::template update<RuleOf<ddp::AdamW>, Value, Fixed>,
                 {updating.all(), state.as<T>().data(), capacity});
  const Decision decision = device->synchronize();
  CHECK(decision.update);
  std::vector<double> results{decision.grad_norm};
  for (const Fixed x : test::read(integers.as<Fixed>())) results.push_back(static_cast<double>(x));
  for (const T x : test::read(values.as<Value>())) results.push_back(x);
  return results;
}

TEST_CASE_TEMPLATE("sums in fixed point, their norm and their update have the CPU's bits", Value,
                   float, double, ddp::float16) {
  test::on_threads(1, [](ddp::World& world) {
    CHECK(test::same_bits(exact_update<ddp::Cuda, Value>(world),
                          exact_update<ddp::Cpu, Value>(world)));
  });
}

TEST_CASE("the norm has the CPU's bits over more tiles than a warp adds at once") {
  test::on_threads(1, [](ddp::World& world) {
    std::vector<float> elements = test::noise(1, 9 * norm_tile);
    for (float& x : elements) x = 1 / (x + 1.01F);
    const test::Array<float> on_gpu{elements};
    const test::Array<double> sum{1};
    const auto gpu = backend_on<ddp::Cuda>(world);
    const auto table_over = [](const float* start, const MemorySpace& space) {
      SegmentTable table;
      for (std::int64_t i = 0; i < 65; ++i)
        table.add({.source = start + i * granule, .size = 8 * norm_tile - 5});
      table.upload(space);
      return table;
    };
    const SegmentTable table = table_over(on_gpu.span().data(), gpu->space());
    gpu->prepare({table.size(), 1});
    gpu->sum_squares(table.all(), data_type_of<float>(), sum.span().data(), Store::assign);
    CHECK(test::read(sum.span())[0] ==
          sum_of_squares<float>(table_over(elements.data(), {}).all()));
  });
}

TEST_CASE_TEMPLATE("each 16-bit value, and the floats at its edges, converts to the CPU's bits",
                   Half, ddp::bfloat16, ddp::float16) {
  test::on_threads(1, [](ddp::World& world) {
    const auto gpu = backend_on<ddp::Cuda, Half>(world);
    const auto check = [&]<class To, class From>(const std::vector<From>& numbers, To /*type*/) {
      const test::Array<From> from{numbers};
      const test::Array<To> to{numbers.size()};
      gpu->move(Segments::of(to.span().data(), from.span().data(), std::ssize(numbers)),
                data_type_of<To>(), data_type_of<From>(), Store::assign);
      CHECK(
          test::same_bits(test::read(to.span()), std::vector<To>(numbers.begin(), numbers.end())));
    };
    check(test::every_value<Half>(), float{});
    std::vector<float> edges;
    for (const auto& [number, rounded] : test::rounding_cases<Half>()) edges.push_back(number);
    check(edges, Half{});
  });
}

TEST_CASE("offsets and indices beyond 2^32 reach the right elements") {
  test::on_threads(1, [](ddp::World& world) {
    // Only the last 21 elements of a huge tensor exist, and only they are worked on.
    constexpr std::int64_t before = std::int64_t{1} << 32U;
    const auto start_of = [](const test::Array<float>& tail) {
      return std::bit_cast<float*>(std::bit_cast<std::intptr_t>(tail.span().data()) - before * 4);
    };
    const test::Array<float> value{21}, grad{std::vector<float>(32, 2)}, velocity{32};
    const test::Array<Segment> rows{
        std::vector<Segment>{{start_of(value), start_of(grad), before + 21}}};
    const Segments tail{rows.span().data(), 1, before, before + 32};
    const test::Array<double> sum{1};

    const auto gpu = backend_on<ddp::Cuda>(world);
    gpu->prepare({0, RuleOf<ddp::Sgd>::coefficients});
    gpu->move(tail, data_type_of<float>(), data_type_of<float>(), Store::assign);
    const auto coefficients = ddp::Sgd{}.coefficients({.lr = 3});
    gpu->decide(sum.span().data(), 1, 1, {coefficients, first_row});
    gpu->update(launch_update<RuleOf<ddp::Sgd>, float, float>, {tail, start_of(velocity)});
    gpu->synchronize();
    CHECK(test::read(value.span()) == std::vector<float>(21, 2 - 3 * 2));
    CHECK(test::read(velocity.span())[20] == 2);
  });
}

/// The sums and the first places that are not finite, of several samples of some misaligned runs.
template <class D, class Word>
std::vector<std::uint64_t> fingerprints(ddp::World& world) {
  const auto device = backend_on<D>(world);
  const MemorySpace space = device->space();
  std::vector<Word> words(12'000);
  for (std::uint64_t state = 1; Word & word : words)
    word = static_cast<Word>((state *= 0x2545'f491'4f6c'dd1d) >> (64 - 8 * sizeof word));
  const ddp::Memory elements = upload(space, words);
  SegmentTable table;
  const Word* next = elements.as<Word>().data();
  for (const std::int64_t size : {700, 1, 9001, 3, 300}) {
    table.add({.source = std::exchange(next, next + size), .size = size});
    if (size < 700) table.end_part();
  }
  table.upload(space);

  std::vector<std::uint64_t> results(8);
  const ddp::Memory sums = upload(space, results);
  std::uint64_t* sum = sums.as<std::uint64_t>().data();
  for (const Sampling sampling : {Sampling{1, 0}, Sampling{2, 1}, Sampling{7, 0}, Sampling{7, 5}}) {
    device->fingerprint({table.all(), 0, sampling, sum, 1, sum + 1, 0x1f0}, sizeof(Word));
    device->fingerprint({table.part(1), 1040, sampling, sum, -1, nullptr, 0x1f0}, sizeof(Word));
    sum += 2;
  }
  device->synchronize();
  MemorySpace{}.copy(sums.as<std::byte>(), results.data(), space);
  return results;
}

TEST_CASE_TEMPLATE("fingerprints are the CPU's", Word, std::uint16_t, std::uint32_t,
                   std::uint64_t) {
  test::on_threads(1, [](ddp::World& world) {
    const std::vector<std::uint64_t> expected = fingerprints<ddp::Cpu, Word>(world);
    CHECK(fingerprints<ddp::Cuda, Word>(world) == expected);
    CHECK(std::ranges::count(expected, 0U) == 0);
  });
}

}  // namespace

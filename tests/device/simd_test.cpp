#include <array>
#include <bit>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <limits>
#include <span>
#include <vector>

#include <doctest/doctest.h>

#include "ddp/device/cpu/cpu.hpp"
#include "ddp/device/cpu/sum.hpp"
#include "ddp/policy/optimizer/adam.hpp"

#include "tests/support/checks.hpp"
#include "tests/support/noise.hpp"

namespace {

using namespace ddp::detail;

void on_each_path(const auto& action) {
  for (const SimdPath path : {SimdPath::portable, SimdPath::avx2, SimdPath::avx512}) {
    CAPTURE(path);
    if (path > widest_simd_path()) {
      MESSAGE("skipped: this processor lacks the instruction set");
      continue;
    }
    simd_path() = path;
    action();
  }
}

/// The oracle: a number that goes through memory after each operation, so that no compiler flag
/// can change what IEEE 754 prescribes. Quotients and roots are rounded from `double`, as is exact.
template <class T>
struct Exact {
  T number = 0;

  Exact() = default;
  Exact(double x) : number{stored(static_cast<T>(stored(x)))} {}  // NOLINT(*-explicit-constructor)

  template <class U>
  static U stored(U x) {
    const volatile U memory = x;
    return memory;
  }
  [[nodiscard]] double wide() const { return stored<double>(stored(number)); }

  friend Exact operator+(Exact a, Exact b) { return stored(stored(a.number) + stored(b.number)); }
  friend Exact operator-(Exact a, Exact b) { return stored(stored(a.number) - stored(b.number)); }
  friend Exact operator*(Exact a, Exact b) { return stored(stored(a.number) * stored(b.number)); }
  friend Exact operator/(Exact a, Exact b) { return a.wide() / b.wide(); }
  friend Exact sqrt(Exact a) { return std::sqrt(a.wide()); }
  friend Exact operator-(Exact a) { return -a.wide(); }
  friend Exact abs(Exact a) { return std::abs(a.wide()); }
  friend bool operator<(Exact a, Exact b) { return a.wide() < b.wide(); }
  friend bool operator>(Exact a, Exact b) { return b < a; }
  friend Exact select(bool condition, Exact a, Exact b) { return condition ? a : b; }
  friend Exact min(Exact a, Exact b) { return b < a ? b : a; }
  friend Exact max(Exact a, Exact b) { return a < b ? b : a; }
  void operator+=(Exact other) { *this = *this + other; }
  void operator-=(Exact other) { *this = *this - other; }
  void operator*=(Exact other) { *this = *this * other; }
};

/// Uses what the shipped rules do not.
struct EveryOperation {
  [[nodiscard]] static std::array<double, 2> coefficients(const ddp::UpdateContext& /*context*/) {
    return {0.3, 7};
  }
  static constexpr std::array state_names{"peak"};

  DDP_RULE static void update(auto& element) {
    const auto& [limit, divisor] = element.coefficients;
    auto& [peak] = element.state;
    peak = max(peak * 0.9, abs(element.grad));
    element.value -= select(element.grad > 0, min(peak, limit), -peak) / divisor;
  }
};

/// Every seventh is so small that its square is subnormal.
template <class T>
std::vector<T> gradients_for(std::int64_t step, std::size_t count) {
  std::vector<T> gradients = test::noise<T>(step, count);
  const T tiny = std::sqrt(std::numeric_limits<T>::min());
  for (std::size_t i = 0; i < count; i += 7) gradients[i] *= tiny;
  return gradients;
}

template <class T, class Optimizer>
void check_rule(const Optimizer& optimizer) {
  using Rule = RuleOf<Optimizer>;
  constexpr std::size_t size = 1003;
  constexpr std::size_t padded = 1008;
  on_each_path([&] {
    ddp::Cpu cpu;
    std::vector<T> values = test::noise<T>(0, size);
    std::vector<T> state(Rule::states * padded);
    std::vector<T> expected_values = values;
    std::vector<T> expected_state = state;
    const Segment<T> segment{.value = values.data(), .size = size};
    for (std::int64_t step = 1; step <= 5; ++step) {
      std::vector<T> gradients = gradients_for<T>(step, size);
      gradients.resize(padded);
      const auto coefficients = optimizer.coefficients({.step = step, .lr = 0.01});
      cpu.measure(std::span<const T>{gradients});
      cpu.update<Rule>(UpdateJob<T>{{{&segment, 1}, gradients.data()},
                                    state.data(),
                                    padded,
                                    coefficients,
                                    {.count = 3, .max_norm = 2}});

      const IeeeMode mode;
      Exact<T> exact[Rule::coefficients];  // NOLINT(*-avoid-c-arrays)
      for (std::size_t k = 0; k < Rule::coefficients; ++k) exact[k] = coefficients.at(k);
      for (std::size_t i = 0; i < size; ++i) {
        typename Rule::template ElementOf<Exact<T>> element{
            expected_values[i], Exact<T>{gradients[i]} * cpu.finish().grad_factor, {}, exact};
        for (std::size_t k = 0; k < Rule::states; ++k)
          element.state[k] = expected_state[k * padded + i];
        Optimizer::update(element);
        expected_values[i] = element.value.number;
        for (std::size_t k = 0; k < Rule::states; ++k)
          expected_state[k * padded + i] = element.state[k].number;
      }
    }
    CHECK(test::same_bits(values, expected_values));
    CHECK(test::same_bits(std::span{state}.last(padded).first(size),
                          std::span{expected_state}.last(padded).first(size)));
  });
}

TEST_CASE_TEMPLATE("the fused update has IEEE 754's bits on every path", T, float, double) {
  check_rule<T>(ddp::AdamW{});
  check_rule<T>(EveryOperation{});
}

TEST_CASE_TEMPLATE("the sum of squares adds in one order on every path", T, float, double) {
  std::vector<T> elements = test::noise<T>(1, 4000);
  for (T& x : elements) x = (Exact<T>{1} / (Exact<T>{x} + 1.01)).number;
  std::array<Exact<double>, 16> partial{};
  for (std::size_t i = 0; i < elements.size(); ++i) {
    partial.at(i % 16) += Exact<double>{elements[i]} * elements[i];
  }
  Exact<double> total;
  for (const Exact<double> part : partial) total += part;
  on_each_path([&] { CHECK(sum_of_squares<T>(elements) == total.number); });
}

TEST_CASE("only a non-finite element stops an update") {
  on_each_path([] {
    std::vector<float> elements(32, std::numeric_limits<float>::max());
    CHECK(decide(sum_of_squares<float>(elements), {.count = 1, .max_norm = 1}).update);
    for (const std::uint32_t bits : {0x7f80'0000U, 0xff80'0000U, 0x7fc0'0000U}) {
      elements[21] = std::bit_cast<float>(bits);
      CHECK(!decide(sum_of_squares<float>(elements), {.count = 1, .max_norm = 1}).update);
    }
  });
}

TEST_CASE("arrays are summed from first to last, up to the last element and no further") {
  on_each_path([] {
    std::array<std::vector<float>, 3> arrays;
    arrays[0].assign(21, 0x1p24F);
    arrays[1].assign(21, 1);
    arrays[2].assign(21, -0x1p24F);
    std::array<std::byte*, 3> starts{};
    for (std::size_t i = 0; i < 3; ++i)
      starts.at(i) = std::as_writable_bytes(std::span{arrays.at(i)}).data();
    sum_arrays<float>({starts, std::span{starts}.last(2), 20});
    std::vector<float> expected(20, 0);
    expected.push_back(1);
    CHECK(arrays[1] == expected);
    CHECK(arrays[2][19] == 0);
  });
}

TEST_CASE("a kernel leaves the caller's floating-point mode as it found it") {
  const auto half_of_least_normal = [] {
    return std::bit_cast<std::uint32_t>((Exact<float>{0x1p-126} * 0.5).number);
  };
  const std::uint32_t before = half_of_least_normal();
  CHECK(sum_of_squares<float>({}) == 0);
  CHECK(half_of_least_normal() == before);
}

}  // namespace

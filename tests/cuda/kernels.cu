// The library's kernels for all that the tests train with, so that the tests need no nvcc.
#include <cstdint>
#include <tuple>

#include "ddp/device/cuda/kernels/launch.cuh"
#include "ddp/half.hpp"
#include "ddp/policy/optimizer/adam.hpp"
#include "ddp/policy/optimizer/concept.hpp"
#include "ddp/policy/optimizer/sgd.hpp"

#include "examples/policies/lion.hpp"
#include "tests/support/rules.hpp"

namespace test {

using namespace ddp::detail;

template <class To, class From>
constexpr std::tuple moves{&launch_move<To, From, Store::assign>,
                           &launch_move<Wide<To>, From, Store::add>};

template <class T>
constexpr std::tuple of_type{&launch_zero<T>, &launch_measure<T>, moves<T, T>, moves<T, Wide<T>>,
                             moves<Wide<T>, T>};

template <class T>
constexpr std::tuple encoders{&launch_encode<T, Store::assign>, &launch_encode<T, Store::add>};

template <class Optimizer, class Value, class Grad = Value>
constexpr auto update = &launch_update<RuleOf<Optimizer>, Value, Grad>;

using ddp::bfloat16;
using ddp::float16;

/// Taking a launcher's address makes the compiler emit it, with its kernel.
const void* launchers() {
  static constexpr std::tuple all{&launch_decide<void>,
                                  &launch_measure_exactly<void>,
                                  &launch_close<void>,
                                  &launch_fingerprint<std::uint16_t>,
                                  &launch_fingerprint<std::uint32_t>,
                                  &launch_fingerprint<std::uint64_t>,
                                  &launch_move<std::uint8_t, std::uint8_t, Store::assign>,
                                  &launch_move<float, bfloat16, Store::reconcile>,
                                  &launch_move<float, float16, Store::reconcile>,
                                  &launch_move<std::uint64_t, std::uint64_t, Store::assign>,
                                  &launch_move<std::uint64_t, std::uint64_t, Store::add>,
                                  encoders<float>,
                                  encoders<double>,
                                  encoders<float16>,
                                  update<ddp::AdamW, float, Fixed>,
                                  update<ddp::AdamW, double, Fixed>,
                                  update<ddp::AdamW, float16, Fixed>,
                                  of_type<float>,
                                  of_type<double>,
                                  of_type<bfloat16>,
                                  of_type<float16>,
                                  update<ddp::AdamW, float>,
                                  update<ddp::AdamW, double>,
                                  update<ddp::AdamW, bfloat16>,
                                  update<ddp::AdamW, float16>,
                                  update<ddp::AdamW, bfloat16, float>,
                                  update<ddp::AdamW, float, bfloat16>,
                                  update<ddp::Adam, float>,
                                  update<ddp::Adam, double>,
                                  update<ddp::Sgd, float>,
                                  update<ddp::Sgd, double>,
                                  update<ddp::Sgd, bfloat16>,
                                  update<ddp::Sgd, float16>,
                                  update<EveryOperation, float>,
                                  update<Descent, float>,
                                  update<Lion, float>,
                                  &launch_update<MeanGradientRule, float, float>};
  return &all;
}

}  // namespace test

#pragma once

#include <cstddef>
#include <span>

#include "ddp/detail/meta.hpp"
#include "ddp/device/concept.hpp"
#include "ddp/device/memory.hpp"
#include "ddp/policy/role.hpp"

namespace ddp {

/// One bucket of this rank's gradients, to be replaced by the sum over all ranks.
template <class T>
struct GradientBucket {
  /// Its place in the order of travel. An index means the same tensors in every step.
  std::size_t index = 0;
  std::span<T> gradients{};
};

namespace detail {

template <class P>
concept HasDevice = Device<typename P::Device>;

template <class P>
concept HasAllReduce =
    requires(P& communicator, std::span<float> floats) { communicator.all_reduce(floats); };

template <class P>
concept HasBroadcast =
    requires(P& communicator, std::span<std::byte> bytes) { communicator.broadcast(bytes, 0); };

}  // namespace detail

/// Moves data between the ranks, in the memory of its `Device`. Its calls are collective, and
/// leave the same bits on every rank. It may also have:
///
/// - `Memory allocate(std::size_t bytes)`, for zeroed memory that it can reduce in place;
/// - `void reduce_bucket(const GradientBucket<T>&)`, to treat gradients apart from exact data.
template <class P>
concept Communicator = detail::HasRole<P, role::Communicator> && detail::HasDevice<P> &&
                       detail::HasAllReduce<P> && detail::HasBroadcast<P>;

namespace detail {

template <Communicator C>
Memory allocate_for(C& communicator, typename C::Device& device, std::size_t bytes) {
  if constexpr (requires { communicator.allocate(bytes); }) {
    return communicator.allocate(bytes);
  } else {
    return device.allocate(bytes);
  }
}

template <Communicator C, class T>
void reduce_bucket(C& communicator, GradientBucket<T> bucket) {
  if constexpr (requires { communicator.reduce_bucket(bucket); }) {
    communicator.reduce_bucket(bucket);
  } else if constexpr (requires { &C::reduce_bucket; }) {
    static_assert(never<C>,
                  "ddp: this communicator's reduce_bucket must take a `const "
                  "ddp::GradientBucket<T>&`, where T is the type of the gradients.");
  } else if constexpr (requires { communicator.all_reduce(bucket.gradients); }) {
    communicator.all_reduce(bucket.gradients);
  } else {
    static_assert(never<C>,
                  "ddp: this communicator's all_reduce does not take the type of the gradients. "
                  "Make it `template <class T> void all_reduce(std::span<T>)`.");
  }
}

template <>
struct Requirements<role::Communicator> {
  template <class P>
  static constexpr bool is_met = Communicator<P>;

  template <class P>
  static void explain() {
    if constexpr (!HasDevice<P>) {
      static_assert(never<P>, "ddp: a communicator needs `using Device = ddp::Cpu;`.");
    } else if constexpr (!HasAllReduce<P>) {
      static_assert(
          never<P>,
          "ddp: a communicator needs `template <class T> void all_reduce(std::span<T>)`.");
    } else {
      static_assert(never<P>,
                    "ddp: a communicator needs `void broadcast(std::span<std::byte>, int root)`.");
    }
  }
};

}  // namespace detail
}  // namespace ddp

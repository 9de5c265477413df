#pragma once

#include <cstddef>
#include <span>
#include <string_view>

#include "ddp/detail/meta.hpp"
#include "ddp/device/context.hpp"
#include "ddp/policy/role.hpp"
#include "ddp/policy/stream.hpp"

namespace ddp {

/// One bucket of this rank's gradients, to be replaced by the sum over all ranks.
template <class T>
struct GradientBucket {
  /// Its place in the order of travel. It means the same tensors in every step of a `layout`.
  std::size_t index = 0;
  std::span<T> gradients{};
  /// On CUDA, where to enqueue the work.
  Stream stream{};
  /// From 0. A bucket policy that learns may move on to the next.
  int layout = 0;
  /// The step's, which the gradients carry as a factor.
  float loss_scale = 1;
  /// Of the tensors in it, in order.
  std::span<const std::string_view> names{};
};

namespace detail {

template <class P>
concept HasDevice = requires { DeviceTraits<typename P::Device>::has_streams; };

template <class P>
concept IsStreamed = DeviceTraits<typename P::Device>::has_streams;

template <class P, class T = float>
concept HasAllReduce =
    (IsStreamed<P> && requires(P& policy, std::span<T> data) {
      policy.all_reduce(data, Stream{});
    }) || (!IsStreamed<P> && requires(P& policy, std::span<T> data) { policy.all_reduce(data); });

template <class P>
concept HasBroadcast = (IsStreamed<P> && requires(P& policy, std::span<std::byte> data) {
                         policy.broadcast(data, 0, Stream{});
                       }) || (!IsStreamed<P> && requires(P& policy, std::span<std::byte> data) {
                         policy.broadcast(data, 0);
                       });

}  // namespace detail

/// Moves data between the ranks, in the memory of its `Device`. Its calls are collective, and
/// leave the same bits on every rank. On CUDA each takes a last argument, the `Stream` on which to
/// enqueue its work. It may also have:
///
/// - `Memory allocate(std::size_t bytes)`, for zeroed memory that it can reduce in place;
/// - `void reduce_bucket(const GradientBucket<T>&)`, to treat gradients apart from exact data;
/// - `void after_step(const StepReport&)`, to hear whether those gradients were applied;
/// - `reduce_scatter` and `all_gather`, as the shipped ones have, which halve sharding's traffic;
/// - `bool may_overlap() const`, on the host: false keeps all calls on the trainer's own thread;
/// - `void throw_if_failed()`, if enqueued work can fail later, and `void abort()` to stop it.
template <class P>
concept Communicator = detail::HasRole<P, role::Communicator> && detail::HasDevice<P> &&
                       detail::HasAllReduce<P> && detail::HasBroadcast<P>;

namespace detail {

template <>
struct Requirements<role::Communicator> {
  template <class P>
  static constexpr bool is_met = Communicator<P>;

  template <class P>
  static void explain() {
    if constexpr (!HasDevice<P>) {
      static_assert(never<P>, "ddp: a communicator needs `using Device = ddp::Cpu;`.");
    } else if constexpr (!HasAllReduce<P>) {
      static_assert(never<P>,
                    "ddp: a communicator needs `template <class T> void all_reduce(std::span<T>)`. "
                    "On CUDA, add a ddp::Stream.");
    } else {
      static_assert(never<P>,
                    "ddp: a communicator needs `void broadcast(std::span<std::byte>, int root)`. "
                    "On CUDA, add a ddp::Stream.");
    }
  }
};

}  // namespace detail
}  // namespace ddp

#pragma once

#include <algorithm>
#include <cstddef>
#include <span>
#include <string_view>

#include "ddp/count.hpp"
#include "ddp/detail/meta.hpp"
#include "ddp/detail/numeric.hpp"
#include "ddp/device/context.hpp"
#include "ddp/policy/role.hpp"
#include "ddp/policy/stream.hpp"

namespace ddp {

/// Returns the part of `data` that belongs to `rank` in a reduce-scatter or an all-gather. Shards
/// hold ceil(size / ranks) elements until the data runs out, so the last may be short or empty.
// NOLINTBEGIN(*-missing-std-forward)
template <std::ranges::contiguous_range Array>
  requires std::ranges::borrowed_range<Array>
[[nodiscard]] constexpr auto shard_of(Array&& data, Count rank, Count ranks) {
  const std::span all{std::ranges::data(data), std::ranges::size(data)};
  const std::size_t first = detail::shard_start(all.size(), rank, ranks);
  return all.subspan(first, detail::shard_start(all.size(), rank + 1, ranks) - first);
}
// NOLINTEND(*-missing-std-forward)

/// One bucket of this rank's gradients, to be replaced by the sum over all ranks.
template <class T>
struct GradientBucket {
  /// The bucket's position in the plan. Within a `layout`, it identifies the tensors. Buckets come
  /// in this order, except that those of a libtorch model come as autograd completes them.
  std::size_t index = 0;
  std::span<T> gradients{};
  /// On CUDA, the communicator enqueues its work on this stream.
  Stream stream{};
  /// This starts at 0, and rises when a `LearningBucketPolicy` changes the buckets.
  int layout = 0;
  /// The step's loss scale, by which the gradients have been multiplied.
  float loss_scale = 1;
  /// The names of the bucket's tensors, in order.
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
/// - `void after_step(const StepReport&)`, to learn whether those gradients were applied;
/// - `reduce_scatter` and `all_gather`, like those of `Host`, to halve sharding's traffic;
/// - `bool may_overlap() const`, on the host: false keeps all calls on the trainer's own thread;
/// - `void throw_if_failed()`, if enqueued work can fail later, and `void abort()` to stop it.
template <class P>
concept Communicator = detail::HasRole<P, role::Communicator> && detail::HasDevice<P> &&
                       detail::HasAllReduce<P> && detail::HasBroadcast<P>;

template <class P>
struct detail::Requirements<role::Communicator, P> {
  static constexpr bool is_met = Communicator<P>;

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

}  // namespace ddp

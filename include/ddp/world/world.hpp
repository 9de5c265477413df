#pragma once

#include <concepts>
#include <cstddef>
#include <cstdint>
#include <span>
#include <utility>
#include <vector>

#include "ddp/count.hpp"
#include "ddp/detail/bytes.hpp"
#include "ddp/detail/numeric.hpp"
#include "ddp/error.hpp"
#include "ddp/world/call.hpp"
#include "ddp/world/link.hpp"
#include "ddp/world/options.hpp"
#include "ddp/world/payload.hpp"
#include "ddp/world/star.hpp"
#include "ddp/world/supervisor.hpp"

namespace ddp {

class World;

namespace detail {

inline Supervisor& supervisor_of(World& world);
inline Star& star_of(World& world);

inline int checked_root(Count root, int size) {
  if (root < 0 || root >= size) {
    throw_error("cannot broadcast from rank ", root, ": the ranks are 0 to ", size - 1);
  }
  return static_cast<int>(root);
}

}  // namespace detail

/// One rank's view of a job. It must outlive the trainers, communicators and samplers made on it.
///
/// All ranks make the same collective calls in the same order. These here are for metrics and
/// settings. Each takes a value or a contiguous array, leaves it alone, and returns a result that
/// has the same bits on every rank: of the same type, or a `std::vector` for a view.
class World {
 public:
  /// `launch` and `launch_threads` make worlds.
  World(detail::Membership member, const LaunchOptions& options)
      : supervisor_{member.rank, member.size, std::move(member.heartbeat_links), options},
        star_{supervisor_, std::move(member.data_links)},
        restarts_{member.restarts} {}

  [[nodiscard]] int rank() const { return supervisor_.rank(); }
  [[nodiscard]] int size() const { return supervisor_.size(); }
  /// This rank's number among those on its machine. A launched job has one machine.
  [[nodiscard]] int local_rank() const { return rank(); }
  [[nodiscard]] int local_size() const { return size(); }
  /// How often this job has been started anew after a failure.
  [[nodiscard]] int restarts() const { return restarts_; }

  /// Returns when every rank has called it.
  void barrier() { star_.barrier({.name = "barrier"}); }

  /// The element-wise sum, added in rank order.
  template <detail::NumericPayload T>
    requires(!std::same_as<detail::ElementOf<T>, bool>)
  [[nodiscard]] detail::Received<T> sum(const T& x) {
    return reduce("sum", x, [](auto a, auto b) { return static_cast<decltype(a)>(a + b); });
  }

  /// The element-wise maximum. A NaN on any rank gives NaN.
  template <detail::NumericPayload T>
  [[nodiscard]] detail::Received<T> max(const T& x) {
    return reduce("max", x, [](auto a, auto b) {
      if (detail::is_nan(static_cast<double>(a))) return a;
      return detail::is_nan(static_cast<double>(b)) || a < b ? b : a;
    });
  }

  template <class Stored>
  [[nodiscard]] Stored sum(detail::Quantity<Stored> count) {
    return sum(Stored{count});
  }

  template <class Stored>
  [[nodiscard]] Stored max(detail::Quantity<Stored> count) {
    return max(Stored{count});
  }

  /// The root's `x`. A vector or a string may have any length on the other ranks.
  template <detail::Payload T>
  [[nodiscard]] detail::Received<T> broadcast(const T& x, Count root = 0) {
    detail::Call call = detail::call_on_any_length("broadcast", x);
    call.root = detail::checked_root(root, size());
    const ByteSpan own = rank() == call.root ? std::as_bytes(detail::elements_of(x)) : ByteSpan{};
    return detail::decode<T>(
        star_.combine(call, own, [&](detail::Bytes& result, int from, ByteSpan part) {
          if (from == call.root) result.assign(part.begin(), part.end());
        }));
  }

  /// Every rank's `x`, by rank. Vectors and strings may differ in length.
  template <detail::Payload T>
  [[nodiscard]] std::vector<detail::Received<T>> all_gather(const T& x) {
    std::vector<detail::Received<T>> gathered;
    for (const ByteSpan part : gather_bytes(detail::call_on_any_length("all_gather", x),
                                            std::as_bytes(detail::elements_of(x)))) {
      gathered.push_back(detail::decode<T>(part));
    }
    return gathered;
  }

  /// Throws the job's failure, if there is one. Collective calls do so by themselves; this is for
  /// long computations, and for the waiting loops of a communicator. Any thread may call it.
  void throw_if_failed() const { supervisor_.throw_if_failed(); }

 private:
  using ByteSpan = std::span<const std::byte>;

  friend detail::Supervisor& detail::supervisor_of(World& world);
  friend detail::Star& detail::star_of(World& world);

  template <class T, class Operation>
  detail::Received<T> reduce(detail::CallName name, const T& x, Operation operation) {
    using Element = detail::ElementOf<T>;
    const ByteSpan own = std::as_bytes(detail::elements_of(x));
    const auto fold = [&](detail::Bytes& result, int /*rank*/, ByteSpan part) {
      for (std::size_t i = 0; i < own.size() / sizeof(Element); ++i) {
        const Element folded =
            operation(detail::read_as<Element>(result, i), detail::read_as<Element>(part, i));
        detail::copy_bytes(detail::bytes_of(folded), &result[i * sizeof(Element)]);
      }
    };
    return detail::decode<T>(star_.combine(detail::call_on<Element>(name, own.size()), own, fold));
  }

  /// Each part travels behind its length, and the hub joins them.
  std::vector<ByteSpan> gather_bytes(const detail::Call& call, ByteSpan own) {
    const std::uint64_t length = own.size();
    detail::Bytes framed(sizeof length + own.size());
    detail::copy_bytes(detail::bytes_of(length), framed.data());
    detail::copy_bytes(own, framed.data() + sizeof length);
    ByteSpan rest = star_.combine(call, framed, [](detail::Bytes& result, int, ByteSpan part) {
      result.insert(result.end(), part.begin(), part.end());
    });
    std::vector<ByteSpan> parts;
    while (!rest.empty()) {
      parts.push_back(rest.subspan(sizeof length, detail::read_as<std::uint64_t>(rest)));
      rest = rest.subspan(sizeof length + parts.back().size());
    }
    return parts;
  }

  mutable detail::Supervisor supervisor_;  // It synchronises itself.
  detail::Star star_;
  int restarts_;
};

namespace detail {

inline Supervisor& supervisor_of(World& world) { return world.supervisor_; }
inline Star& star_of(World& world) { return world.star_; }

}  // namespace detail
}  // namespace ddp

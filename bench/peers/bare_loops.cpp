// These loops give the hardware limits for bench/compare. They run on two ranks, move the bytes of
// an all-reduce or of a step, and check nothing. `bare_loops WORK ELEMENTS...` prints the
// seconds for each size, with or without prefetching, whichever is faster. It is built with
// -march=native.
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <iostream>
#include <map>
#include <span>
#include <string>
#include <vector>

#include <ddp/device/cpu/streaming.hpp>

#include "bench/all_reduce_trials.hpp"
#include "bench/cores.hpp"
#include "bench/peers/pages.hpp"
#include "bench/timing.hpp"

namespace {

/// A cache line.
using Line [[gnu::vector_size(64)]] = float;
constexpr std::size_t lanes = sizeof(Line) / sizeof(float);

/// This process and a forked child, which share the memory that was mapped as shared before the
/// fork.
class Pair {
 public:
  Pair() { bench::take_a_core(rank()); }

  [[nodiscard]] int rank() const { return child_ == 0 ? 1 : 0; }

  void meet() {
    ++rounds_;
    seat(rank()).round.store(rounds_, std::memory_order_release);
    while (seat(1 - rank()).round.load(std::memory_order_acquire) < rounds_) {
    }
  }

  std::vector<double> max(std::vector<double> seconds) {
    std::ranges::copy(seconds, seat(rank()).seconds.begin());
    meet();
    for (std::size_t i = 0; i < seconds.size(); ++i)
      seconds[i] = std::max(seconds[i], seat(1 - rank()).seconds.at(i));
    meet();
    return seconds;
  }

 private:
  struct Seat {
    alignas(Line) std::atomic<std::int64_t> round;
    alignas(Line) std::array<double, 4096> seconds;
  };

  Seat& seat(int of) { return seats_[static_cast<std::size_t>(of)]; }

  std::span<Seat> seats_ = bench::huge_array<Seat>(2, MAP_SHARED);
  pid_t child_ = ::fork();
  std::int64_t rounds_ = 0;
};

/// The prefetching variant fetches this many lines ahead.
template <std::size_t Ahead>
void prefetch(const auto*... lines) {
  if (Ahead > 0) (__builtin_prefetch(lines + Ahead), ...);
}

/// Each rank sums half of both arrays, and writes that to both.
template <std::size_t Ahead>
double all_reduce(Pair& pair, std::span<Line> shared, std::size_t elements) {
  const std::size_t lines = (elements + lanes - 1) / lanes;
  const auto rank = static_cast<std::size_t>(pair.rank());
  Line* own = &shared[shared.size() / 2 * rank];
  Line* other = &shared[shared.size() / 2 * (1 - rank)];
  const auto sum = [&](std::span<float> /*data*/) {
    pair.meet();
    for (std::size_t i = lines * rank / 2; i < lines * (rank + 1) / 2; ++i) {
      prefetch<Ahead>(own + i, other + i);
      own[i] = other[i] = own[i] + other[i];
    }
    pair.meet();
  };
  return bench::time_all_reduce(
      {reinterpret_cast<float*>(own), elements}, [&] { pair.meet(); }, sum,
      [&](const auto& seconds) { return pair.max(seconds); });
}

/// Moves the bytes of a step. A rank zeroes its gradients, and sums its half of both ranks', which
/// under ZeRO only it gets. It then updates that half of its values and of two moments, and writes
/// the values to the other rank.
template <std::size_t Ahead, bool IsSharded>
double step(Pair& pair, std::span<Line> shared, std::size_t elements) {
  const std::size_t half = elements / lanes / 2;
  const auto rank = static_cast<std::size_t>(pair.rank());
  const auto array = [&](std::size_t index) { return &shared[shared.size() / 4 * index]; };
  const std::span<Line> all_grads{array(rank), 2 * half};
  Line* grads = array(rank) + half * rank;
  Line* other_grads = array(1 - rank) + half * rank;
  Line* values = array(2 + rank) + half * rank;
  Line* other_values = array(3 - rank) + half * rank;
  Line* means = bench::huge_array<Line>(2 * half + 17, MAP_PRIVATE).data();
  Line* squares = means + half + 17;  // The padding avoids cache set conflicts.

  const auto zero = [=] {
    ddp::detail::zero_by_streaming(std::as_writable_bytes(all_grads));
    ddp::detail::finish_streaming();
  };
  const auto sum_and_update = [=, &pair] {
    Line total{};
    for (std::size_t i = 0; i < half; ++i) {
      prefetch<Ahead>(grads + i, other_grads + i);
      const Line sum = grads[i] + other_grads[i];
      total += sum;
      grads[i] = sum;
      if (!IsSharded) other_grads[i] = sum;
    }
    pair.meet();
    for (std::size_t i = 0; i < half; ++i) {
      prefetch<Ahead>(grads + i, values + i, other_values + i, means + i, squares + i);
      const Line grad = grads[i] + total;
      means[i] += grad;
      squares[i] += grad;
      other_values[i] = values[i] += grad;
    }
  };
  return bench::median_of_trials([&] {
    pair.meet();
    const double zeroing = bench::seconds_of(zero);
    std::ranges::fill(all_grads, Line{} + 0.5F);
    pair.meet();
    return pair.max({zeroing + bench::seconds_of(sum_and_update)}).front();
  });
}

}  // namespace

int main(int argc, char** argv) {
  using Loop = double (*)(Pair&, std::span<Line>, std::size_t);
  const std::map<std::string, std::array<Loop, 2>> works{
      {"all_reduce", {all_reduce<0>, all_reduce<32>}},
      {"flat", {step<0, false>, step<32, false>}},
      {"zero1", {step<0, true>, step<32, true>}}};
  const auto [plain, prefetching] = works.at(argv[1]);
  std::vector<std::size_t> sizes;
  for (const char* elements : std::span{argv + 2, argv + argc})
    sizes.push_back(std::stoul(elements));

  const std::size_t arrays = plain == all_reduce<0> ? 2 : 4;
  const auto shared =
      bench::huge_array<Line>(arrays * (std::ranges::max(sizes) / lanes + 17), MAP_SHARED);
  Pair pair;
  for (const std::size_t size : sizes) {
    const double without = plain(pair, shared, size);
    const double seconds = std::min(without, prefetching(pair, shared, size));
    if (pair.rank() == 0) std::cout << seconds << '\n';
  }
  ::wait(nullptr);
  return 0;
}

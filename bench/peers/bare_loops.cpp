// These loops give the hardware limits for bench/compare. They run on two ranks, move the bytes of
// an all-reduce or of an update, and check nothing. `bare_loops WORK ELEMENTS...` prints the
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

/// Reads the gradients, as for the norm. Then it reads them again, reads and writes three `float`
/// arrays, and if the gradients are narrow writes narrow values too.
template <std::size_t Ahead, std::size_t GradientBytes>
double update(Pair& pair, std::span<Line> /*shared*/, std::size_t elements) {
  constexpr std::size_t spread = sizeof(float) / GradientBytes;
  const std::size_t lines = elements / lanes;
  const std::size_t pitch = lines + 17;  // The padding avoids cache set conflicts.
  Line* grads = bench::huge_array<Line>(5 * pitch, MAP_PRIVATE).data();
  Line* values = grads + pitch;
  Line* means = values + pitch;
  Line* squares = means + pitch;
  Line* narrow = squares + pitch;
  const auto passes = [=] {
    Line total{};
    for (std::size_t i = 0; i < lines / spread; ++i) {
      prefetch<Ahead>(grads + i);
      total += grads[i];
    }
    for (std::size_t i = 0; i < lines / spread; ++i) {
      prefetch<Ahead>(grads + i);
      const Line grad = grads[i] + total;
      for (std::size_t k = spread * i; k < spread * (i + 1); ++k) {
        prefetch<Ahead>(values + k, means + k, squares + k);
        values[k] += grad;
        means[k] += grad;
        squares[k] += grad;
      }
      if (spread == 1) continue;
      prefetch<Ahead>(narrow + i);
      narrow[i] = grad;
    }
  };
  return bench::median_of_trials([&] {
    std::fill_n(grads, lines / spread, Line{} + 0.5F);
    pair.meet();
    return pair.max({bench::seconds_of(passes)}).front();
  });
}

}  // namespace

int main(int argc, char** argv) {
  using Loop = double (*)(Pair&, std::span<Line>, std::size_t);
  const std::map<std::string, std::array<Loop, 2>> works{
      {"all_reduce", {all_reduce<0>, all_reduce<32>}},
      {"update_fp32", {update<0, 4>, update<32, 4>}},
      {"update_bf16", {update<0, 2>, update<32, 2>}}};
  const auto [plain, prefetching] = works.at(argv[1]);
  std::vector<std::size_t> sizes;
  for (const char* elements : std::span{argv + 2, argv + argc})
    sizes.push_back(std::stoul(elements));

  const auto shared =
      bench::huge_array<Line>(2 * (std::ranges::max(sizes) / lanes + 17), MAP_SHARED);
  Pair pair;
  for (const std::size_t size : sizes) {
    const double without = plain(pair, shared, size);
    const double seconds = std::min(without, prefetching(pair, shared, size));
    if (pair.rank() == 0) std::cout << seconds << '\n';
  }
  ::wait(nullptr);
  return 0;
}

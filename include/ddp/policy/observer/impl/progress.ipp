#pragma once

#include <unistd.h>

#include <algorithm>
#include <cmath>
#include <utility>

#include "ddp/detail/clock.hpp"
#include "ddp/detail/text.hpp"
#include "ddp/error.hpp"
#include "ddp/policy/observer/progress.hpp"

namespace ddp {
namespace detail {

inline bool is_terminal(const std::ostream* out) {
  return (out == &std::cout && ::isatty(STDOUT_FILENO) == 1) ||
         (out == &std::cerr && ::isatty(STDERR_FILENO) == 1);
}

}  // namespace detail

DDP_DECL Progress::Progress(ProgressOptions options)
    : options_{std::move(options)},
      in_place_{options_.in_place.value_or(detail::is_terminal(options_.log))} {
  detail::require_at_least(0, options_.total_steps, "a progress line", "total_steps");
}

DDP_DECL void Progress::after_step(const FinishedStep& step) {
  if (step.world.rank() != 0 || options_.log == nullptr) return;

  // What came before the first step, such as loading a checkpoint, does not recur.
  const bool is_first = all_.updates == 0;
  const detail::Seconds time =
      step.times.total() - (is_first ? step.times.outside : detail::Seconds{});
  all_.time += time;
  recent_.time += time;
  if (!step.report.updated) return;
  for (Totals* totals : {&all_, &recent_}) {
    ++totals->updates;
    totals->count += step.report.count;
    totals->idle_shares += step.idle_share;
    totals->loss += step.report.loss * step.report.count;
  }

  const bool is_last = step.steps == options_.total_steps;
  if (!is_first && !is_last && !is_due(step.steps)) return;
  if (!line_) line_ = {options_.log, [](std::ostream* out) { *out << '\n' << std::flush; }};
  *line_ << (in_place_ ? "\r" + describe(step.steps) + "\x1b[K" : describe(step.steps));
  if (!in_place_ || is_last) line_.reset();
  options_.log->flush();
  recent_ = {};
}

DDP_DECL bool Progress::is_due(std::int64_t steps) const {
  if (in_place_) return recent_.time >= std::chrono::milliseconds{250};
  const std::int64_t total = options_.total_steps;
  return recent_.time >= std::chrono::seconds{total > 0 ? 30 : 10} ||
         (total > 0 && steps % std::max<std::int64_t>(1, total / 20) == 0);
}

DDP_DECL std::string Progress::describe(std::int64_t steps) const {
  using detail::concat;
  using detail::Decimals;
  const std::int64_t total = options_.total_steps;
  const double seconds = std::max(all_.time.count(), 1e-9);
  const double speed = all_.count / seconds;
  std::string line = concat("step ", steps, total > 0 ? concat("/", total) : "", "  loss ",
                            Decimals{recent_.loss / recent_.count, 4}, "  ",
                            Decimals{speed, speed < 10 ? 2 : 0}, " ", options_.unit, "/s");
  if (recent_.idle_shares > 0) {
    line +=
        concat("  idle ",
               Decimals{100 * recent_.idle_shares / static_cast<double>(recent_.updates), 0}, "%");
  }
  if (steps > total) return line;
  const std::int64_t left = std::llround(seconds / static_cast<double>(all_.updates) *
                                         static_cast<double>(total - steps));
  return concat(line, "  ", left / 60, left % 60 < 10 ? ":0" : ":", left % 60, " left");
}

}  // namespace ddp

#include "examples/common/progress.hpp"

#include <algorithm>
#include <chrono>
#include <cmath>
#include <cstdint>
#include <iomanip>
#include <ios>
#include <sstream>

#include <ddp/step/step_report.hpp>

namespace common {

void Progress::show(std::int64_t step, const ddp::StepReport& report) {
  using namespace std::chrono_literals;
  tokens_ += report.count;
  recent_tokens_ += report.count;
  recent_loss_ += report.loss * report.count;

  const Clock::time_point now = Clock::now();
  const bool is_last = step == total_steps_;
  const bool is_due = is_terminal_ ? now - last_shown_ >= 250ms
                                   : step % std::max<std::int64_t>(1, total_steps_ / 20) == 0 ||
                                         now - last_shown_ >= 30s;
  if (!is_due && !is_last && step > resumed_steps_ + 1) return;

  const double seconds = std::chrono::duration<double>{now - start_}.count();
  const auto left = std::llround(seconds / static_cast<double>(step - resumed_steps_) *
                                 static_cast<double>(total_steps_ - step));
  std::ostringstream line;
  line << "step " << step << "/" << total_steps_ << "  loss " << std::fixed << std::setprecision(4)
       << recent_loss_ / recent_tokens_ << "  " << std::llround(tokens_ / seconds) << " tokens/s  "
       << left / 60 << ":" << std::setfill('0') << std::setw(2) << left % 60 << " left";
  if (is_terminal_) {
    *out_ << '\r' << line.str() << "\x1b[K" << (is_last ? "\n" : "") << std::flush;
  } else {
    *out_ << line.str() << '\n' << std::flush;
  }
  last_shown_ = now;
  recent_loss_ = 0;
  recent_tokens_ = 0;
}

}  // namespace common

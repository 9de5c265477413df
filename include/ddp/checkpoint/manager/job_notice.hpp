#pragma once

#include <memory>
#include <utility>

#include "ddp/detail/posix/stop_signal.hpp"
#include "ddp/world/elastic_context.hpp"
#include "ddp/world/supervisor.hpp"

namespace ddp::detail {

/// A `StopSignal` that an elastic job remembers from one generation to the next.
class JobNotice {
 public:
  explicit JobNotice(const Supervisor& supervisor) : supervisor_{&supervisor} {
    ElasticContext* elastic = supervisor.elastic();
    if (elastic == nullptr) return;
    elastic->notice.reset();
    has_come_ = elastic->was_given_notice;
  }

  JobNotice(const JobNotice&) = delete;
  JobNotice& operator=(const JobNotice&) = delete;

  ~JobNotice() {
    ElasticContext* elastic = supervisor_->elastic();
    if (elastic == nullptr) return;
    elastic->was_given_notice = has_come_;
    if (supervisor_->abort_state().is_regrouping()) elastic->notice = std::move(notice_);
  }

  [[nodiscard]] bool has_come() { return has_come_ = notice_->take() != 0 || has_come_; }
  /// For when any rank has had it.
  void acknowledge() {
    has_come_ = true;
    if (!std::exchange(is_acknowledged_, true)) StopSignal::listen_for_good();
  }

 private:
  const Supervisor* supervisor_;
  std::unique_ptr<StopSignal> notice_ = std::make_unique<StopSignal>();
  bool has_come_ = false;
  bool is_acknowledged_ = false;
};

}  // namespace ddp::detail

#pragma once

#include <memory>
#include <utility>

#include "ddp/detail/posix/notice.hpp"
#include "ddp/world/supervisor.hpp"
#include "ddp/world/tenure.hpp"

namespace ddp::detail {

/// A `Notice` that an elastic job remembers from one generation to the next.
class JobNotice {
 public:
  explicit JobNotice(const Supervisor& supervisor) : supervisor_{&supervisor} {
    Tenure* tenure = supervisor.tenure();
    if (tenure == nullptr) return;
    tenure->notice.reset();
    has_come_ = tenure->was_given_notice;
  }

  JobNotice(const JobNotice&) = delete;
  JobNotice& operator=(const JobNotice&) = delete;

  ~JobNotice() {
    Tenure* tenure = supervisor_->tenure();
    if (tenure == nullptr) return;
    tenure->was_given_notice = has_come_;
    if (supervisor_->verdict().is_regrouping()) tenure->notice = std::move(notice_);
  }

  [[nodiscard]] bool has_come() { return has_come_ = notice_->take() != 0 || has_come_; }
  /// For when any rank has had it.
  void acknowledge() {
    has_come_ = true;
    if (!std::exchange(is_acknowledged_, true)) Notice::listen_for_good();
  }

 private:
  const Supervisor* supervisor_;
  std::unique_ptr<Notice> notice_ = std::make_unique<Notice>();
  bool has_come_ = false;
  bool is_acknowledged_ = false;
};

}  // namespace ddp::detail

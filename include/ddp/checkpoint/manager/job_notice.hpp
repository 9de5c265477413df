#pragma once

#include <memory>
#include <utility>

#include "ddp/detail/posix/notice.hpp"
#include "ddp/world/supervisor.hpp"
#include "ddp/world/tenure.hpp"

namespace ddp::detail {

/// A `Notice` that a regrouping passes on to the next one that this process makes.
class JobNotice {
 public:
  explicit JobNotice(const Supervisor& supervisor) : supervisor_{&supervisor} {
    Tenure* tenure = supervisor.tenure();
    if (tenure == nullptr) return;
    tenure->notice.reset();
    has_come_ = std::exchange(tenure->was_given_notice, false);
  }

  JobNotice(const JobNotice&) = delete;
  JobNotice& operator=(const JobNotice&) = delete;

  ~JobNotice() {
    if (!supervisor_->verdict().is_regrouping()) return;
    supervisor_->tenure()->notice = std::move(notice_);
    supervisor_->tenure()->was_given_notice = has_come_;
  }

  [[nodiscard]] bool has_come() { return has_come_ = notice_->take() != 0 || has_come_; }

 private:
  const Supervisor* supervisor_;
  std::unique_ptr<Notice> notice_ = std::make_unique<Notice>();
  bool has_come_ = false;
};

}  // namespace ddp::detail

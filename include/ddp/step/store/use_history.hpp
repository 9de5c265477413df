#pragma once

#include <algorithm>
#include <cstddef>
#include <span>
#include <utility>
#include <vector>

namespace ddp::detail {

/// Predicts which buckets a pass will use next, from the order in which the last one did. Sets of
/// buckets are sorted.
class UseHistory {
 public:
  using Buckets = std::span<const std::size_t>;

  /// Records the set that is used now. Returns the next set that holds any other bucket, or nothing
  /// if this pass has differed from the last one.
  Buckets advance(Buckets now) {
    const std::size_t place = current_.size();
    current_.append(now);
    if (place >= last_.size() ||
        !std::equal(now.begin(), now.end(), last_[place].begin(), last_[place].end()))
      return {};
    for (std::size_t ahead = place + 1; ahead < std::min(last_.size(), place + horizon); ++ahead) {
      const Buckets next = last_[ahead];
      if (!std::includes(now.begin(), now.end(), next.begin(), next.end())) return next;
    }
    return {};
  }

  /// Keeps this pass's order for the next one, unless it used nothing.
  void end_pass() {
    if (current_.size() > 0) std::swap(last_, current_);
    current_.clear();
  }

 private:
  /// The number of uses that `advance` looks ahead.
  static constexpr std::size_t horizon = 64;

  class Sets {
   public:
    [[nodiscard]] std::size_t size() const { return starts_.size() - 1; }
    Buckets operator[](std::size_t i) const {
      return Buckets{members_}.subspan(starts_[i], starts_[i + 1] - starts_[i]);
    }

    void append(Buckets set) {
      members_.insert(members_.end(), set.begin(), set.end());
      starts_.push_back(members_.size());
    }

    void clear() {
      members_.clear();
      starts_.resize(1);
    }

   private:
    std::vector<std::size_t> members_;
    std::vector<std::size_t> starts_{0};
  };

  Sets last_;
  Sets current_;
};

}  // namespace ddp::detail

#pragma once

#include <cstdint>
#include <utility>

#include "ddp/detail/function_ref.hpp"
#include "ddp/model/shard_handle.hpp"

namespace ddp {

class ValueGuard;

namespace detail {

/// Makes sharded values exist for a while.
class ValueLender {
 public:
  /// Calls its argument with each `Parameter`'s shard.
  using List = FunctionRef<void(FunctionRef<void(const ShardHandle&)>)>;
  using Loan = std::uint64_t;

  ValueLender() = default;
  ValueLender(const ValueLender&) = delete;
  ValueLender& operator=(const ValueLender&) = delete;
  virtual ~ValueLender() = default;

  virtual Loan lend(List list) = 0;
  virtual void take_back(Loan loan) noexcept = 0;
};

inline ValueGuard borrow_values(ValueLender& lender, ValueLender::List list);

}  // namespace detail

/// While it lives, the values that `Backward::use` named exist. Keep it within its closure.
class [[nodiscard]] ValueGuard {
 public:
  ValueGuard() = default;
  ValueGuard(const ValueGuard&) = delete;
  ValueGuard& operator=(const ValueGuard&) = delete;
  ValueGuard(ValueGuard&& other) noexcept
      : lender_{std::exchange(other.lender_, nullptr)}, loan_{other.loan_} {}
  ValueGuard& operator=(ValueGuard&& other) noexcept {
    const ValueGuard old = std::move(*this);
    lender_ = std::exchange(other.lender_, nullptr);
    loan_ = other.loan_;
    return *this;
  }

  ~ValueGuard() {
    if (lender_ != nullptr) lender_->take_back(loan_);
  }

 private:
  friend ValueGuard detail::borrow_values(detail::ValueLender& lender,
                                          detail::ValueLender::List list);

  ValueGuard(detail::ValueLender& lender, detail::ValueLender::List list)
      : lender_{&lender}, loan_{lender.lend(list)} {}

  detail::ValueLender* lender_ = nullptr;
  detail::ValueLender::Loan loan_ = 0;
};

inline ValueGuard detail::borrow_values(ValueLender& lender, ValueLender::List list) {
  return {lender, list};
}

}  // namespace ddp

#pragma once

#include <cstdint>
#include <utility>

#include "ddp/detail/function_ref.hpp"
#include "ddp/model/lease.hpp"

namespace ddp {
namespace detail {

/// Makes sharded values exist for a while.
class ValueLender {
 public:
  /// Calls its argument with each `Parameter`'s lease.
  using List = FunctionRef<void(FunctionRef<void(const Lease&)>)>;
  using Loan = std::uint64_t;

  ValueLender() = default;
  ValueLender(const ValueLender&) = delete;
  ValueLender& operator=(const ValueLender&) = delete;
  virtual ~ValueLender() = default;

  virtual Loan lend(List list) = 0;
  virtual void take_back(Loan loan) noexcept = 0;
};

}  // namespace detail

/// While it lives, the values that `Backward::use` named exist. Keep it within its closure.
class [[nodiscard]] ValueGuard {
 public:
  ValueGuard() = default;
  /// `Backward::use` makes these.
  ValueGuard(detail::ValueLender& lender, detail::ValueLender::List list)
      : lender_{&lender}, loan_{lender.lend(list)} {}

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
  detail::ValueLender* lender_ = nullptr;
  detail::ValueLender::Loan loan_ = 0;
};

}  // namespace ddp

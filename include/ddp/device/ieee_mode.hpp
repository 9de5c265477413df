#pragma once

#include <cstdint>

namespace ddp::detail {

/// While it lives, this thread rounds to nearest, keeps subnormals and traps on nothing. Linking
/// any object with `-ffast-math` makes a whole process flush subnormals to zero, and a rank that
/// did so would drift from the others.
class IeeeMode {
 public:
  IeeeMode() {
    if (was_nonstandard()) write(standard);
  }
  IeeeMode(const IeeeMode&) = delete;
  IeeeMode& operator=(const IeeeMode&) = delete;
  ~IeeeMode() {
    if (was_nonstandard()) write(previous_);
  }

 private:
#if defined(__x86_64__)
  using Register = std::uint32_t;
  static constexpr Register standard = 0x1f80;
  static constexpr Register status_flags = 0x3f;

  static Register read() {
    Register value = 0;  // NOLINT(misc-const-correctness)
    asm volatile("stmxcsr %0" : "=m"(value));
    return value;
  }
  static void write(Register value) { asm volatile("ldmxcsr %0" : : "m"(value) : "memory"); }
#elif defined(__aarch64__)
  using Register = std::uint64_t;
  static constexpr Register standard = 0;
  static constexpr Register status_flags = 0;

  static Register read() {
    Register value = 0;
    asm volatile("mrs %0, fpcr" : "=r"(value));
    return value;
  }
  static void write(Register value) { asm volatile("msr fpcr, %0" : : "r"(value) : "memory"); }
#else
#error "ddp supports x86-64 and AArch64."
#endif

  [[nodiscard]] bool was_nonstandard() const { return (previous_ & ~status_flags) != standard; }

  Register previous_ = read();
};

}  // namespace ddp::detail

// A CPU that adds up the time of the kernels that take fingerprints.
#pragma once

#include <ddp/ddp.hpp>

#include "bench/timing.hpp"

namespace bench {

struct TimedCpu {
  static inline double seconds = 0;  // NOLINT(*-non-const-global-variables): a rank is a process.
};

struct TimedHost : ddp::Host {
  using Device = TimedCpu;
  using Host::Host;
};

}  // namespace bench

template <>
class ddp::detail::Driver<bench::TimedCpu> : public Driver<Cpu> {
 public:
  using Driver<Cpu>::Driver;

  template <class Word>
  static void fingerprint(const FingerprintJob& job) {
    bench::TimedCpu::seconds += bench::seconds_of([&] { Driver<Cpu>::fingerprint<Word>(job); });
  }
};

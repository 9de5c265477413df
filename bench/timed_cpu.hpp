// A CPU that adds up the time of the kernels that take fingerprints.
#pragma once

#include <cstddef>
#include <memory>

#include <ddp/ddp.hpp>
#include <ddp/device/cpu/cpu_backend.hpp>
#include <ddp/device/typed_backend.hpp>

#include "bench/timing.hpp"

namespace bench {

struct TimedCpu {
  static inline double seconds = 0;  // NOLINT(*-non-const-global-variables): a rank is a process.
};

struct TimedHost : ddp::Host {
  using Device = TimedCpu;
  using Host::Host;
};

template <class Value, class Wire>
class TimedBackend : public ddp::detail::TypedBackend<ddp::detail::CpuBackend, Value, Wire> {
  using Base = ddp::detail::TypedBackend<ddp::detail::CpuBackend, Value, Wire>;

 public:
  using Base::Base;

  static std::unique_ptr<ddp::detail::Backend> make(const ddp::detail::DeviceContext& context) {
    return std::make_unique<TimedBackend>(context);
  }

  void fingerprint(const ddp::detail::FingerprintJob& job, std::size_t element_bytes) override {
    TimedCpu::seconds += seconds_of([&] { Base::fingerprint(job, element_bytes); });
  }
};

}  // namespace bench

template <>
inline constexpr bool ddp::detail::is_shared_memory_communicator<bench::TimedHost> = true;

template <>
struct ddp::detail::DeviceTraits<bench::TimedCpu> : DeviceTraits<Cpu> {
  template <class Value, class Wire>
  static constexpr auto make_backend = &bench::TimedBackend<Value, Wire>::make;
};

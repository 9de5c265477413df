#pragma once

#include <chrono>

#include "ddp/scaling/hardware.hpp"

/// These are the vendors' published peaks. This project has measured none of them.
namespace ddp::scaling {

inline constexpr Gpu a100{.memory = 80e9,
                          .memory_bandwidth = 2039e9,
                          .flops = 312e12,
                          .source = "NVIDIA's A100 datasheet, 80 GB SXM"};

inline constexpr Gpu h100{.memory = 80e9,
                          .memory_bandwidth = 3350e9,
                          .flops = 989.4e12,
                          .source = "NVIDIA's H100 datasheet, SXM, without sparsity"};

inline constexpr Link nvlink3{
    .latency = std::chrono::nanoseconds{3400},
    .bandwidth = 300e9,
    .source = "half of the A100 datasheet's 600 GB/s both ways; latency from NCCL's tuning.cc"};

inline constexpr Link nvlink4{
    .latency = std::chrono::nanoseconds{3400},
    .bandwidth = 450e9,
    .source = "half of the H100 datasheet's 900 GB/s both ways; latency from NCCL's tuning.cc"};

inline constexpr Link infiniband_hdr{
    .latency = std::chrono::microseconds{14},
    .bandwidth = 8 * 200e9 / 8,
    .source = "a DGX A100's 8 ports of 200 Gb/s; latency from NCCL's tuning.cc"};

inline constexpr Link infiniband_ndr{
    .latency = std::chrono::microseconds{14},
    .bandwidth = 8 * 400e9 / 8,
    .source = "a DGX H100's 8 ports of 400 Gb/s; latency from NCCL's tuning.cc"};

inline constexpr Link ethernet{
    .latency = std::chrono::microseconds{50},
    .bandwidth = 100e9 / 8,
    .source = "an EC2 P3dn's 100 Gb/s; half a round trip on EC2, as Scalable Logic timed it"};

inline constexpr Cluster dgx_a100{a100, {nvlink3, infiniband_hdr}};
inline constexpr Cluster dgx_h100{h100, {nvlink4, infiniband_ndr}};

}  // namespace ddp::scaling

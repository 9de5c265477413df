#pragma once

#include <cstdint>
#include <vector>

#include <ddp/ddp.hpp>

/// The schedule of Huang et al. (arXiv:1811.06965): all forward passes, and then all backward
/// passes. A rank keeps the activations of every micro-batch.
struct GPipe {
  using Role = ddp::role::Pipelining;

  static std::vector<ddp::PipelineAction> actions(const ddp::PipelineContext& context) {
    using Kind = ddp::PipelineAction::Kind;
    std::vector<ddp::PipelineAction> list;
    const auto add = [&](Kind kind, int stage) {
      for (std::int64_t i = 0; i < context.micro_batches; ++i) list.push_back({kind, stage, i});
    };
    int stage = context.rank;
    for (; stage < context.stages; stage += context.ranks) add(Kind::forward, stage);
    while ((stage -= context.ranks) >= 0) add(Kind::backward, stage);
    return list;
  }
};

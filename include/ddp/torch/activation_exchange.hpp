#pragma once

#include <ATen/ATen.h>

#include <algorithm>
#include <cstdint>
#include <functional>
#include <memory>
#include <utility>
#include <vector>

#include "ddp/detail/numeric.hpp"
#include "ddp/error.hpp"
#include "ddp/torch/collectives.hpp"
#include "ddp/torch/linear_map.hpp"
#include "ddp/world/world.hpp"

namespace ddp::detail {

/// Moves activations within a tensor group, as operations of autograd. Each is collective, and so
/// is its backward pass. Copies share one communicator.
class ActivationExchange {
 public:
  /// Collective.
  template <class C>
  static ActivationExchange with(World& group) {
    const auto peers = std::make_shared<C>(group);
    return ActivationExchange{std::make_shared<const Calls>(
        Calls{&group, [peers](const at::Tensor& x) { peers->all_reduce(x); },
              [peers](const at::Tensor& x) { peers->reduce_scatter(x); },
              [peers](const at::Tensor& x) { peers->all_gather(x); }})};
  }

  /// Returns the sum of the ranks' tensors. All ranks then compute the same from it.
  [[nodiscard]] at::Tensor sum(const at::Tensor& x) const {
    return LinearMap::of(x, summing(), keep);
  }

  /// Returns `x`, from which each rank then computes something else. So its gradient is a sum.
  [[nodiscard]] at::Tensor share(const at::Tensor& x) const {
    return LinearMap::of(x, keep, summing());
  }

  /// Returns this rank's positions of the sum, along a dimension.
  [[nodiscard]] at::Tensor scatter_sum(const at::Tensor& x, std::int64_t dimension) const {
    const Sequence sequence{calls_, dimension, length_of(x, dimension)};
    return LinearMap::of(x, std::bind_front(&Sequence::scatter_sum, sequence),
                         std::bind_front(&Sequence::gather, sequence));
  }

  /// Returns all ranks' positions along a dimension.
  [[nodiscard]] at::Tensor gather(const at::Tensor& x, std::int64_t dimension) const {
    const Sequence sequence{calls_, dimension, calls_->group->sum(length_of(x, dimension))};
    if (x.size(dimension) != sequence.size()) {
      throw_error("with sequence parallelism, this rank must have ", sequence.size(), " of the ",
                  sequence.length, " positions, not ", x.size(dimension), "; see sequence_part()");
    }
    return LinearMap::of(x, std::bind_front(&Sequence::gather, sequence),
                         std::bind_front(&Sequence::scatter_sum, sequence));
  }

  /// Returns a view of this rank's positions. It is not collective.
  [[nodiscard]] at::Tensor own_positions(const at::Tensor& x, std::int64_t dimension) const {
    const Sequence sequence{calls_, dimension, length_of(x, dimension)};
    return x.narrow(dimension, sequence.start(), sequence.size());
  }

 private:
  struct Calls {
    World* group;
    std::function<void(const at::Tensor&)> all_reduce, reduce_scatter, all_gather;
  };

  /// A dimension whose positions are dealt as by `shard_of`. They travel as the first dimension,
  /// padded to equal shards.
  struct Sequence {
    std::shared_ptr<const Calls> calls;
    std::int64_t dimension;
    std::int64_t length;

    [[nodiscard]] std::int64_t each() const {
      return divide_up<std::int64_t>(length, calls->group->size());
    }
    [[nodiscard]] std::int64_t start() const {
      return std::min(length, each() * calls->group->rank());
    }
    [[nodiscard]] std::int64_t size() const { return std::min(each(), length - start()); }

    [[nodiscard]] at::Tensor scatter_sum(const at::Tensor& x) const {
      const at::Tensor all = padded(x, 0);
      calls->reduce_scatter(all);
      return unpadded(all, start(), size());
    }

    [[nodiscard]] at::Tensor gather(const at::Tensor& x) const {
      const at::Tensor all = padded(x, start());
      calls->all_gather(all);
      return unpadded(all, 0, length);
    }

    [[nodiscard]] at::Tensor padded(const at::Tensor& x, std::int64_t first) const {
      const at::Tensor moved = x.movedim(dimension, 0);
      std::vector<std::int64_t> extents = moved.sizes().vec();
      extents.front() = each() * calls->group->size();
      at::Tensor all = x.new_empty(extents);
      all.narrow(0, first, moved.size(0)).copy_(moved);
      all.slice(0, length).zero_();
      return all;
    }

    [[nodiscard]] at::Tensor unpadded(const at::Tensor& all, std::int64_t first,
                                      std::int64_t count) const {
      return all.narrow(0, first, count).movedim(0, dimension).clone(at::MemoryFormat::Contiguous);
    }
  };

  explicit ActivationExchange(std::shared_ptr<const Calls> calls) : calls_{std::move(calls)} {}

  static std::int64_t length_of(const at::Tensor& x, std::int64_t dimension) {
    if (dimension < -x.dim() || dimension >= x.dim())
      throw_error("the sequence_dimension is ", dimension, ", but an activation has ", x.dim(),
                  " dimensions");
    return x.size(dimension);
  }

  static at::Tensor keep(const at::Tensor& x) { return x; }

  [[nodiscard]] LinearMap::Function summing() const {
    return [calls = calls_](const at::Tensor& x) {
      at::Tensor total = x.clone(at::MemoryFormat::Contiguous);
      calls->all_reduce(total);
      return total;
    };
  }

  std::shared_ptr<const Calls> calls_;
};

}  // namespace ddp::detail

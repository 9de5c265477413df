#pragma once

#include <algorithm>
#include <bit>
#include <cmath>
#include <numeric>
#include <span>

#include "ddp/checkpoint/state_visitor.hpp"
#include "ddp/data/mixture.hpp"
#include "ddp/data/permutation.hpp"
#include "ddp/data/seed.hpp"
#include "ddp/detail/numeric.hpp"
#include "ddp/detail/quoted.hpp"
#include "ddp/detail/text.hpp"
#include "ddp/error.hpp"

namespace ddp::detail {

inline constexpr std::int64_t max_mixture_sets = 1024;
inline constexpr std::int64_t max_mixture_samples = std::int64_t{1} << 62U;
inline constexpr std::int64_t whole_sample = std::int64_t{1} << 50U;

/// Returns integers that are in proportion to the weights, and sum to `whole_sample`. No
/// floating-point operation rounds here, so every machine gets the same result.
inline std::vector<std::int64_t> shares_of_weights(const std::vector<double>& weights) {
  __extension__ using Int128 = __int128;
  const auto largest = std::max_element(weights.begin(), weights.end());
  const int shift = 51 - std::ilogb(*largest);  // Each is then below 2^52, and the sum below 2^62.
  std::vector<std::int64_t> shares;
  shares.reserve(weights.size());
  for (const double weight : weights)
    shares.push_back(static_cast<std::int64_t>(std::ldexp(weight, shift)));
  const std::int64_t sum = std::accumulate(shares.begin(), shares.end(), std::int64_t{0});
  std::int64_t rest = whole_sample;
  for (std::int64_t& share : shares) {
    share = static_cast<std::int64_t>(Int128{share} * whole_sample / sum);
    rest -= share;
  }
  shares[static_cast<std::size_t>(largest - weights.begin())] += rest;
  return shares;
}

DDP_DECL Mixture::Mixture(const std::vector<WeightedSet>& sets, std::int64_t seed, bool shuffle)
    : seed_{seed},
      shuffle_{shuffle},
      identity_{seed},
      starts_{0},
      credits_(sets.size()),
      dealt_(sets.size()) {
  if (sets.empty() || std::ssize(sets) > max_mixture_sets)
    throw_error("a mixture needs from 1 to ", max_mixture_sets, " data sets, not ", sets.size());
  for (const auto& [size, weight] : sets) {
    if (size < 0)
      throw_error("data set ", sizes_.size(), " of a mixture cannot have ", size, " samples");
    if (size > max_mixture_samples - samples())
      throw_error("the data sets of a mixture can have at most 2^62 samples together");
    sizes_.push_back(size);
    starts_.push_back(samples() + size);
    initial_weights_.push_back(weight);
    identity_ = static_cast<std::int64_t>(
        derive_seed(identity_, size, std::bit_cast<std::int64_t>(weight)));
  }
  set_weights(initial_weights_);
}

DDP_DECL SampleLocation Mixture::locate(std::int64_t id) const {
  if (id < 0 || id >= samples())
    throw_error("there is no sample ", id, " among the ", samples(), " of a mixture");
  const auto start = std::upper_bound(starts_.begin(), starts_.end(), id) - 1;
  return {static_cast<std::size_t>(start - starts_.begin()), id - *start};
}

DDP_DECL void Mixture::set_weights(const std::vector<double>& weights) {
  if (weights.size() != sizes_.size()) {
    throw_error("a mixture of ", sizes_.size(), " data sets needs as many weights, not ",
                weights.size());
  }
  for (std::size_t set = 0; set < weights.size(); ++set) {
    if (!is_non_negative(weights[set])) {
      throw_error("the weight of data set ", set,
                  " of a mixture must be finite and not negative, but is ", weights[set]);
    }
    if (weights[set] > 0 && sizes_[set] == 0) {
      throw_error("data set ", set, " of a mixture is empty, so its weight must be 0, but is ",
                  weights[set]);
    }
  }
  if (*std::max_element(weights.begin(), weights.end()) == 0)
    throw_error("the weights of a mixture are all 0, so it has nothing to deal");
  shares_ = shares_of_weights(weights);
  weights_ = weights;
}

DDP_DECL void Mixture::skip(std::int64_t count) {
  for (; count > 0; --count) ++dealt_[choose_set()];
}

DDP_DECL std::vector<std::int64_t> Mixture::take(std::int64_t count) {
  std::vector<std::int64_t> ids(static_cast<std::size_t>(count));
  for (std::int64_t& id : ids) {
    const std::size_t set = choose_set();
    const auto size = static_cast<std::uint64_t>(sizes_[set]);
    const auto dealt = static_cast<std::uint64_t>(dealt_[set]++);
    const Permutation order{size, derive_seed(seed_, set, dealt / size)};
    id = starts_[set] + static_cast<std::int64_t>(shuffle_ ? order(dealt % size) : dealt % size);
  }
  return ids;
}

DDP_DECL std::size_t Mixture::choose_set() {
  const std::size_t none = shares_.size();
  std::size_t chosen = none;
  for (std::size_t set = 0; set < shares_.size(); ++set) {
    if (shares_[set] == 0) continue;
    credits_[set] += shares_[set];
    if (chosen == none || credits_[set] > credits_[chosen]) chosen = set;
  }
  credits_[chosen] -= whole_sample;
  return chosen;
}

DDP_DECL void Mixture::visit_state(const StateVisitor& visit) {
  expect_same_sets(visit);
  if (empty()) return;
  std::vector<double> initial_weights = initial_weights_;
  std::vector<double> weights = weights_;
  visit("initial_weights", std::span{initial_weights});
  visit("weights", std::span{weights});
  const StateVisitor visit_cursor = visitor_in(scope_of(visit).cursor());
  visit_cursor("dealt", std::span{dealt_});
  visit_cursor("credits", std::span{credits_});
  if (!visit.is_loading()) return;
  const std::int64_t most = std::ssize(sizes_) * whole_sample;
  for (std::size_t set = 0; set < sizes_.size(); ++set) {
    if (dealt_[set] < 0 || credits_[set] < -most || credits_[set] > most) {
      throw_error("data set ", set, " of a mixture cannot be at position ", dealt_[set],
                  " with a credit of ", credits_[set]);
    }
  }
  if (initial_weights == initial_weights_) set_weights(weights);
}

DDP_DECL void Mixture::expect_same_sets(const StateVisitor& visit) const {
  const Scope& scope = scope_of(visit);
  if (scope.is_saving() && empty()) return;
  const auto kind = [](std::int64_t sets) {
    return sets == 0 ? concat("no mixture") : concat("a mixture of ", sets, " data sets");
  };
  const std::int64_t sets = std::ssize(sizes_);
  const std::int64_t saved = scope.save_or_load_optional("sets", scope.is_saving() ? sets : 0);
  if (saved != sets) {
    throw_error("the sampler ", Quoted{scope.name()}, " was saved with ", kind(saved), ", but has ",
                kind(sets), " here");
  }
  if (empty()) return;
  std::vector<std::int64_t> sizes = sizes_;
  scope.emit({.name = "set_samples",
              .type = data_type_of<std::int64_t>(),
              .shape = {sizes.size()},
              .slice = {std::as_writable_bytes(std::span{sizes}).data(), 0, sets},
              .is_read_early = true});
  for (std::size_t set = 0; set < sizes.size(); ++set) {
    if (sizes[set] == sizes_[set]) continue;
    throw_error("data set ", set, " of the sampler ", Quoted{scope.name()}, " was saved with ",
                sizes[set], " samples, but has ", sizes_[set], " here");
  }
}

}  // namespace ddp::detail

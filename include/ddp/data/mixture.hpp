#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "ddp/count.hpp"
#include "ddp/detail/annotations.hpp"

namespace ddp {

/// One data set of a mixture, which a `Sampler` deals.
struct WeightedSet {
  /// The size of the data set. It may be 0 only while the weight is 0.
  Count samples = 0;
  /// The set's share of the samples is its weight divided by the sum of all weights.
  double weight = 1;
};

/// Says where a sample of a mixture comes from.
struct SampleLocation {
  /// The index of the data set in the mixture.
  std::size_t set = 0;
  /// The sample's number within that data set.
  std::int64_t sample = 0;

  friend bool operator==(const SampleLocation&, const SampleLocation&) = default;
};

class StateVisitor;

namespace detail {

/// Interleaves data sets by weight. A sampler of a single data set holds an empty one.
///
/// For each sample of the stream, every set earns its share as credit. Of the sets that are
/// switched on, the one with the most credit supplies the sample, and pays 1. So a credit is the
/// number of samples that a set is owed, and the credits sum to 0. They outlast a change of
/// weights, since a set with a small weight would starve if frequent changes reset them.
///
/// With k sets, any m credits sum to at most m (1/(m+1) + ... + 1/k), and each is above -1. If sets
/// are switched off and on, any m still sum to at most m (k - m). Both bounds follow by induction
/// over the samples.
class Mixture {
 public:
  Mixture() = default;
  DDP_DECL Mixture(const std::vector<WeightedSet>& sets, std::int64_t seed, bool shuffle);

  [[nodiscard]] bool empty() const { return sizes_.empty(); }
  [[nodiscard]] std::int64_t samples() const { return starts_.back(); }
  [[nodiscard]] const std::vector<std::int64_t>& sizes() const { return sizes_; }
  [[nodiscard]] const std::vector<double>& weights() const { return weights_; }
  [[nodiscard]] const std::vector<std::int64_t>& dealt() const { return dealt_; }
  /// Returns a hash of the sizes, the seed and the weights that the mixture was built with.
  [[nodiscard]] std::int64_t identity() const { return identity_; }

  /// It reads only what never changes, so a loader's threads may call it.
  [[nodiscard]] DDP_DECL SampleLocation locate(std::int64_t id) const;

  /// Changes nothing if it throws.
  DDP_DECL void set_weights(const std::vector<double>& weights);

  /// Moves past the next `count` samples.
  DDP_DECL void skip(std::int64_t count);
  /// Returns the next `count` samples, and moves past them.
  [[nodiscard]] DDP_DECL std::vector<std::int64_t> take(std::int64_t count);

  /// An empty mixture saves nothing, but refuses to load the state of another.
  DDP_DECL void visit_state(const StateVisitor& visit);

  friend bool operator==(const Mixture&, const Mixture&) = default;

 private:
  /// Returns the set that supplies the next sample, and updates the credits.
  [[nodiscard]] DDP_DECL std::size_t choose_set();
  DDP_DECL void expect_same_sets(const StateVisitor& visit) const;

  std::int64_t seed_ = 0;
  bool shuffle_ = true;
  std::int64_t identity_ = 0;
  std::vector<std::int64_t> sizes_;
  std::vector<std::int64_t> starts_;  // Each set's first sample number, and then the total.
  std::vector<double> initial_weights_;
  std::vector<double> weights_;
  std::vector<std::int64_t> shares_;  // Shares and credits are in units of `1 / whole_sample`.
  std::vector<std::int64_t> credits_;
  std::vector<std::int64_t> dealt_;
};

}  // namespace detail
}  // namespace ddp

#if !defined(DDP_SEPARATE_COMPILATION)
#include "ddp/data/impl/mixture.ipp"
#endif

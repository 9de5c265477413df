#pragma once

#include <ATen/ATen.h>

#include <concepts>
#include <cstddef>
#include <cstdint>
#include <limits>
#include <memory>
#include <optional>
#include <span>
#include <string_view>
#include <tuple>
#include <type_traits>
#include <utility>

#include "ddp/data/seed.hpp"
#include "ddp/detail/bytes.hpp"
#include "ddp/error.hpp"
#include "ddp/model/partition.hpp"
#include "ddp/model/split.hpp"
#include "ddp/policy/communicator/host.hpp"
#include "ddp/torch/activation_exchange.hpp"
#include "ddp/torch/generators.hpp"
#include "ddp/torch/graph.hpp"
#include "ddp/world/control_plane.hpp"
#include "ddp/world/mesh.hpp"

namespace ddp {

/// The options of a `TensorParallel`.
struct TensorParallelOptions {
  /// If this is set, a rank has only its own positions in this dimension of the activations between
  /// split layers. That is sequence parallelism. Parameters that are used there, such as those of a
  /// norm, need the mark `partial_gradient`.
  std::optional<std::int64_t> sequence_dimension{};
};

/// The operations of libtorch layers that are split over a mesh's tensor group. They are
/// collective, and so are their backward passes. On a group of one rank, they are libtorch's own.
///
/// It is a handle, whose copies share one communicator. The mesh must outlive them all.
class TensorParallel {
 public:
  /// Collective. It exchanges activations through `Host`.
  explicit TensorParallel(const Mesh& mesh, const TensorParallelOptions& options = {})
      : TensorParallel{with<Host>(mesh, options)} {}

  /// Collective. Returns one that exchanges activations through a `C`, such as `Nccl`.
  template <class C>
  [[nodiscard]] static TensorParallel with(const Mesh& mesh,
                                           const TensorParallelOptions& options = {}) {
    auto state = std::make_shared<State>(State{&mesh, options.sequence_dimension});
    if (mesh.tensor().size() > 1)
      state->exchange = detail::ActivationExchange::with<C>(mesh.tensor());
    return TensorParallel{std::move(state)};
  }

  /// Returns the mesh, for building a `Split`.
  [[nodiscard]] const Mesh& mesh() const { return *state_->mesh; }

  /// Returns whether the activations between split layers are split by position.
  [[nodiscard]] bool splits_sequences() const { return state_->sequence_dimension.has_value(); }

  /// Takes an activation into layers whose outputs are split, and sums its gradient over the group.
  /// Layers that take the same tensor one after another share one exchange.
  [[nodiscard]] at::Tensor share(const at::Tensor& x) const {
    auto& [mesh, dimension, exchange, last] = *state_;
    if (!exchange) return x;
    if (x.is_same(last.output)) {
      // When the block runs again, nothing would show that its argument has been shared already.
      if (std::get<2>(last.context) == detail::SeparateGraph::current()) return x;
      detail::throw_error(
          "a block of ddp::recompute shares a tensor that was shared before the block; "
          "give it the argument of share() instead");
    }
    const Context now{x.is_inference() ? 0 : x._version(), c10::GradMode::is_enabled(),
                      detail::SeparateGraph::current()};
    if (!x.is_same(last.input) || now != last.context)
      last = {x, now, dimension ? exchange->gather(x, *dimension) : exchange->share(x)};
    return last.output;
  }

  /// Returns the sum over the group of the output of a layer whose inputs are split.
  [[nodiscard]] at::Tensor sum(const at::Tensor& x) const {
    auto& [mesh, dimension, exchange, last] = *state_;
    if (!exchange) return x;
    last = {};
    return dimension ? exchange->scatter_sum(x, *dimension) : exchange->sum(x);
  }

  /// Returns this rank's positions of a whole activation, or all without sequence parallelism. It
  /// is not collective.
  [[nodiscard]] at::Tensor sequence_part(const at::Tensor& x) const {
    const auto& [mesh, dimension, exchange, last] = *state_;
    return exchange && dimension ? exchange->own_positions(x, *dimension) : x;
  }

  /// Looks `ids` up in a table whose rows are split. The last two arguments are as for
  /// `torch::embedding`.
  [[nodiscard]] at::Tensor embedding(const at::Tensor& table, const at::Tensor& ids,
                                     const Split& vocabulary, std::int64_t padding_id = -1,
                                     bool sparse = false) const {
    if (!state_->exchange) return at::embedding(table, ids, padding_id, false, sparse);
    check_ids("embedding", ids, vocabulary, table.size(0), std::nullopt);
    const auto [own, is_foreign] = own_ids(ids, vocabulary);
    std::int64_t padding = padding_id - vocabulary.offset();
    if (padding < 0 || padding >= vocabulary.size()) padding = -1;
    return sum(
        at::embedding(table, own, padding, false, sparse).masked_fill(is_foreign.unsqueeze(-1), 0));
  }

  /// Returns the sum of the cross-entropies of logits whose last dimension is split. It is the same
  /// on all ranks, which exchange only a few numbers for each target.
  [[nodiscard]] at::Tensor cross_entropy(const at::Tensor& logits, const at::Tensor& targets,
                                         const Split& vocabulary,
                                         std::int64_t ignored = -100) const {
    if (logits.dim() == 0 ||
        logits.sizes().slice(0, logits.sizes().size() - 1) != targets.sizes()) {
      detail::throw_error(
          "cross_entropy needs a target for each row of logits, but their shapes are ",
          detail::text_of(targets.sizes().vec()), " and ", detail::text_of(logits.sizes().vec()));
    }
    const at::Tensor rows = logits.reshape({targets.numel(), logits.size(-1)})
                                .to(at::promote_types(logits.scalar_type(), at::kFloat));
    const at::Tensor ids = targets.flatten();
    const std::optional<detail::ActivationExchange>& exchange = state_->exchange;
    if (!exchange) return at::cross_entropy_loss(rows, ids, {}, at::Reduction::Sum, ignored);
    state_->last = {};
    check_ids("cross_entropy", ids, vocabulary, rows.size(1), ignored);

    // A rank fills one row with its largest logits and one with its sums, and adds its targets'
    // logits to the last. The clamp serves a rank whose logits are all masked with -infinity.
    const auto [own, is_foreign] = own_ids(ids, vocabulary);
    const std::int64_t rank = mesh().tensor().rank();
    const std::int64_t ranks = mesh().tensor().size();
    const at::Tensor largest =
        rows.detach().amax(1).clamp_min(std::numeric_limits<float>::lowest());
    const at::Tensor terms = rows.new_zeros({2 * ranks + 1, ids.numel()});
    terms[rank].copy_(largest);
    terms[ranks + rank].copy_((rows - largest.unsqueeze(1)).exp_().sum(1));
    terms[-1].copy_(rows.gather(1, own.unsqueeze(1)).squeeze(1).masked_fill(is_foreign, 0));
    const at::Tensor all = exchange->sum(terms);
    const at::Tensor shifts = all.narrow(0, 0, ranks).detach();
    const at::Tensor shift = shifts.amax(0);
    const at::Tensor total = (all.narrow(0, ranks, ranks) * (shifts - shift).exp()).sum(0);
    return (total.log() + (shift - all[-1])).masked_fill(ids == ignored, 0).sum();
  }

  /// Returns `function()`, whose random numbers on `device` differ between the group's ranks. Use
  /// it for dropout on split activations. All other random numbers of a closure are equal on the
  /// group.
  template <std::invocable Function>
  // NOLINTNEXTLINE(modernize-use-nodiscard): the function may be run for its effect alone.
  std::invoke_result_t<Function&> with_own_random(at::Device device, Function function) const {
    if (!state_->exchange) return function();
    const auto drawn = at::empty({}, at::kLong).random_().item<std::int64_t>();
    const detail::GeneratorGuard own{
        device, derive_seed(static_cast<std::uint64_t>(drawn), mesh().tensor().rank())};
    return function();
  }

 private:
  /// The input's version, whether autograd records, and `SeparateGraph::current`.
  using Context = std::tuple<std::int64_t, bool, std::uint64_t>;

  /// The last call of `share`. It is kept until the split layers' outputs are summed.
  struct Shared {
    at::Tensor input{};
    Context context{};
    at::Tensor output{};
  };

  struct State {
    const Mesh* mesh;
    std::optional<std::int64_t> sequence_dimension;
    std::optional<detail::ActivationExchange> exchange{};  // A group of one rank has none.
    Shared last{};
  };

  explicit TensorParallel(std::shared_ptr<State> state) : state_{std::move(state)} {}

  /// Returns the ids as indices into this rank's part, and which of them are not in it.
  static std::pair<at::Tensor, at::Tensor> own_ids(const at::Tensor& ids, const Split& vocabulary) {
    const at::Tensor own = ids - vocabulary.offset();
    const at::Tensor is_foreign = own.lt(0).logical_or(own.ge(vocabulary.size()));
    return {own.masked_fill(is_foreign, 0), is_foreign};
  }

  /// Collective. Without this, an id that no rank has would count as zeros, and ranks with
  /// different ids would agree on a wrong loss.
  void check_ids(std::string_view action, const at::Tensor& ids, const Split& vocabulary,
                 std::int64_t extent, std::optional<std::int64_t> ignored) const {
    if (extent != vocabulary.size() ||
        detail::partition_of(vocabulary.along(0)).blocks[1].units > 0) {
      detail::throw_error(action, " needs a ddp::Split of one block, and this rank's ",
                          vocabulary.size(), " ids of it; it was given ", extent);
    }
    const at::Tensor on_host = ids.to(at::kCPU, at::kLong).contiguous();
    const std::int64_t words = vocabulary.whole_size();
    std::uint64_t hash = 0;
    for (const std::int64_t id :
         std::span{on_host.const_data_ptr<std::int64_t>(), static_cast<std::size_t>(ids.numel())}) {
      if ((id < 0 || id >= words) && id != ignored)
        detail::throw_error(action, " was given the id ", id, ", but the vocabulary has ", words);
      hash = derive_seed(hash, id);
    }
    const std::span<const std::byte> hashes =
        detail::control_plane_of(mesh().tensor())
            .join({.name = "a split layer"}, detail::bytes_of(hash));
    for (std::size_t rank = 0; rank < hashes.size() / sizeof hash; ++rank) {
      if (detail::read_as<std::uint64_t>(hashes, rank) == hash) continue;
      detail::throw_error("the ranks of a tensor group gave different ids to ", action,
                          "; they need the same samples, from a ddp::Sampler on mesh.data()");
    }
  }

  std::shared_ptr<State> state_;
};

}  // namespace ddp

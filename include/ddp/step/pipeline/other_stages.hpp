#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <set>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "ddp/detail/data_type.hpp"
#include "ddp/error.hpp"
#include "ddp/model/parameter.hpp"
#include "ddp/model/parameter_table.hpp"
#include "ddp/model/partition.hpp"
#include "ddp/model/shape.hpp"
#include "ddp/model/tensor_info.hpp"
#include "ddp/world/mesh.hpp"
#include "ddp/world/world.hpp"

namespace ddp::detail {

/// The tensors that the other ranks of a pipeline hold. With them each rank's table has the whole
/// model, so selectors, counts of updates and files work as they do on one rank.
class OtherStages {
 public:
  /// Collective.
  OtherStages(World& pipeline, std::span<const TensorInfo> own)
      : holder_{pipeline.rank(), pipeline.size()} {
    std::vector<Description> described;
    std::vector<std::size_t> lengths;
    std::string text;
    for (const TensorInfo& tensor : own) {
      described.push_back({tensor.type, tensor.shape, tensor.order, tensor.is_trained,
                           tensor.is_constant, tensor.options, tensor.partition,
                           tensor.aliases.size(), tensor.visits});
      for (const std::string& name : tensor.names()) {
        lengths.push_back(name.size());
        text += name;
      }
    }
    const auto all_described = pipeline.all_gather(described);
    const auto all_lengths = pipeline.all_gather(lengths);
    const auto all_text = pipeline.all_gather(text);
    for (int rank = 0; rank < pipeline.size(); ++rank) {
      const auto index = static_cast<std::size_t>(rank);
      if (rank != holder_.rank)
        add(rank, all_described[index], all_lengths[index], all_text[index]);
    }
  }

  /// Throws, naming the tensor, if the stages' names do not make up one model.
  void add_to(ParameterTable& table, int stages) {
    table.add_other_stages(holder_, std::move(before_), after_);
    // Two stages of one rank may share a tensor, which then needs no copy. But if another rank has
    // one of its size that is alone too, the two are probably one under different names.
    std::map<std::int64_t, int> holders_by_size;
    for (const TensorInfo& tensor : table.tensors()) {
      if (!tensor.partition.is_tied || tensor.has_copies || tensor.visits > 1) continue;
      const int holder =
          holders_by_size.emplace(tensor.held_shape.size(), tensor.holder.rank).first->second;
      if (holder != tensor.holder.rank || stages == holder_.ranks) {
        throw_error("'", tensor.name,
                    "' is marked with ddp::tied, but no other stage has that name; all stages must "
                    "visit a tied tensor under one name");
      }
    }
  }

 private:
  struct Description {
    DataType type;
    Shape shape;
    Order order = Order::row_major;
    bool is_trained = false;
    bool is_constant = false;
    ParameterOptions options;
    Partition partition;
    std::size_t aliases = 0;
    std::size_t visits = 1;
  };

  void add(int rank, std::span<const Description> all, std::span<const std::size_t> lengths,
           const std::string& text) {
    auto next_name = [&, length = lengths.begin(), start = std::size_t{0}]() mutable {
      start += *length;
      const std::size_t size = *length++;
      return text.substr(start - size, size);
    };
    for (const Description& theirs : all) {
      TensorInfo tensor{{.type = theirs.type,
                         .shape = {0},
                         .order = theirs.order,
                         .is_trained = theirs.is_trained,
                         .is_constant = theirs.is_constant,
                         .options = theirs.options},
                        next_name()};
      while (tensor.aliases.size() < theirs.aliases) tensor.aliases.push_back(next_name());
      tensor.partition = theirs.partition;
      tensor.visits = theirs.visits;
      tensor.holder = {rank, holder_.ranks};
      tensor.is_held = false;
      tensor.held_shape = theirs.shape;
      (rank < holder_.rank ? before_ : after_).push_back(std::move(tensor));
    }
  }

  Holder holder_;
  std::vector<TensorInfo> before_;
  std::vector<TensorInfo> after_;
};

/// Returns the ranks of its pipeline with which a rank exchanges activations or tied tensors.
inline std::set<int> peers_in(const Mesh& mesh, std::span<const TensorInfo> tensors) {
  const int rank = mesh.pipeline().rank();
  const int ranks = mesh.pipeline().size();
  std::set<int> peers{(rank + 1) % ranks, (rank + ranks - 1) % ranks};
  std::set<std::size_t> own;
  for (const TensorInfo& tensor : tensors) {
    if (tensor.is_held) own.insert(tensor.original);
  }
  for (const TensorInfo& tensor : tensors) {
    if (own.contains(tensor.original)) peers.insert(tensor.holder.rank);
  }
  return peers;
}

}  // namespace ddp::detail

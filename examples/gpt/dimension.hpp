#pragma once

#include <cstddef>
#include <memory>
#include <optional>
#include <span>

#include <Eigen/Core>

#include <ddp/model/split.hpp>
#include <ddp/policy/communicator/host.hpp>
#include <ddp/world/mesh.hpp>

#include "examples/gpt/matrix.hpp"

namespace gpt {

/// The inputs or the outputs of a layer, which may be split over a tensor group.
struct Dimension {
  /// This rank's share.
  Eigen::Index size = 0;
  /// These two are empty unless it is split.
  std::optional<ddp::Split> split{};
  std::shared_ptr<ddp::Host> peers{};

  [[nodiscard]] std::optional<ddp::Mark> mark(int dimension) const {
    return split ? std::optional{split->along(dimension)} : std::nullopt;
  }

  /// Completes a product that has summed over this dimension.
  void finish_sum(Matrix& product) const {
    if (split)
      peers->all_reduce(std::span{product.data(), static_cast<std::size_t>(product.size())});
  }
};

/// Makes the dimensions that are split if there is a mesh with tensor groups of several ranks.
class Splitter {
 public:
  /// Collective. `mesh` may be null.
  explicit Splitter(const ddp::Mesh* mesh) : mesh_{mesh} {
    if (mesh != nullptr && mesh->tensor().size() > 1)
      peers_ = std::make_shared<ddp::Host>(mesh->tensor());
  }

  /// Returns `blocks` blocks side by side, each of `count` units of `width`.
  [[nodiscard]] Dimension operator()(Eigen::Index count, Eigen::Index width = 1,
                                     int blocks = 1) const {
    if (!peers_) return {blocks * count * width};
    const ddp::Split one{*mesh_, count, width};
    ddp::Split all = one;
    for (int block = 1; block < blocks; ++block) all = all + one;
    return {all.size(), all, peers_};
  }

 private:
  const ddp::Mesh* mesh_;
  std::shared_ptr<ddp::Host> peers_;
};

}  // namespace gpt

/// Applies `Selector`s to a model's table, and says what is wrong with one that selects nothing.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "ddp/detail/crc32c.hpp"
#include "ddp/detail/quoted.hpp"
#include "ddp/detail/text.hpp"
#include "ddp/error.hpp"
#include "ddp/model/parameter_table.hpp"
#include "ddp/model/selector.hpp"
#include "ddp/step/trainer_setup.hpp"

namespace ddp::detail {

inline std::string text_of(const Selector& selector) {
  if (selector.pattern().empty()) return "the selector";
  return concat("the pattern ", Quoted{selector.pattern()});
}

inline bool selects(const Selector& selector, const TensorInfo& tensor) {
  const auto matches = [&](const std::string& name) {
    return selector.matches(name, tensor.whole_shape());
  };
  return tensor.is_trained && (matches(tensor.name) ||
                               std::any_of(tensor.aliases.begin(), tensor.aliases.end(), matches));
}

/// Returns the indices of the trained tensors that `selector` chooses. Throws if there are none.
inline std::vector<std::size_t> select_tensors(const Selector& selector,
                                               std::span<const TensorInfo> tensors) {
  std::vector<std::size_t> selected;
  for (std::size_t i = 0; i < tensors.size(); ++i) {
    if (selects(selector, tensors[i])) selected.push_back(i);
  }
  if (!selected.empty()) return selected;
  constexpr int most_names = 6;
  std::string names;
  for (int count = 0; const TensorInfo& tensor : tensors) {
    if (tensor.is_trained && count++ < most_names) names += concat(" ", Quoted{tensor.name});
  }
  throw_error(text_of(selector), " selects no trained tensor; the model's first ones are", names);
}

/// Gives each trained tensor the first group that selects it. Throws if a tensor or a group is left
/// over, or if an optimizer refuses a tensor. Returns for each group a checksum of its tensors'
/// names, in which their order does not count.
inline std::vector<std::int64_t> assign_groups(ParameterTable& table, const AnyPolicies& policies) {
  const std::span<const TensorInfo> tensors = table.tensors();
  const std::span<const Selector> selectors = policies.selectors();
  std::vector<bool> has_group(tensors.size(), selectors.empty());
  for (std::size_t group = 0; group < selectors.size(); ++group) {
    std::vector<std::size_t> own = select_tensors(selectors[group], tensors);
    std::erase_if(own, [&](std::size_t tensor) { return bool{has_group[tensor]}; });
    if (own.empty()) {
      throw_error("group ", group, " has no tensor, since earlier groups have taken all that ",
                  text_of(selectors[group]), " selects");
    }
    for (const std::size_t tensor : own) {
      has_group[tensor] = true;
      table.set_group(tensor, group);
    }
  }
  std::vector<std::int64_t> checksums(std::max<std::size_t>(1, selectors.size()));
  for (std::size_t i = 0; i < tensors.size(); ++i) {
    if (!tensors[i].is_trained) continue;
    if (!has_group[i]) {
      throw_error("no group selects ", Quoted{tensors[i].name},
                  "; end ddp::ParameterGroups with a bare optimizer, which takes the rest");
    }
    policies.check_tensor(tensors[i].group, tensors[i].name, tensors[i].whole_shape());
    if (!tensors[i].is_copy) checksums[tensors[i].group] += crc32c(tensors[i].name);
  }
  return checksums;
}

}  // namespace ddp::detail

#pragma once

#include <string>

#include "ddp/model/parameter_table.hpp"
#include "ddp/model/tensor.hpp"

#include "tests/support/checks.hpp"

namespace test {

/// A model whose visitor is a lambda.
template <class Visitor>
struct InlineModel {
  Visitor visitor;
  void visit_parameters(auto&& visit) { visitor(visit); }
};

template <class Visitor>
InlineModel(Visitor) -> InlineModel<Visitor>;

template <class Visitor>
std::string layout_error(Visitor visitor) {
  InlineModel model{visitor};
  return error_of([&] { ddp::detail::ParameterTable{ddp::detail::ModelRef{model}}; });
}

}  // namespace test

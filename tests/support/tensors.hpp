#pragma once

#include <cstddef>
#include <span>
#include <utility>
#include <vector>

#include "ddp/model/parameter.hpp"
#include "ddp/step/backward.hpp"
#include "ddp/step/loss.hpp"

#include "tests/support/platform.hpp"

namespace test {

/// A model that computes nothing. It has the tensors `0.w`, `1.w`, ..., whose gradients the test
/// dictates. By default, even ones are `ddp::Parameter`s and odd ones are the model's own storage,
/// so that tests cover both.
template <class T = float>
class Tensors {
 public:
  explicit Tensors(const std::vector<std::size_t>& sizes, bool only_parameters = false) {
    for (const std::size_t size : sizes) {
      const bool is_own = !only_parameters && tensors_.size() % 2 != 0;
      const std::size_t own = is_own ? size : 0;
      tensors_.push_back({.is_own = is_own,
                          .parameter = ddp::Parameter<T>{{size - own}},
                          .own_value = Array<T>{own},
                          .own_grad = Array<T>{own}});
    }
  }

  void visit_parameters(auto&& visit) { visit("", tensors_); }

  [[nodiscard]] std::size_t count() const { return tensors_.size(); }
  ddp::ParameterOptions& options(std::size_t i) { return tensors_[i].options; }

  std::span<T> value(std::size_t i) {
    return tensors_[i].is_own ? tensors_[i].own_value.span() : tensors_[i].parameter.value();
  }
  std::span<T> grad(std::size_t i) {
    return tensors_[i].is_own ? tensors_[i].own_grad.span() : tensors_[i].parameter.grad();
  }

  void move_own_gradient(std::size_t i) { tensors_[i].own_grad = Array<T>{grad(i).size()}; }

  /// All values, one tensor after the other.
  std::vector<T> values() {
    std::vector<T> all;
    for (std::size_t i = 0; i < count(); ++i) {
      for (const T x : read(value(i))) all.push_back(x);
    }
    return all;
  }

  /// Returns a closure that adds `gradient`, laid out as `values()`, and marks each tensor ready in
  /// turn.
  auto adding(std::vector<T> gradient, ddp::Loss loss = {.count = 1}) {
    return [this, gradient = std::move(gradient), loss](ddp::Backward& pass) {
      auto end = gradient.end();
      for (std::size_t i = count(); i-- > 0;) {
        const auto start = end - std::ssize(grad(i));
        add(grad(i), std::vector<T>(start, end));
        pass.ready(grad(i));
        end = start;
      }
      return loss;
    };
  }

 private:
  struct Tensor {
    bool is_own = false;
    ddp::Parameter<T> parameter;
    Array<T> own_value;
    Array<T> own_grad;
    ddp::ParameterOptions options{};

    void visit_parameters(auto&& visit) {
      if (is_own) {
        visit("w", own_value.view(), own_grad.view(), options);
      } else {
        visit("w", parameter, options);
      }
    }
  };

  std::vector<Tensor> tensors_;
};

}  // namespace test

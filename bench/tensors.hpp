/// Models that are nothing but their tensors.
#pragma once

#include <algorithm>
#include <cstddef>
#include <vector>

#include <ddp/model/parameter.hpp>

namespace bench {

template <class T>
struct Parameters {
  Parameters(std::size_t elements, std::size_t count)
      : tensors(count, ddp::Parameter<T>{{elements / count}}) {}

  void visit_parameters(auto&& visit) { visit("tensors", tensors); }

  void write_gradients() {
    for (auto& tensor : tensors) std::ranges::fill(tensor.grad(), T{0.5F});
  }

  std::vector<ddp::Parameter<T>> tensors;
};

/// Storage that the model owns.
struct Vectors {
  struct Tensor {
    std::vector<float> value;
    std::vector<float> grad = value;

    void visit_parameters(auto&& visit) { visit("w", value, grad); }
  };

  Vectors(std::size_t elements, std::size_t count)
      : tensors(count, Tensor{std::vector<float>(elements / count)}) {}

  void visit_parameters(auto&& visit) { visit("tensors", tensors); }

  void write_gradients() {
    for (Tensor& tensor : tensors) std::ranges::fill(tensor.grad, 0.5F);
  }

  std::vector<Tensor> tensors;
};

}  // namespace bench

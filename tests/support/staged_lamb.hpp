#pragma once

#include <vector>

#include "examples/policies/lamb.hpp"
#include "tests/support/platform.hpp"

namespace test {

/// Works on copies, so that it serves any device.
struct StagedLamb : Lamb {
  using Device = Communicator::Device;

  template <class Tensor>
  void update_tensor(Tensor& tensor) const {
    std::vector arrays{read(tensor.value), read(tensor.grad), read(tensor.state[0]),
                       read(tensor.state[1])};
    Tensor copy = tensor;
    copy.value = arrays[0];
    copy.grad = arrays[1];
    copy.state = {arrays[2], arrays[3]};
    Lamb::update_tensor(copy);
    write(tensor.value, arrays[0]);
    write(tensor.state[0], arrays[2]);
    write(tensor.state[1], arrays[3]);
  }
};

}  // namespace test

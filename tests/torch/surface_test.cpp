// The guard of compatibility for <ddp/torch.hpp>.
#include <functional>
#include <string>

#include "tests/torch/support.hpp"

// After the above, which must come before doctest.
#include "tests/surface/fields.hpp"

static_assert(requires(ddp::TorchModel model, void (&visit)()) { model.visit_parameters(visit); });

TEST_CASE("TorchModel's public names") {
  using Choose = std::function<ddp::ParameterOptions(const std::string&, const at::Tensor&)>;
  test::fields<ddp::TorchOptions>()
      .next<Choose>(&ddp::TorchOptions::parameter_options)
      .next<bool>(&ddp::TorchOptions::overlap, true);

  torch::nn::Linear linear{2, 3};
  ddp::TorchModel from_holder{linear};
  ddp::TorchModel from_module{*linear, {.overlap = false}};
  ddp::TorchModel from_pointer{linear.ptr()};
  for (ddp::TorchModel* model : {&from_holder, &from_module, &from_pointer}) {
    test::InlineModel forwarding{[&](auto& visit) { model->visit_parameters(visit); }};
    int count = 0;
    ddp::for_each_parameter(forwarding, [&](const auto&) { ++count; });
    CHECK(count == 2);
  }
}

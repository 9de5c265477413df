#include <c10/core/Device.h>

#include <ddp/version.hpp>

#if !(__has_include(<ddp/torch.hpp>) && __has_include(<torch/nn/module.h>))
#error "a header is missing"
#endif

int main() { return c10::Device{"cpu"}.is_cpu() ? 0 : 1; }

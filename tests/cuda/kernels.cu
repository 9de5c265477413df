// The library's kernels for all that the tests train with, so that the tests need no nvcc.
#include "ddp/device/cuda/kernels/launch.cuh"
#include "ddp/policy/optimizer/adam.hpp"
#include "ddp/policy/optimizer/concept.hpp"
#include "ddp/policy/optimizer/sgd.hpp"

#include "tests/support/rules.hpp"

namespace ddp::detail {

template void launch_zero<float>(const Segments&, cudaStream_t);
template void launch_zero<double>(const Segments&, cudaStream_t);
template void launch_assign<float>(const Segments&, cudaStream_t);
template void launch_assign<double>(const Segments&, cudaStream_t);
template void launch_measure<float>(const Segments&, double*, double*, cudaStream_t);
template void launch_measure<double>(const Segments&, double*, double*, cudaStream_t);
template void launch_decide<void>(const DecideArguments&, cudaStream_t);

template void launch_update<RuleOf<AdamW>>(const UpdateArguments<float>&, cudaStream_t);
template void launch_update<RuleOf<AdamW>>(const UpdateArguments<double>&, cudaStream_t);
template void launch_update<RuleOf<Adam>>(const UpdateArguments<float>&, cudaStream_t);
template void launch_update<RuleOf<Adam>>(const UpdateArguments<double>&, cudaStream_t);
template void launch_update<RuleOf<Sgd>>(const UpdateArguments<float>&, cudaStream_t);
template void launch_update<RuleOf<Sgd>>(const UpdateArguments<double>&, cudaStream_t);
template void launch_update<RuleOf<test::EveryOperation>>(const UpdateArguments<float>&,
                                                          cudaStream_t);
template void launch_update<RuleOf<test::Descent>>(const UpdateArguments<float>&, cudaStream_t);

}  // namespace ddp::detail

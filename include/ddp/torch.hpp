/// Trains libtorch's modules, with its optimizers and on its tensors.
#pragma once

#include <torch/version.h>

#if TORCH_VERSION_MAJOR < 2 || (TORCH_VERSION_MAJOR == 2 && TORCH_VERSION_MINOR < 7)
#error "ddp: <ddp/torch.hpp> needs libtorch 2.7 or newer."
#else
// IWYU pragma: begin_exports
#include "ddp/torch/collectives.hpp"
#include "ddp/torch/recompute.hpp"
#include "ddp/torch/run_block.hpp"
#include "ddp/torch/split_layers.hpp"
#include "ddp/torch/state.hpp"
#include "ddp/torch/sync_batch_norm.hpp"
#include "ddp/torch/torch_model.hpp"
#include "ddp/torch/torch_optimizer.hpp"
#include "ddp/torch/torch_stage.hpp"
// IWYU pragma: end_exports
#endif

#pragma once

namespace ddp {

/// What a step did. It is the same on every rank.
struct StepReport {
  /// The mean loss over all ranks and micro-batches; 0 if `count` is.
  double loss = 0;
  double count = 0;
  /// The norm of the mean gradient, before clipping.
  double grad_norm = 0;
  /// The optimizer's rate times the schedule's factor.
  double lr = 0;
  double loss_scale = 1;
  /// False if `count` was 0 or the gradient was not finite. Then nothing has changed.
  bool updated = false;
};

}  // namespace ddp

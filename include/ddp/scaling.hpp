/// Models of a job's memory and step time, for planning it. `//tools:plan` is their command line.
#pragma once

// IWYU pragma: begin_exports
#include "ddp/scaling/activations.hpp"
#include "ddp/scaling/hardware.hpp"
#include "ddp/scaling/job.hpp"
#include "ddp/scaling/measure_network.hpp"
#include "ddp/scaling/presets.hpp"
#include "ddp/scaling/propose.hpp"
#include "ddp/scaling/step_time.hpp"
// IWYU pragma: end_exports

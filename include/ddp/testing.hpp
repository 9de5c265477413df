/// The checks that the shipped policies pass, for running on your own.
#pragma once

#include "ddp/testing/check_policy.hpp"  // IWYU pragma: export

/// The checks that the shipped policies pass, which you can run on your own policies.
#pragma once

#include "ddp/testing/check_policy.hpp"  // IWYU pragma: export

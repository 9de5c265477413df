#pragma once

// NVTX is a package of its own, which not every installation of CUDA has.
#if __has_include(<nvtx3/nvToolsExt.h>)
#include <nvtx3/nvToolsExt.h>
#endif

namespace ddp::detail {

/// Names a range of this thread's work in Nsight's timeline.
class NvtxRange {
 public:
#if __has_include(<nvtx3/nvToolsExt.h>)
  explicit NvtxRange(const char* name) { nvtxRangePushA(name); }
  ~NvtxRange() { nvtxRangePop(); }
#else
  explicit NvtxRange(const char* /*name*/) {}
#endif
  NvtxRange(const NvtxRange&) = delete;
  NvtxRange& operator=(const NvtxRange&) = delete;
};

}  // namespace ddp::detail

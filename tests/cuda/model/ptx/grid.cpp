#include "tests/cuda/model/ptx/grid.hpp"

#include <algorithm>
#include <cstddef>
#include <numeric>
#include <span>
#include <vector>

#include "ddp/detail/numeric.hpp"

#include "tests/cuda/model/fault.hpp"
#include "tests/cuda/model/ptx/warp.hpp"

namespace cuda_model::ptx {
namespace {

using Flow = Instruction::Flow;

/// A warp's threads, in groups that stand at one instruction. The earliest group runs first, so
/// groups that a branch has parted meet again.
class WarpRunner {
 public:
  WarpRunner(const Kernel& kernel, const Warp& warp, LaneMask lanes)
      : kernel_{&kernel}, warp_{warp} {
    place(0, lanes);
  }

  [[nodiscard]] bool has_exited() const { return groups_.empty(); }

  void run_to_barrier() {
    while (!has_exited()) {
      const auto runnable = std::ranges::find_if(
          groups_, [&](const Group& group) { return can_run(group.position); });
      if (runnable == groups_.end())
        fault(warp_.actor->name, ": a warp's threads wait at different barriers");
      const Group group = *runnable;
      groups_.erase(runnable);
      if (run(group) == Flow::barrier) return;
    }
  }

 private:
  struct Group {
    std::size_t position;
    LaneMask lanes;
  };

  [[nodiscard]] bool can_run(std::size_t position) const {
    return groups_.size() == 1 || kernel_->code[position].flow < Flow::with_whole_warp;
  }

  void place(std::size_t position, LaneMask lanes) {
    if (lanes == 0) return;
    const auto next = std::ranges::lower_bound(groups_, position, {}, &Group::position);
    if (next != groups_.end() && next->position == position) {
      next->lanes |= lanes;
    } else {
      groups_.insert(next, {position, lanes});
    }
  }

  [[nodiscard]] LaneMask guarded(const Instruction& instruction, LaneMask lanes) const {
    if (!instruction.guard) return lanes;
    const Register& predicate = warp_.registers[*instruction.guard];
    LaneMask holds = 0;
    for_each_lane(lanes, [&](std::size_t lane) {
      holds |= static_cast<LaneMask>(predicate[lane] & 1U) << lane;
    });
    return instruction.is_guard_negated ? lanes & ~holds : holds;
  }

  /// Runs one instruction, or all up to the next change of flow if no other group exists.
  Flow run(Group group) {
    while (true) {
      const Instruction& instruction = kernel_->code.at(group.position++);
      const LaneMask lanes = guarded(instruction, group.lanes);
      if (instruction.execute != nullptr) {
        instruction.execute(instruction, warp_, lanes);
        if (groups_.empty()) continue;
      }
      if (instruction.flow == Flow::branch) place(instruction.target, lanes);
      const bool leaves = instruction.flow == Flow::branch || instruction.flow == Flow::exit;
      place(group.position, leaves ? group.lanes & ~lanes : group.lanes);
      return instruction.flow;
    }
  }

  const Kernel* kernel_;
  Warp warp_;
  std::vector<Group> groups_;
};

std::span<Register> registers_for(Kernel& kernel, std::size_t warp, std::size_t block,
                                  const Launch& launch) {
  while (kernel.registers.size() <= warp) {
    std::vector<Register>& fresh = kernel.registers.emplace_back(kernel.initial_values.size());
    for (Slot slot = 0; slot < fresh.size(); ++slot) fresh[slot].fill(kernel.initial_values[slot]);
  }
  std::vector<Register>& registers = kernel.registers[warp];
  std::iota(registers[thread_slot].begin(), registers[thread_slot].end(), warp * warp_size);
  registers[block_size_slot].fill(launch.threads);
  registers[block_slot].fill(block);
  registers[grid_size_slot].fill(launch.blocks);
  return registers;
}

}  // namespace

void run_grid(Kernel& kernel, const Launch& launch, AddressSpace& memory, const Actor& actor) {
  const auto in_order = [&](std::size_t i, std::size_t count) {
    return launch.is_reversed ? count - 1 - i : i;
  };
  const auto warps = ddp::detail::divide_up<std::size_t>(launch.threads, warp_size);
  for (std::size_t block = 0; block < launch.blocks; ++block) {
    std::vector<std::byte> shared(kernel.shared_bytes, std::byte{0xff});
    std::vector<WarpRunner> running;
    for (std::size_t i = 0; i < warps; ++i) {
      const std::size_t warp = in_order(i, warps);
      const auto threads = std::min<std::size_t>(warp_size, launch.threads - warp * warp_size);
      const std::span<Register> registers =
          registers_for(kernel, warp, in_order(block, launch.blocks), launch);
      running.emplace_back(kernel, Warp{registers, launch.parameters, shared, &memory, &actor},
                           ~LaneMask{0} >> (warp_size - threads));
    }
    while (!running.empty()) {
      for (WarpRunner& warp : running) warp.run_to_barrier();
      std::erase_if(running, [](const WarpRunner& warp) { return warp.has_exited(); });
    }
  }
}

}  // namespace cuda_model::ptx

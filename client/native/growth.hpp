// Growing a heap with no help from Python, for PyTorch's hooks. lease.hpp says why.
//
// memlease/_internal/heap/growth.py grows the same heaps for everyone else. Only it follows plans and waits.
#pragma once

#include "block.hpp"
#include "lease.hpp"

namespace memlease {

inline constexpr Size kHugePage = 2 << 20;

// Whether this thread is in a training step. A host heap then moves its idle pages to where a block
// needs them before it grows, so that its resident size follows its live blocks.
inline thread_local bool in_step = false;

class GrowingHeap : public ProcessHeap {
 public:
  using ProcessHeap::ProcessHeap;

  // Where its memory comes from.
  struct Source {
    std::shared_ptr<Lease> lease;  // With none, it takes private pages without asking.
    std::string device;
    Size capacity;
    std::vector<int> peers;  // The other GPUs that can address it.
  } source;
  bool is_region = false;

  // Adds addresses for a block of this footprint. False if the system has none.
  bool reserve(Size size);
  // The least that it should grow by, if that much is free.
  Size step() const;
  // Never null: it throws a Refusal. For a heap of private pages, or of a GPU.
  Chunk* allocate_or_grow(Size size);
  // The least run of idle pages that it moves. Each move may cost one of the kernel's mappings.
  Size move_unit() const;
  // For a heap with no lease.
  void unmap_idle();
  // As `suspend`, between two growths.
  Snapshot fall_asleep(Size unit);

  // What it has reserved, and mapped on a GPU, since the last call. Python undoes both.
  struct Additions {
    std::vector<Range> reserved, mapped;
  };
  Additions take_additions();

 private:
  Claim claim_or_reserve(Size size, Size preferred, bool extend);
  Chunk* grow(Size size, bool extend);
  Chunk* compact(Size size);
  void map(Address address, const Lease::Grant& grant);
  void note(std::vector<Range>& list, Range range);
  int gpu() const { return slot().value_or(kCpu) - kFirstGpu; }  // Negative on the host.

  std::mutex growth_mutex_;  // Held across calls of the daemon.
  Additions additions_;      // Under `heaps_mutex`.
};

}  // namespace memlease

// Grows a heap without running Python, for PyTorch's hooks. lease.hpp explains why they need this.
//
// All other callers grow the same heaps through client/memlease/_internal/heap/growth.py. Only the
// Python code follows a heap's plan, and can wait for memory to become free.
#pragma once

#include "block.hpp"
#include "lease.hpp"

namespace memlease {

inline constexpr Size kHugePage = 2 << 20;

// Whether this thread is in a training step. During a step, a host heap moves its idle pages to
// where a block needs them before it grows, so that its resident size tracks its live blocks.
inline thread_local bool in_step = false;

class GrowingHeap : public ProcessHeap {
 public:
  using ProcessHeap::ProcessHeap;

  // Where the heap's memory comes from.
  struct Source {
    std::shared_ptr<Lease> lease;  // If null, the heap maps private pages without the daemon.
    std::string device;
    Size capacity;
    std::vector<int> peers;  // The other GPUs that can access the memory.
  } source;
  bool is_region = false;

  // Reserves addresses for a block with this footprint. Returns false if the system refuses.
  bool reserve(Size size);
  // Returns the minimum size by which the heap should grow, if the daemon has that much free.
  Size growth_step() const;
  // Allocates a block, and grows the heap if necessary. It throws AllocationError and never returns
  // null. The heap must be backed by private pages or by GPU memory.
  Chunk* allocate_or_grow(Size size);
  // Returns the size of the smallest idle range that compaction moves. The size grows with the
  // heap, because each move can add a kernel mapping, and their number is limited.
  Size move_unit() const;
  // Returns all idle pages to the kernel. The heap must have no lease.
  void unmap_idle();
  // Waits for any growth in progress to finish, and then calls `suspend`.
  Contents suspend_after_growth(Size unit);

  // The ranges that this class has reserved, and has mapped on a GPU, since the last call of
  // `take_additions`. Python is responsible for freeing and unmapping them.
  struct Additions {
    std::vector<Range> reserved, mapped;
  };
  Additions take_additions();

 private:
  Claim claim_or_reserve(Size size, Size preferred, bool extend);
  Chunk* grow(Size size, bool extend);
  Chunk* compact(Size size);
  void map(Address address, const Lease::Grant& grant);
  void record(std::vector<Range>& list, Range range);
  int gpu() const { return slot().value_or(kCpu) - kFirstGpu; }  // Negative on the host.

  std::mutex growth_mutex_;  // Held during calls to the daemon.
  Additions additions_;      // Guarded by `heaps_mutex`.
};

}  // namespace memlease

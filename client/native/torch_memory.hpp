// Charges for the memory that PyTorch's CUDA allocator obtains, or serves it from a region.
//
// These functions run while PyTorch's allocator is locked, so they never run Python.
#pragma once

#include <functional>

#include "budget.hpp"
#include "python_heap.hpp"

namespace memlease::torch_memory {

// How PyTorch uses the memory that it allocates through a hooked function.
enum class Use {
  Segment,  // PyTorch caches the memory. After a failure, it empties the cache and retries.
  Tensor,   // PyTorch may allocate per tensor, and never retries. A free keeps the budget granted.
};

// Charges for `size` bytes, and then calls `allocate`, which returns the memory's address or handle
// (its key), or zero on failure. If the charge fails, returns false without calling `allocate`.
bool charge(Slot slot, Size size, Use use, const std::function<Address()>& allocate);
// Calls `free`, and then refunds what was charged under this key, if anything was.
void refund(Address key, const std::function<void()>& free);

// These three functions track a CUDA memory handle. Its memory is refunded once the handle has been
// both released and unmapped, in either order.
void note_mapping(Address address, Address handle);
void refund_handle(Address handle, const std::function<void()>& release);
void refund_mappings(Address start, Size size);

// Allocates from a region's heap, and returns the address or zero. `heap` is a reference because it
// may be cleared by another thread, and is read only under `routes_mutex`.
Address allocate_in_region(PythonHeap* const& heap, Slot slot, Size size);
// Frees memory from `allocate_in_region`. Returns false if the address is not from a region.
bool free_in_region(Address address);

// The region that serves this thread's cudaMalloc calls on a slot. Python keeps its heap alive.
struct Region {
  PythonHeap* heap;
  bool graphs_only;  // If true, the region serves only streams that are being captured.
};
inline thread_local Region regions[kSlots];

// Returns and clears the reason for the last failed allocation. The result is empty if the thread
// that failed has allocated successfully since then.
std::string take_last_failure();

}  // namespace memlease::torch_memory

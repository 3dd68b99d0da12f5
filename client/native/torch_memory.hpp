// The memory beneath PyTorch's CUDA allocator: charging for it, or taking it from a region.
//
// All of this runs while that allocator is locked, so it runs no Python.
#pragma once

#include <functional>

#include "budget.hpp"
#include "python_heap.hpp"

namespace memlease::torch_memory {

// How PyTorch uses the function that it has called.
enum class Use {
  Segment,  // It caches the memory. If it is refused, it empties the cache and asks again.
  Tensor,   // It may ask for each tensor, and asks once. The budget stays granted after a free.
};

// Charges for `size` bytes, and then calls `allocate`, which gives the address or handle that the
// memory goes by, or zero. False if it was refused, and `allocate` was not called.
bool charge(Slot slot, Size size, Use use, const std::function<Address()>& allocate);
// Calls `free`, and then refunds what was charged under this key, if anything was.
void refund(Address key, const std::function<void()>& free);

// A handle's memory lasts until it is both released and unmapped, in either order.
void note_mapping(Address address, Address handle);
void refund_handle(Address handle, const std::function<void()>& release);
void refund_mappings(Address start, Size size);

// Zero if it is refused. `heap` is read under `routes_mutex`.
Address allocate_in_region(PythonHeap* const& heap, Slot slot, Size size);
// False if the address is not a region's.
bool free_in_region(Address address);

// By slot, the region that takes this thread's cudaMalloc. Python keeps its heap alive.
struct Region {
  PythonHeap* heap;
  bool graphs_only;  // It takes only what is allocated for a stream that is being captured.
};
inline thread_local Region regions[kSlots];

// The reason for the last refusal, unless that thread has had memory since. It is given once.
std::string take_refusal();

}  // namespace memlease::torch_memory

// The entry points that frameworks call. Each is in a file of its own.
#pragma once

#include "python_heap.hpp"

namespace memlease {

void bind_cupy_hook(nb::module_& module);
void bind_numpy_hook(nb::module_& module);
void bind_torch_cuda_hook(nb::module_& module);
void bind_torch_host_hook(nb::module_& module);
void bind_torch_lock(nb::module_& module);
void bind_torch_pluggable(nb::module_& module);
void bind_torch_memory(nb::module_& module);
void bind_step_heap(nb::module_& module);
void bind_lease(nb::module_& module);
void bind_faults(nb::module_& module);

void hook_allocator_lock(const std::string& c10_cuda);
// Charges for the physical memory that a library creates and maps. False if it does not.
bool charge_for_handles(const std::string& library);
// Has Python connect for this thread's host tensors, if it has not and can.
void connect_for_host_tensors() noexcept;
// The heap that serves every host tensor of this thread, if there is one. With `routes_mutex`.
GrowingHeap* heap_of_host_tensors();
// From the training steps' heap. Null for a size that is left to the C library. It throws a Refusal.
void* allocate_for_step(Size size);
// False if the address is not that heap's. With `routes_mutex`.
bool free_for_step(Address address);
// Frees the small blocks of this heap that NumPy's hook keeps at hand.
void free_spare_arrays(const Heap& heap);
// Makes PyTorch's pools forget a region that is about to go. The caller has `routes_mutex`.
void forget_pluggable(const Heap& region);

}  // namespace memlease

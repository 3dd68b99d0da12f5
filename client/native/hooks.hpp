// Declarations shared by the allocator hooks that frameworks call. Each hook has its own file.
#pragma once

#include <optional>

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
void bind_termination(nb::module_& module);
void bind_copying(nb::module_& module);
void bind_pagemap(nb::module_& module);
void bind_table(nb::module_& module);

// Returns whether this process has written to any page of a range in a copy-on-write mapping, or
// nothing if the kernel does not say.
std::optional<bool> has_private_pages(std::uintptr_t address, std::size_t size);

// Redirects the mutex calls of PyTorch's CUDA allocator, as torch_lock.cpp explains.
void hook_allocator_lock(const std::string& c10_cuda);
// Hooks a library's cuMemCreate and related calls, so that the memory it creates is charged.
// Returns false if the library does not import them.
bool charge_for_handles(const std::string& library);
// Calls Python to connect to the daemon and find the heap for this thread's host tensors. It does
// nothing if the thread already has a heap, or must not call Python.
void connect_for_host_tensors() noexcept;
// Returns the heap for this thread's host tensors, or null. The caller must hold `routes_mutex`.
GrowingHeap* heap_of_host_tensors();
// Allocates from the heap for training steps, or throws AllocationError. Returns null if the size
// is so small that the C library should serve it.
void* allocate_for_step(Size size);
// Frees a block of the heap for training steps. Returns false if the address is not from that heap.
// The caller must hold `routes_mutex`.
bool free_for_step(Address address);
// Frees the small blocks of this heap that NumPy's hook has cached.
void free_spare_arrays(const Heap& heap);
// Detaches PyTorch's pools from a region that is about to be destroyed. The caller must hold
// `routes_mutex`.
void forget_pluggable(const Heap& region);

}  // namespace memlease

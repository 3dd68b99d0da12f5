// The entry points that frameworks call. Each is in a file of its own.
#pragma once

#include "python_heap.hpp"

namespace memlease {

void bind_cupy_hook(nb::module_& module);
void bind_numpy_hook(nb::module_& module);
void bind_torch_hook(nb::module_& module);

// Frees the small blocks of this heap that NumPy's hook keeps at hand.
void free_spare_arrays(const Heap& heap);
// Makes PyTorch's hook forget a heap that is about to go.
void drop_fences(const Heap& heap);

}  // namespace memlease

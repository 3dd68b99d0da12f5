// Which heap a framework's allocation goes to, and what happens when that one cannot serve it.
//
// Python decides: it knows the default client, and the regions that a thread is in. Each thread
// remembers the heap that last served it on each device, and goes straight there until it enters or
// leaves a region, or all routes are reset.
#pragma once

#include <string>
#include <utility>

#include "python_heap.hpp"

namespace memlease {

// A thread without the GIL holds this while it follows a route. It comes before `heaps_mutex`.
inline std::mutex routes_mutex;
// It changes under both that mutex and the GIL, so either is enough to read it.
inline unsigned routes_version = 1;

struct Routes {
  bool in_region = false;
  unsigned version = 0;
  PythonHeap* heaps[kSlots] = {};

  PythonHeap* to(Slot slot) const { return version == routes_version ? heaps[slot] : nullptr; }
};

inline thread_local Routes this_thread;

void reset_routes();

// With the GIL: the hooks hold this heap from now on, until Python has them let go of it.
PythonHeap* keep_for_hooks(nb::handle heap);

// With the GIL: calls `serve(slot, size, handle)`, and routes this thread to the heap of the block
// that it gives. Anything else that it gives is passed on, and null means that it raised.
PyObject* serve_and_route(PyObject* serve, Slot slot, Size size, std::uint64_t stream);

// The same for a caller that may lack the GIL, and has no way to raise a Python exception. In place
// of a block, `serve` gives a tuple of `out_of_memory` and `why`.
struct Served : Held {
  bool out_of_memory = false;
  std::string why;
};
Served serve_quietly(PyObject* serve, Slot slot, Size size, std::uint64_t stream);

// Likewise routes this thread to the heap that `find(reconnect)` gives. In place of a heap that
// gives the reason as bytes, which is returned.
std::string route_quietly(PyObject* find, Slot slot, bool reconnect);

// As `heap.allocate_or_grow`, with the caller's lock on `routes_mutex` released meanwhile.
Chunk* allocate_unlocked(PythonHeap& heap, Size size, std::unique_lock<std::mutex>& lock);

}  // namespace memlease

// Routing: chooses the heap for a framework's allocation, and calls Python if that heap cannot
// serve it.
//
// Python chooses the heap, because it knows the default client and the regions that a thread is in.
// Each thread caches, for each device, the heap that last served it. This cached heap is the
// thread's route, and it is valid until the thread enters or leaves a region, or all routes are
// reset.
#pragma once

#include <string>
#include <utility>

#include "python_heap.hpp"

namespace memlease {

// A thread without the GIL holds this mutex while it uses a route. Lock it before `heaps_mutex`.
inline std::mutex routes_mutex;
// Incremented to invalidate all routes. It changes only while both `routes_mutex` and the GIL are
// held, so either lock is enough to read it.
inline unsigned routes_version = 1;

struct Routes {
  bool in_region = false;
  unsigned version = 0;
  PythonHeap* heaps[kSlots] = {};

  PythonHeap* to(Slot slot) const { return version == routes_version ? heaps[slot] : nullptr; }
};

inline thread_local Routes this_thread;

void reset_routes();

// Takes the hooks' shared reference to this heap, which lasts until Python calls
// `Heap.release_from_hooks`. The caller must hold the GIL.
PythonHeap* keep_for_hooks(nb::handle heap);

// Calls `serve(slot, size, stream)` and returns its result, or null if it raised. If the result is
// a block, this thread is routed to the block's heap. The caller must hold the GIL.
PyObject* serve_and_route(PyObject* serve, Slot slot, Size size, std::uint64_t stream);

// `serve_quietly` is `serve_and_route` for a caller that may not hold the GIL and cannot raise a
// Python exception. On failure, `serve` returns the tuple (out_of_memory, why) instead of a block.
struct Served : Allocation {
  bool out_of_memory = false;
  std::string why;
};
Served serve_quietly(PyObject* serve, Slot slot, Size size, std::uint64_t stream);

// Routes this thread to the heap that `find(reconnect)` returns, and returns an empty string. On
// failure, `find` returns the reason as bytes, and this function returns that reason. The caller
// need not hold the GIL.
std::string route_quietly(PyObject* find, Slot slot, bool reconnect);

// Calls `heap.allocate_or_grow`, and releases the caller's lock on `routes_mutex` during the call.
Chunk* allocate_unlocked(PythonHeap& heap, Size size, std::unique_lock<std::mutex>& lock);

}  // namespace memlease

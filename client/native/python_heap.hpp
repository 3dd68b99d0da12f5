// A heap as a Python object. client/memlease/_internal/heap/growth.py subclasses it, and adds the
// slow paths.
#pragma once

#include "growth.hpp"
#include "streams.hpp"

namespace memlease {

struct PythonHeap : GrowingHeap {
  PythonHeap(ReleaseUnit release, Size alignment, Size granule, Address live_counter, Slot slot,
             std::tuple<Size, Size, bool> rounding, nb::type_object block_type)
      : GrowingHeap(release, alignment, granule,
                    reinterpret_cast<std::atomic<std::int64_t>*>(live_counter), slot,
                    {std::get<0>(rounding), std::get<1>(rounding), std::get<2>(rounding)}),
        on_host(slot < kFirstGpu),
        ordinal(slot - kFirstGpu),
        block_type(std::move(block_type)) {}

  // `wrap` and `take` return a new reference to a block, or to None if there is no chunk.
  PyObject* wrap(PyObject* self, Chunk* chunk, Size size, Stream stream) {
    if (!chunk) Py_RETURN_NONE;
    auto* type = reinterpret_cast<PyTypeObject*>(block_type.ptr());
    return wrap_chunk(type, self, this, chunk, size, stream, on_host);
  }
  PyObject* take(PyObject* self, Size size, Stream stream) {
    return wrap(self, allocate(size, stream), size, stream);
  }
  PyObject* take(PyObject* self, Size size, const CurrentStream& stream) {
    if (stream.handle > kPerThreadHandle) {
      const nb::int_ handle(stream.handle);
      if (stream.owner) {
        known_streams[handle] = stream.owner;
      } else if (!known_streams.contains(handle)) {
        call(nb::getattr(self, "note_stream"), handle, nb::none());
      }
    }
    return take(self, size, tag_of(stream.handle));
  }

  const bool on_host;
  const nb::int_ ordinal;
  const nb::object block_type;
  nb::dict known_streams;  // Maps handles to stream objects, which keep CuPy's handles valid.
  bool is_pooled = true;   // If false, the heap must not keep idle memory.
  // Whether the hooks hold a reference to this heap. A hook's block may be freed without the GIL,
  // so it cannot hold a reference itself. Instead the hooks share one reference, which they take
  // when a thread is first routed to the heap.
  bool is_routed = false;
  // The number of threads that are growing the heap, and so rely on the hooks' reference. Guarded
  // by `routes_mutex`.
  int growing = 0;
  PyObject* object = nullptr;  // This heap's Python object, set when the heap is first routed.
};

}  // namespace memlease

// A heap as a Python object. memlease/_internal/heap/growth.py derives from it, and adds the slow paths.
#pragma once

#include "growth.hpp"
#include "streams.hpp"

namespace memlease {

struct PythonHeap : GrowingHeap {
  PythonHeap(Backing backing, Size alignment, Size granule, Address live_counter, Slot slot,
             std::tuple<Size, Size, bool> rounding, nb::type_object block_type)
      : GrowingHeap(backing, alignment, granule,
                    reinterpret_cast<std::atomic<std::int64_t>*>(live_counter), slot,
                    {std::get<0>(rounding), std::get<1>(rounding), std::get<2>(rounding)}),
        on_host(slot < kFirstGpu),
        ordinal(slot - kFirstGpu),
        block_type(std::move(block_type)) {}

  // Each gives a new reference to a block, or to None for want of a chunk.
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
  nb::dict known_streams;  // By handle. CuPy's objects keep their handles valid.
  bool is_pooled = true;   // Otherwise it is to keep nothing that is idle.
  // A hook's block holds no reference to its heap, since it may be freed without the GIL. So from
  // when a route first leads here, the hooks together hold one.
  bool is_routed = false;
  int growing = 0;             // Threads, under `routes_mutex`. They rely on that reference.
  PyObject* object = nullptr;  // Itself, once it is routed.
};

}  // namespace memlease

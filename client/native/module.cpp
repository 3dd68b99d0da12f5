// memlease._core: the heap and its blocks, as Python sees them. _core.pyi lists the interface.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>
#include <pthread.h>

#include "block.hpp"
#include "heap.hpp"

namespace nb = nanobind;
using namespace memlease;

namespace {

using SegmentTuple = std::tuple<Address, Size, std::int64_t>;

SegmentTuple as_tuple(const Segment& segment) {
  return {segment.address, segment.size, segment.hold};
}

std::vector<SegmentTuple> as_tuples(const std::vector<Segment>& segments) {
  std::vector<SegmentTuple> tuples;
  for (const Segment& segment : segments) tuples.push_back(as_tuple(segment));
  return tuples;
}

struct PythonHeap : ProcessHeap {
  PythonHeap(Backing backing, Size alignment, Size granule, Address live_counter, bool on_host,
             nb::type_object block_type)
      : ProcessHeap(backing, alignment, granule,
                    reinterpret_cast<std::atomic<std::int64_t>*>(live_counter)),
        on_host(on_host),
        block_type(std::move(block_type)) {}

  // A new reference to a block, or to None for a null chunk.
  PyObject* wrap(PyObject* self, Chunk* chunk, Size size, Stream stream) {
    if (!chunk) Py_RETURN_NONE;
    auto* type = reinterpret_cast<PyTypeObject*>(block_type.ptr());
    return wrap_chunk(type, self, this, chunk, size, stream, on_host);
  }

  const bool on_host;
  const nb::object block_type;
};

// take(size, stream=IDLE): the hot path. For anything but a plain size that fits, it returns
// None and leaves the checking, growing and explaining to Python.
PyObject* take(PyObject* self, PyObject* const* args, Py_ssize_t count) {
  auto* heap = nb::inst_ptr<PythonHeap>(self);
  if (count < 1 || !PyLong_CheckExact(args[0]) || heap->inherited()) Py_RETURN_NONE;
  int overflow;
  const long long size = PyLong_AsLongLongAndOverflow(args[0], &overflow);
  if (size <= 0) Py_RETURN_NONE;
  const Stream stream = count > 1 ? PyLong_AsUnsignedLongLong(args[1]) : kIdle;
  if (count > 1 && PyErr_Occurred()) return nullptr;
  try {
    return heap->wrap(self, heap->allocate(size, stream), size, stream);
  } catch (const std::bad_alloc&) {
    return PyErr_NoMemory();
  }
}

PyMethodDef take_method = {
    "take", reinterpret_cast<PyCFunction>(reinterpret_cast<void*>(take)), METH_FASTCALL, nullptr};

// memlease.alloc. Calling a Python function costs more than a warm allocation does, so this serves
// the host from the default client's heaps, and hands all else to Python.
PyObject* default_heaps = nullptr;  // A dict of PythonHeap, by device.
PyObject* slow_alloc = nullptr;
thread_local bool in_region = false;

PyObject* alloc(PyObject*, PyObject* const* args, Py_ssize_t count, PyObject* keywords) {
  const bool device_by_name =
      count == 1 && keywords && PyTuple_GET_SIZE(keywords) == 1 &&
      PyUnicode_CompareWithASCIIString(PyTuple_GET_ITEM(keywords, 0), "device") == 0;
  if (!in_region && (device_by_name || (!keywords && (count == 1 || count == 2)))) {
    PyObject* device = device_by_name || count == 2 ? args[1] : Py_None;
    const nb::object heap = nb::borrow(PyDict_GetItem(default_heaps, device));
    if (heap && nb::inst_ptr<PythonHeap>(heap)->on_host) {
      PyObject* block = take(heap.ptr(), args, 1);
      if (block != Py_None) return block;
      Py_DECREF(block);
    }
  }
  return PyObject_Vectorcall(slow_alloc, args, count, keywords);
}

void route_alloc(nb::dict heaps, nb::callable slow) {
  Py_XSETREF(default_heaps, heaps.release().ptr());
  Py_XSETREF(slow_alloc, slow.release().ptr());
}

PyMethodDef functions[] = {
    {"alloc", reinterpret_cast<PyCFunction>(reinterpret_cast<void*>(alloc)),
     METH_FASTCALL | METH_KEYWORDS,
     "alloc(size, device=None, *, failsafe=False, timeout=0)\n--\n\n"
     "A `Block` from the default client. See `Client.alloc`."},
    {},
};

nb::object steal(PyObject* object) {
  if (!object) throw nb::python_error();
  return nb::steal(object);
}

nb::object commit(nb::pointer_and_handle<PythonHeap> self, const std::vector<SegmentTuple>& tuples,
                  Size size, Stream stream) {
  std::vector<Segment> segments;
  for (const auto& [address, length, hold] : tuples) segments.push_back({address, length, hold});
  return steal(self.p->wrap(self.h.ptr(), self.p->commit(segments, size, stream), size, stream));
}

std::optional<std::tuple<Address, Size, Size>> claim(PythonHeap& heap, Size size, Size preferred,
                                                     Stream stream, bool extend) {
  const auto claim = heap.claim(size, preferred, stream, extend);
  if (!claim) return std::nullopt;
  return std::tuple(claim->address, claim->needed, claim->claimed);
}

std::vector<SegmentTuple> take_idle(PythonHeap& heap, Size wanted, std::optional<Address> around) {
  return as_tuples(heap.take_idle(wanted, around));
}

std::vector<nb::object> blocks(const PythonHeap& heap) {
  std::vector<nb::object> found;
  if (heap.inherited()) return found;  // Its books no longer follow its blocks.
  for (void* owner : heap.owners()) {
    auto* block = static_cast<PyObject*>(owner);
    if (Py_REFCNT(block) > 0) found.push_back(nb::borrow(block));  // Or it is being collected.
  }
  return found;
}

auto suspend(PythonHeap& heap, Size unit) {
  const Heap::Snapshot snapshot = heap.suspend(unit);
  std::vector<std::tuple<Address, Size>> live;
  for (const Range& range : snapshot.live) live.emplace_back(range.address, range.size);
  return std::tuple(as_tuples(snapshot.segments), live);
}

std::optional<SegmentTuple> segment_at(const PythonHeap& heap, Address address) {
  const auto segment = heap.segment_at(address);
  return segment ? std::optional(as_tuple(*segment)) : std::nullopt;
}

// The capsule's deleter has to be native: a consumer calls it from any thread, at any time.
nb::ndarray<std::uint8_t> cuda_capsule(nb::handle owner, Address address, std::size_t size,
                                       int ordinal) {
  return {reinterpret_cast<void*>(address), {size}, owner, {}, nb::dtype<std::uint8_t>(),
          nb::device::cuda::value, ordinal};
}

}  // namespace

NB_MODULE(_core, m) {
  // Heaps that back live arrays rightly outlast the interpreter.
  nb::set_leak_warnings(false);
  pthread_atfork(nullptr, nullptr, [] { ++ProcessHeap::forks; });

  m.attr("IDLE") = kIdle;
  m.attr("Block") = steal(make_block_type());
  if (PyModule_AddFunctions(m.ptr(), functions) < 0) throw nb::python_error();
  m.def("route_alloc", route_alloc);
  m.def("set_in_region", [](bool inside) { in_region = inside; });
  m.def("cuda_capsule", cuda_capsule, nb::rv_policy::reference);

  nb::enum_<Backing>(m, "Backing")
      .value("PAGES", Backing::Pages)
      .value("SEGMENTS", Backing::Segments)
      .value("ISLANDS", Backing::Islands);

  nb::class_<PythonHeap> heap(m, "Heap", nb::is_generic());
  heap.def(nb::init<Backing, Size, Size, Address, bool, nb::type_object>())
      .def("add_range", [](PythonHeap& self, Address at, Size size) { self.add_range({at, size}); })
      .def("claim", claim)
      .def("commit", commit)
      .def("forget", &Heap::forget)
      .def("take_idle", take_idle, nb::arg("wanted"), nb::arg("around") = nb::none())
      .def("segment_at", segment_at)
      .def("blocks", blocks)
      .def("suspend", suspend)
      .def("resume", &Heap::resume)
      .def("clock", &Heap::clock)
      .def("settle", &Heap::settle, nb::arg("stream").none(), nb::arg("clock"))
      .def("streams", &Heap::streams)
      .def("validate", &Heap::validate)
      .def_prop_ro("backed_bytes", &Heap::backed_bytes)
      .def_prop_ro("live_bytes", &Heap::live_bytes)
      .def_prop_ro("inherited", &ProcessHeap::inherited);
  heap.attr("take") =
      steal(PyDescr_NewMethod(reinterpret_cast<PyTypeObject*>(heap.ptr()), &take_method));
}

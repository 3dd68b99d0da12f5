// The Python bindings of the heap and its blocks: the module memlease._internal.native.
// client/memlease/_internal/native.pyi lists the interface.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>
#include <pthread.h>

#include "hooks.hpp"
#include "routes.hpp"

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

// Heap.take(size, stream=<current stream>), the hot path of allocation. It returns a block if
// `size` is a positive int and a free chunk fits. Otherwise it returns None, and Python validates
// the size, grows the heap or raises the error.
PyObject* take(PyObject* self, PyObject* const* args, Py_ssize_t count) {
  auto* heap = nb::inst_ptr<PythonHeap>(self);
  if (count < 1 || !PyLong_CheckExact(args[0]) || heap->inherited()) Py_RETURN_NONE;
  int overflow;
  const long long size = PyLong_AsLongLongAndOverflow(args[0], &overflow);
  if (size <= 0) Py_RETURN_NONE;
  try {
    if (count > 1) return heap->take(self, size, nb::cast<Stream>(nb::handle(args[1])));
    if (heap->on_host) return heap->take(self, size, kIdle);
    return heap->take(self, size, stream_in_either(heap->ordinal));
  } catch (nb::python_error& error) {
    error.restore();
  } catch (const nb::cast_error&) {
    PyErr_SetString(PyExc_TypeError, "a stream handle must be a non-negative integer");
  } catch (const std::bad_alloc&) {
    PyErr_NoMemory();
  }
  return nullptr;
}

PyMethodDef take_method = {
    "take", reinterpret_cast<PyCFunction>(reinterpret_cast<void*>(take)), METH_FASTCALL, nullptr};

// The fast path of memlease.alloc. Calling a Python function costs more than allocating from a warm
// heap, so `alloc` tries the default client's heaps first and calls `slow_alloc` otherwise.
PyObject* default_heaps = nullptr;  // A dict of PythonHeap, by device.
PyObject* slow_alloc = nullptr;

PyObject* alloc(PyObject*, PyObject* const* args, Py_ssize_t count, PyObject* keywords) {
  const bool device_by_name =
      count == 1 && keywords && PyTuple_GET_SIZE(keywords) == 1 &&
      PyUnicode_CompareWithASCIIString(PyTuple_GET_ITEM(keywords, 0), "device") == 0;
  if (!this_thread.in_region && (device_by_name || (!keywords && (count == 1 || count == 2)))) {
    PyObject* device = device_by_name || count == 2 ? args[1] : Py_None;
    const nb::object heap = nb::borrow(PyDict_GetItemWithError(default_heaps, device));
    if (!heap && PyErr_Occurred()) return nullptr;
    if (heap) {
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

nb::object commit(nb::pointer_and_handle<PythonHeap> self, const std::vector<SegmentTuple>& tuples,
                  Size size, Stream stream) {
  std::vector<Segment> segments;
  for (const auto& [address, length, hold] : tuples) segments.push_back({address, length, hold});
  return checked(self.p->wrap(self.h.ptr(), self.p->commit(segments, size, stream), size, stream));
}

std::optional<std::tuple<Address, Size, Size>> claim(PythonHeap& heap, Size size, Size preferred,
                                                     Stream stream, bool extend) {
  const auto claim = heap.claim(size, preferred, stream, extend);
  if (!claim) return std::nullopt;
  return std::tuple(claim->address, claim->needed, claim->claimed);
}

std::vector<SegmentTuple> take_idle(PythonHeap& heap, Size wanted, std::optional<Address> around,
                                    bool whole) {
  free_spare_arrays(heap);
  return as_tuples(heap.take_idle(wanted, around, whole));
}

std::vector<nb::object> blocks(const PythonHeap& heap) {
  std::vector<nb::object> found;
  if (heap.inherited()) return found;  // An inherited heap does not record frees.
  for (void* owner : heap.owners()) {
    auto* block = static_cast<PyObject*>(owner);
    // A block with no references is being destroyed.
    if (Py_REFCNT(block) > 0) found.push_back(nb::borrow(block));
  }
  return found;
}

auto as_tuples(const std::vector<Range>& ranges) {
  std::vector<std::tuple<Address, Size>> tuples;
  for (const Range& range : ranges) tuples.emplace_back(range.address, range.size);
  return tuples;
}

auto suspend(PythonHeap& heap, Size unit) {
  const Heap::Contents contents = heap.suspend_after_growth(unit);
  return std::tuple(as_tuples(contents.segments), as_tuples(contents.live));
}

auto take_additions(PythonHeap& heap) {
  const auto [reserved, mapped] = heap.take_additions();
  return std::tuple(as_tuples(reserved), as_tuples(mapped));
}

void set_source(PythonHeap& heap, const LeaseHandle& lease, std::string device, Size capacity,
                std::vector<int> peers) {
  heap.source = {lease, std::move(device), capacity, std::move(peers)};
}

// Reserves addresses. A host heap keeps the GIL meanwhile, because the GIL may be its only lock.
bool reserve(PythonHeap& heap, Size size) {
  return heap.on_host ? heap.reserve(size) : without_gil([&] { return heap.reserve(size); });
}

std::optional<SegmentTuple> segment_at(const PythonHeap& heap, Address address) {
  const auto segment = heap.segment_at(address);
  return segment ? std::optional(as_tuple(*segment)) : std::nullopt;
}

// Drops the hooks' reference to a heap. Returns false if the heap has a live block or is growing.
bool release_from_hooks(nb::pointer_and_handle<PythonHeap> self) {
  if (self.p->live_bytes()) return false;
  reset_routes();
  std::unique_lock lock(routes_mutex);
  // A thread without the GIL may have started to allocate since the first check.
  if (self.p->growing || self.p->live_bytes()) return false;
  free_spare_arrays(*self.p);
  forget_pluggable(*self.p);
  const bool was_routed = std::exchange(self.p->is_routed, false);
  lock.unlock();
  if (was_routed) self.h.dec_ref();
  return true;
}

// Returns the gauges of a slot's live bytes and backed bytes.
auto read_usage(std::uint8_t slot, bool reset_peaks) {
  const std::lock_guard lock(heaps_mutex);
  auto& [live, backed] = usage_by_slot[std::min<Slot>(slot, kSlots - 1)];
  for (Gauge* gauge : {&live, &backed}) {
    if (reset_peaks) gauge->peak = gauge->current;
  }
  return std::tuple(live.read(), backed.read());
}

// Opens the allocation log with room for `capacity` entries. Returns false if it is already open.
bool open_log(Size capacity) {
  const std::lock_guard lock(heaps_mutex);
  if (allocation_log.open) return false;
  allocation_log.entries.reserve(capacity);  // Logging a free must not allocate or fail.
  allocation_log.capacity = capacity;
  return allocation_log.open = true;
}

auto close_log() {
  Log log;
  {
    const std::lock_guard lock(heaps_mutex);
    std::swap(log, allocation_log);
  }
  nb::list entries;
  for (const auto& [kind, slot, address, requested, actual, time, scope] : log.entries) {
    entries.append(nb::make_tuple(int{kind}, slot, address, requested, actual, time, scope));
  }
  return std::tuple(entries, log.dropped);
}

// Locks both mutexes before a fork, because threads without the GIL may be using the heaps.
void before_fork() {
  routes_mutex.lock();
  heaps_mutex.lock();
}

void after_fork() {
  heaps_mutex.unlock();
  routes_mutex.unlock();
}

void start_child() {
  ++ProcessHeap::forks;
  ++routes_version;
  std::fill(std::begin(usage_by_slot), std::end(usage_by_slot), Usage{});
  allocation_log = {};
  after_fork();
}

// Wraps GPU memory for DLPack. The deleter must be native code, because a consumer may call it from
// any thread at any time.
nb::ndarray<std::uint8_t> cuda_capsule(nb::handle owner, Address address, std::size_t size,
                                       int ordinal) {
  return {reinterpret_cast<void*>(address), {size}, owner, {}, nb::dtype<std::uint8_t>(),
          nb::device::cuda::value, ordinal};
}

}  // namespace

NB_MODULE(native, m) {
  // A heap that backs live arrays is expected to outlive the interpreter.
  nb::set_leak_warnings(false);
  pthread_atfork(before_fork, after_fork, start_child);

  m.attr("IDLE") = kIdle;
  m.attr("PER_THREAD") = kPerThread;
  m.attr("MANY") = kMany;
  m.attr("CPU") = kCpu;
  m.attr("PINNED") = kPinned;
  m.attr("SHARED") = kShared;
  m.attr("FIRST_GPU") = kFirstGpu;
  m.attr("SLOTS") = kSlots;
  m.attr("Block") = checked(make_block_type());
  if (PyModule_AddFunctions(m.ptr(), functions) < 0) throw nb::python_error();
  m.def("untrack_blocks", [](nb::type_object type) {
    untrack_blocks(reinterpret_cast<PyTypeObject*>(type.ptr()));
  });
  m.def("route_alloc", route_alloc);
  m.def("set_in_region", [](bool inside) { this_thread = {inside}; });
  m.def("reset_routes", reset_routes);
  m.def("read_usage", read_usage);
  m.def("open_log", open_log);
  m.def("close_log", close_log);
  m.def("log_scope", [] { return Log::scope; });
  m.def("set_log_scope", [](int scope) { Log::scope = scope; });
  bind_streams(m);
  bind_faults(m);
  bind_termination(m);
  bind_copying(m);
  bind_pagemap(m);
  bind_table(m);
  bind_cupy_hook(m);
  bind_numpy_hook(m);
  bind_lease(m);
  bind_step_heap(m);
  bind_torch_cuda_hook(m);
  bind_torch_host_hook(m);
  bind_torch_lock(m);
  bind_torch_memory(m);
  bind_torch_pluggable(m);
  m.def("cuda_capsule", cuda_capsule, nb::rv_policy::reference);

  nb::enum_<ReleaseUnit>(m, "ReleaseUnit")
      .value("PAGES", ReleaseUnit::Pages)
      .value("SEGMENTS", ReleaseUnit::Segments)
      .value("SEPARATE_SEGMENTS", ReleaseUnit::SeparateSegments);

  nb::class_<PythonHeap> heap(m, "Heap", nb::is_generic());
  heap.def(nb::init<ReleaseUnit, Size, Size, Address, Slot, std::tuple<Size, Size, bool>,
                    nb::type_object>())
      .def("footprint", &Heap::footprint)
      .def("release_from_hooks", release_from_hooks)
      .def("add_range", [](PythonHeap& self, Address at, Size size) { self.add_range({at, size}); })
      .def("set_source", set_source)
      .def("reserve", reserve)
      .def("growth_step", &GrowingHeap::growth_step)
      .def("take_additions", take_additions)
      .def("claim", claim)
      .def("commit", commit)
      .def("mark_unbacked", &Heap::mark_unbacked)
      .def("take_idle", take_idle, nb::arg("wanted"), nb::arg("around") = nb::none(),
           nb::arg("whole") = false)
      .def("segment_at", segment_at)
      .def("blocks", blocks)
      .def("suspend", suspend)
      .def("resume", &Heap::resume)
      .def("clock", &Heap::clock)
      .def("mark_idle", &Heap::mark_idle, nb::arg("stream").none(), nb::arg("clock"))
      .def("streams", &Heap::streams)
      .def("validate", &Heap::validate)
      .def_prop_ro("backed_bytes", &Heap::backed_bytes)
      .def_prop_ro("live_bytes", &Heap::live_bytes)
      .def_ro("is_routed", &PythonHeap::is_routed)
      .def_ro("known_streams", &PythonHeap::known_streams)
      .def_rw("is_region", &PythonHeap::is_region)
      .def_rw("is_pooled", &PythonHeap::is_pooled)
      .def_prop_ro("inherited", &ProcessHeap::inherited);
  heap.attr("take") =
      checked(PyDescr_NewMethod(reinterpret_cast<PyTypeObject*>(heap.ptr()), &take_method));
}

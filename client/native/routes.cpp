#include "routes.hpp"

#include "signals.hpp"

namespace memlease {
namespace {

template <class Work>
void with_gil(Work work) {
  const PyGILState_STATE state = guard_against_exit(PyGILState_Ensure);
  PyObject *type, *value, *traceback;
  PyErr_Fetch(&type, &value, &traceback);
  work();
  PyErr_Restore(type, value, traceback);
  PyGILState_Release(state);
}

// Routes this thread's allocations on `slot` to `heap`. `version` is the value that
// `routes_version` had before Python was called.
void route(nb::handle heap, Slot slot, unsigned version) {
  if (this_thread.version != version) this_thread = {this_thread.in_region, version};
  this_thread.heaps[slot] = keep_for_hooks(heap);
}

}  // namespace

PythonHeap* keep_for_hooks(nb::handle object) {
  auto* heap = nb::inst_ptr<PythonHeap>(object);
  heap->object = object.ptr();
  if (!std::exchange(heap->is_routed, true)) object.inc_ref();
  return heap;
}

void reset_routes() {
  const std::lock_guard lock(routes_mutex);
  ++routes_version;
}

PyObject* serve_and_route(PyObject* serve, Slot slot, Size size, std::uint64_t stream) {
  const unsigned version = routes_version;
  PyObject* block =
      guard_against_exit([&] { return PyObject_CallFunction(serve, "iKK", slot, size, stream); });
  if (!block || PyTuple_Check(block)) return block;

  PyObject* owner = PyObject_GetAttrString(block, "_owner");
  if (!owner) {
    Py_DECREF(block);
    return nullptr;
  }
  route(owner, slot, version);
  Py_DECREF(owner);
  return block;
}

Served serve_quietly(PyObject* serve, Slot slot, Size size, std::uint64_t stream) {
  Served served;
  served.why = "Python is exiting, or raised the exception that is printed on stderr";
  if (python_is_exiting()) return served;
  with_gil([&] {
    PyObject* answer = despite_signals([&] { return serve_and_route(serve, slot, size, stream); });
    int out_of_memory;
    const char* why;
    if (answer && !PyTuple_Check(answer)) {
      static_cast<Allocation&>(served) = unwrap_chunk(answer);
    } else if (answer && PyArg_ParseTuple(answer, "py", &out_of_memory, &why)) {
      served.out_of_memory = out_of_memory;
      served.why = why;
    }
    Py_XDECREF(answer);
  });
  return served;
}

std::string route_quietly(PyObject* find, Slot slot, bool reconnect) {
  std::string why = "Python raised the exception that is printed on stderr";
  with_gil([&] {
    const unsigned version = routes_version;
    PyObject* answer = despite_signals([&] { return PyObject_CallFunction(find, "i", reconnect); });
    if (!answer) return;
    why = PyBytes_Check(answer) ? PyBytes_AS_STRING(answer) : "";
    if (!PyBytes_Check(answer)) route(answer, slot, version);
    Py_DECREF(answer);
  });
  return why;
}

Chunk* allocate_unlocked(PythonHeap& heap, Size size, std::unique_lock<std::mutex>& lock) {
  struct Unlocked {
    PythonHeap& heap;
    std::unique_lock<std::mutex>& lock;
    ~Unlocked() {
      lock.lock();
      --heap.growing;
    }
  } const unlocked{heap, lock};
  ++heap.growing;
  lock.unlock();
  return heap.allocate_or_grow(size);
}

}  // namespace memlease

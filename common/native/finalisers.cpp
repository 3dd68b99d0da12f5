// memlease_common.finalisers: protects memlease's finalisers from signals, and keeps the cycle
// collector from running the program's finalisers on memlease's helper threads.
//
// A finaliser may need a lock that the program holds while it waits for a helper thread, or may
// have to run on the thread that created its object. Python collects on whichever thread crosses a
// threshold, and collection cannot be disabled for a single thread. When a collection starts on a
// helper thread, this module therefore holds a reference to every object so that nothing is freed,
// and schedules a collection on the main thread instead.
//
// The module is in C++ because other threads and signal handlers could interrupt Python code.
#include <algorithm>
#include <utility>

#include "signals.hpp"

namespace memlease {
namespace {

constexpr int kNone = -1, kOldest = 2;

PyObject* gc_module;
// A context variable that is set on helper threads. A thread_local would not work, because gevent's
// threads are not system threads.
PyObject* helper_mark;
PyObject* referenced;  // A list that keeps all objects alive during a collection on a helper.
int deferred = kNone;  // The generation that the main thread must collect.
bool is_scheduled = false;

bool on_helper() {
  PyObject* mark = nullptr;
  PyContextVar_Get(helper_mark, nullptr, &mark);
  Py_XDECREF(mark);
  return mark;
}

int collect_deferred(void*) {
  is_scheduled = false;
  // Under gevent, a helper can run on the main thread. The next collection schedules this again.
  if (on_helper()) return 0;
  const int generation = std::exchange(deferred, kNone);
  if (generation == kNone || !PyGC_IsEnabled()) return 0;
  PyObject* count = PyObject_CallMethod(gc_module, "collect", "i", generation);
  Py_XDECREF(count);
  return count ? 0 : -1;
}

// The callback for gc.callbacks, which Python calls at the start and the end of each collection.
PyObject* on_collection(PyObject*, PyObject* arguments) {
  PyObject *phase, *info;
  if (!PyArg_ParseTuple(arguments, "UO!", &phase, &PyDict_Type, &info)) return nullptr;
  if (PyUnicode_CompareWithASCIIString(phase, "start")) {
    Py_CLEAR(referenced);
    if (deferred != kNone && !is_scheduled) {
      is_scheduled = !Py_AddPendingCall(collect_deferred, nullptr);
    }
  } else if (on_helper()) {
    const int generation = PyLong_AsLong(PyDict_GetItemString(info, "generation"));
    // The garbage survives this collection, and so moves to the next older generation.
    deferred = std::max(deferred, std::min(generation + 1, kOldest));
    referenced = generation ? PyObject_CallMethod(gc_module, "get_objects", nullptr)
                            : PyObject_CallMethod(gc_module, "get_objects", "i", 0);
    if (!referenced) return nullptr;
  }
  Py_RETURN_NONE;
}

PyObject* become_helper(PyObject*, PyObject*) {
  // Setting the mark allocates, which could start a collection.
  const bool was_enabled = PyGC_Disable();
  PyObject* token = PyContextVar_Set(helper_mark, Py_True);
  if (was_enabled) PyGC_Enable();
  return token;
}

PyObject* run_as_helper(PyObject*, PyObject* work) {
  PyObject* token = become_helper(nullptr, nullptr);
  if (!token) return nullptr;
  Py_DECREF(token);
  return PyObject_CallNoArgs(work);
}

PyObject* call_despite_signals(PyObject*, PyObject* arguments) {
  PyObject *function, *argument;
  if (!PyArg_UnpackTuple(arguments, "despite_signals", 2, 2, &function, &argument)) return nullptr;
  // Skip the call at exit: modules are partly destroyed, and a forked child may still use the
  // resource that the call would release.
  if (python_is_exiting()) Py_RETURN_NONE;
  Py_XDECREF(despite_signals([&] { return PyObject_CallOneArg(function, argument); }));
  Py_RETURN_NONE;
}

// These functions use the C API, because nanobind's frames abort the process when an exiting
// interpreter unwinds a thread.
PyMethodDef functions[] = {
    {"on_collection", on_collection, METH_VARARGS, nullptr},
    {"become_helper", become_helper, METH_NOARGS, nullptr},
    {"run_as_helper", run_as_helper, METH_O, nullptr},
    {"despite_signals", call_despite_signals, METH_VARARGS, nullptr},
    {},
};

}  // namespace
}  // namespace memlease

NB_MODULE(finalisers, module) {
  using namespace memlease;
  gc_module = nb::module_::import_("gc").release().ptr();
  helper_mark = checked(PyContextVar_New("memlease_helper", nullptr)).release().ptr();
  if (PyModule_AddFunctions(module.ptr(), functions) < 0) throw nb::python_error();
}

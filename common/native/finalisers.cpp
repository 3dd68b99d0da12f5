// memlease_common.finalisers: protects memlease's finalisers from signals, and keeps the cycle
// collector from running the program's finalisers on memlease's helper threads.
//
// A finaliser may need a lock that the program holds while it waits for such a thread, or may be
// tied to the thread that made its object. Python collects on whichever thread crosses a threshold,
// and has no switch for one thread. So a collection that starts on one of ours finds every object
// referenced, and the main thread then collects in its place.
//
// None of this is Python code, during which other threads and signal handlers could run.
#include <algorithm>
#include <utility>

#include "signals.hpp"

namespace memlease {
namespace {

constexpr int kNone = -1, kOldest = 2;

PyObject* gc_module;
PyObject* helper_mark;  // A context variable, since gevent's threads are not the system's.
PyObject* referenced;   // A list, during a collection on a helper.
int owed = kNone;       // The generation that the main thread is to collect.
bool is_scheduled = false;

bool on_helper() {
  PyObject* mark = nullptr;
  PyContextVar_Get(helper_mark, nullptr, &mark);
  Py_XDECREF(mark);
  return mark;
}

int collect_owed(void*) {
  is_scheduled = false;
  if (on_helper()) return 0;  // Under gevent. The next collection schedules this again.
  const int generation = std::exchange(owed, kNone);
  if (generation == kNone || !PyGC_IsEnabled()) return 0;
  PyObject* count = PyObject_CallMethod(gc_module, "collect", "i", generation);
  Py_XDECREF(count);
  return count ? 0 : -1;
}

// For gc.callbacks.
PyObject* on_collection(PyObject*, PyObject* arguments) {
  PyObject *phase, *info;
  if (!PyArg_ParseTuple(arguments, "UO!", &phase, &PyDict_Type, &info)) return nullptr;
  if (PyUnicode_CompareWithASCIIString(phase, "start")) {
    Py_CLEAR(referenced);
    if (owed != kNone && !is_scheduled) is_scheduled = !Py_AddPendingCall(collect_owed, nullptr);
  } else if (on_helper()) {
    const int generation = PyLong_AsLong(PyDict_GetItemString(info, "generation"));
    owed = std::max(owed, std::min(generation + 1, kOldest));  // That is where the garbage moves.
    referenced = generation ? PyObject_CallMethod(gc_module, "get_objects", nullptr)
                            : PyObject_CallMethod(gc_module, "get_objects", "i", 0);
    if (!referenced) return nullptr;
  }
  Py_RETURN_NONE;
}

PyObject* become_helper(PyObject*, PyObject*) {
  const bool was_enabled = PyGC_Disable();  // Setting the mark makes objects.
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
  // At exit the modules are half gone, and a forked child may still use what is being dropped.
  if (python_is_exiting()) Py_RETURN_NONE;
  Py_XDECREF(despite_signals([&] { return PyObject_CallOneArg(function, argument); }));
  Py_RETURN_NONE;
}

// Not bound by nanobind, whose frames do not survive the end of a thread at Python's exit.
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

// Helpers for calling Python where no exception can be raised: in an allocator hook or a finaliser.
#pragma once

#include <sys/syscall.h>
#include <unistd.h>

#include "calls.hpp"

namespace memlease {

// Clears the current exception, and returns it.
inline PyObject* take_exception() {
  PyObject *type, *value, *traceback;
  PyErr_Fetch(&type, &value, &traceback);
  PyErr_NormalizeException(&type, &value, &traceback);
  // common/memlease_common/signals.py recognises a signal handler's exception by its traceback.
  if (traceback) PyException_SetTraceback(value, traceback);
  Py_XDECREF(type);
  Py_XDECREF(traceback);
  return value;
}

// Takes ownership of the exception, and raises it when the main thread next runs Python.
inline void raise_later(PyObject* exception) {
  const auto raise = [](void* pointer) {
    auto* pending = static_cast<PyObject*>(pointer);
    PyErr_SetObject(reinterpret_cast<PyObject*>(Py_TYPE(pending)), pending);
    Py_DECREF(pending);
    return -1;
  };
  const bool main_thread = syscall(SYS_gettid) == getpid();
  if (!main_thread || python_is_exiting() || Py_AddPendingCall(raise, exception) < 0) {
    Py_DECREF(exception);
  }
}

// Calls a Python function that reports its failures in its return value. Any exception therefore
// comes from a signal handler, such as Ctrl-C's: the call is repeated, and the exception is raised
// when Python next runs. A second exception is printed, because it may be the only sign of a bug.
template <class Call>
PyObject* despite_signals(Call call) {
  if (PyObject* result = guard_against_exit(call)) return result;
  PyObject* exception = take_exception();
  PyObject* result = guard_against_exit(call);
  if (!result) guard_against_exit([] { return PyErr_WriteUnraisable(nullptr), 0; });
  raise_later(exception);
  return result;
}

}  // namespace memlease

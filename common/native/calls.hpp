// Calling Python from an allocator: quickly, and safely while the interpreter exits.
#pragma once

#include <nanobind/nanobind.h>
#include <unistd.h>

namespace memlease {

namespace nb = nanobind;

inline bool python_is_exiting() { return !Py_IsInitialized(); }

// Python ends a thread that wants the GIL during its exit by unwinding the thread's stack, which
// C++ frames do not survive. Such a thread stops here until the process is gone.
template <class Work>
auto trapping_exit(Work work) {
  struct Trap {
    bool armed = true;
    ~Trap() {
      while (armed && python_is_exiting()) pause();
    }
  } trap;
  const auto result = work();
  trap.armed = false;
  return result;
}

inline bool has_gil() {
  const PyThreadState* own = PyGILState_GetThisThreadState();
  return own && own == _PyThreadState_UncheckedGet();
}

// Runs `work` with the GIL released, if this thread has it.
template <class Work>
auto without_gil(Work work) {
  struct Released {
    PyThreadState* thread;
    ~Released() noexcept(false) {
      if (thread) trapping_exit([this] { return PyEval_RestoreThread(thread), 0; });
    }
  };
  const Released released{has_gil() ? PyEval_SaveThread() : nullptr};
  return work();
}

inline nb::object checked(PyObject* object) {
  if (!object) throw nb::python_error();
  return nb::steal(object);
}

template <class... Handles>
nb::object call(nb::handle function, const Handles&... handles) {
  PyObject* arguments[] = {nullptr, handles.ptr()...};
  const std::size_t count = sizeof...(handles) | PY_VECTORCALL_ARGUMENTS_OFFSET;
  return checked(trapping_exit(
      [&] { return PyObject_Vectorcall(function.ptr(), arguments + 1, count, nullptr); }));
}

}  // namespace memlease

// Helpers for calling Python from an allocator. They are fast, and safe while the interpreter
// exits.
#pragma once

#include <nanobind/nanobind.h>
#include <unistd.h>

#include <cerrno>
#include <system_error>

namespace memlease {

namespace nb = nanobind;

inline bool python_is_exiting() { return !Py_IsInitialized(); }

// Runs `work`, which may acquire the GIL. If the interpreter is exiting, Python ends such a thread
// by unwinding its stack, which would abort the process in a C++ frame that cannot unwind. This
// function instead blocks the thread until the process has ended.
template <class Work>
auto guard_against_exit(Work work) {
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
      if (thread) guard_against_exit([this] { return PyEval_RestoreThread(thread), 0; });
    }
  };
  const Released released{has_gil() ? PyEval_SaveThread() : nullptr};
  return work();
}

// Takes ownership of the result of a C API call, or throws the pending exception if it is null.
inline nb::object checked(PyObject* object) {
  if (!object) throw nb::python_error();
  return nb::steal(object);
}

// Turns a `std::system_error` into an `OSError`.
inline void translate_system_error(const std::exception_ptr& thrown, void*) {
  try {
    std::rethrow_exception(thrown);
  } catch (const std::system_error& error) {
    errno = error.code().value();
    PyErr_SetFromErrno(PyExc_OSError);
  }
}

template <class... Handles>
nb::object call(nb::handle function, const Handles&... handles) {
  PyObject* arguments[] = {nullptr, handles.ptr()...};
  const std::size_t count = sizeof...(handles) | PY_VECTORCALL_ARGUMENTS_OFFSET;
  return checked(guard_against_exit(
      [&] { return PyObject_Vectorcall(function.ptr(), arguments + 1, count, nullptr); }));
}

}  // namespace memlease

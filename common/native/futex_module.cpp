// The Python bindings of a group's page: the module memlease_common.groups.futex.
// common/memlease_common/groups/futex.pyi lists the interface.
#include <nanobind/nanobind.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>
#include <unistd.h>

#include "calls.hpp"
#include "page.hpp"

using namespace memlease;

namespace {

struct WithoutGil {
  PyThreadState* state = PyEval_SaveThread();

  ~WithoutGil() {
    try {
      PyEval_RestoreThread(state);
    } catch (...) {
      // An exiting interpreter ends its daemon threads by unwinding them. Unwinding out of a
      // destructor would abort the process, so block until the process has ended.
      while (true) pause();
    }
  }
};

}  // namespace

NB_MODULE(futex, module) {
  nb::set_leak_warnings(false);  // A daemon thread may still be waiting at the exit.
  nb::register_exception_translator(translate_system_error);

  module.attr("RELEASED") = int{kReleased};
  module.attr("PENDING") = int{kPending};
  module.attr("BROKEN") = int{kBroken};
  module.attr("DEATH") = int{kDeath};
  module.attr("MISMATCH") = int{kMismatch};
  module.attr("LABEL_BYTES") = Page::kLabelBytes;
  module.def("span", &Page::span);

  nb::class_<Page>(module, "PageState")
      .def(nb::init<int, int, bool>())
      .def("__init__",
           [](Page* self, nb::bytes copy, int size) {
             new (self) Page({copy.c_str(), copy.size()}, size);
           })
      .def("join", &Page::join)
      .def("leave", &Page::leave)
      .def("inherited", &Page::inherited)
      .def("arrive",
           [](Page& page, std::uint32_t call, double seconds) -> int {
             WithoutGil released;
             return page.arrive(call, seconds);
           })
      .def("wait",
           [](Page& page, double seconds) -> int {
             WithoutGil released;
             return page.wait(seconds);
           })
      .def("pause", &Page::pause, nb::call_guard<WithoutGil>())
      .def("fail", &Page::fail, nb::arg(), nb::arg().none())
      .def("release", &Page::release)
      .def("expect", &Page::expect)
      .def("wakeup_count", &Page::wakeup_count)
      .def("set_status", &Page::set_status)
      .def("generation", &Page::generation)
      .def("call", &Page::call)
      .def("broken_by", &Page::broken_by)
      .def("status", &Page::status)
      .def("entries", &Page::entries);
}

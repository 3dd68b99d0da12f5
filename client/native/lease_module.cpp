// The Python bindings of Lease. client/memlease/_internal/lease/hold_table.py subclasses it.
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "hooks.hpp"

namespace memlease {

void bind_lease(nb::module_& module) {
  nb::class_<LeaseHandle>(module, "Lease")
      .def(nb::init<>())
      .def("add", [](LeaseHandle& self, HoldId id, Size size) { self->add(id, size); })
      .def(
          "keep",
          [](LeaseHandle& self, HoldId id, int fd, bool essential) {
            self->keep(id, fd, essential);
          },
          nb::arg("hold_id"), nb::arg("fd"), nb::arg("essential"))
      .def("remove",
           [](LeaseHandle& self, HoldId id, Size size) { return self->remove(id, size); })
      .def("size_of", [](LeaseHandle& self, HoldId id) { return self->size_of(id); })
      .def("descriptor", [](LeaseHandle& self, HoldId id) { return self->descriptor(id); })
      .def("ids", [](LeaseHandle& self) { return self->ids(); })
      .def("clear", [](LeaseHandle& self) { self->clear(); })
      .def_static("is_short_of_descriptors", &Holds::is_short_of_descriptors)
      .def("connect",
           [](LeaseHandle& self, nb::bytes path, std::string token, double timeout) {
             self->connect(path.c_str(), std::move(token), timeout);
           })
      .def("disconnect", [](LeaseHandle& self) { without_gil([&] { self->disconnect(); }); })
      .def("end", [](LeaseHandle& self) { self->end(); });
}

}  // namespace memlease

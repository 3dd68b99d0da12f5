// The Python bindings of a table of small values: the module memlease_common.table.
// common/memlease_common/table.pyi lists the interface. The GIL serialises a process's calls.
#include <nanobind/nanobind.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/set.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>
#include <pthread.h>

#include <cstring>

#include "calls.hpp"
#include "directory.hpp"
#include "slab.hpp"

using namespace memlease;

namespace {

unsigned forks = 0;

std::string_view view_of(const nb::bytes& bytes) { return {bytes.c_str(), bytes.size()}; }

nb::bytes bytes_of(std::string_view text) { return nb::bytes(text.data(), text.size()); }

// Copies a contiguous object into a slot.
void write(const Slab& slab, std::size_t slot, nb::handle data) {
  Py_buffer view;
  if (PyObject_GetBuffer(data.ptr(), &view, PyBUF_C_CONTIGUOUS) < 0) throw nb::python_error();
  const bool fits = static_cast<std::size_t>(view.len) <= slab.slot_size();
  if (fits && view.len) std::memcpy(slab.address_of(slot), view.buf, view.len);
  PyBuffer_Release(&view);
  if (!fits) throw nb::value_error("the value is larger than its slot");
}

// Pins a slot for as long as it exists. `owner` keeps the slab alive, and is dropped afterwards.
struct Pin {
  Pin(Slab& slab, std::size_t slot, nb::object owner)
      : slab(slab), slot(slot), owner(std::move(owner)) {}
  Pin(const Pin&) = delete;
  ~Pin() {
    if (forks_at_creation == forks) slab.unpin(slot);  // A child's copy is its parent's pin.
  }

  Slab& slab;
  const std::size_t slot;
  const nb::object owner;
  const unsigned forks_at_creation = forks;
};

void bind_slab(nb::module_& module) {
  module.attr("MAX_SLOTS") = Slab::kMaxSlots;
  module.def("slot_size_for", &Slab::slot_size_for);
  module.def("slab_size_for", &Slab::size_for);
  module.def("slots_in", &Slab::count_in);

  nb::class_<Pin>(module, "Pin")
      .def_ro("slot", &Pin::slot)
      .def_prop_ro("offset", [](const Pin& pin) { return pin.slab.offset_of(pin.slot); })
      .def_prop_ro("address",
                   [](const Pin& pin) {
                     return reinterpret_cast<std::uintptr_t>(pin.slab.address_of(pin.slot));
                   })
      .def("write", [](const Pin& pin, nb::handle data) { write(pin.slab, pin.slot, data); })
      .def("set_live", [](Pin& pin, bool live) { pin.slab.set_live(pin.slot, live); });

  nb::class_<Slab>(module, "Slab")
      .def(nb::init<int, std::size_t, std::size_t, bool>())
      .def("offset_of", &Slab::offset_of)
      .def("attach", &Slab::attach)
      .def("allocate",
           [](Slab& slab, nb::object owner) {
             const auto slot = slab.allocate();
             return slot ? new Pin(slab, *slot, std::move(owner)) : nullptr;
           })
      .def("pin",
           [](Slab& slab, std::size_t slot, nb::object owner) {
             slab.pin(slot);
             return new Pin(slab, slot, std::move(owner));
           })
      .def("store",
           [](Slab& slab, nb::handle data) {
             const auto slot = slab.take();
             if (slot) write(slab, *slot, data);
             return slot;
           })
      .def("keep", &Slab::keep)
      .def("free_slots", &Slab::free_slots)
      .def("is_pinned", &Slab::is_pinned)
      .def("drop_stale_pins", &Slab::drop_stale_pins)
      .def("mark", &Slab::mark)
      .def("collect",
           [](Slab& slab, nb::bytes referenced, const std::vector<std::size_t>& kept) {
             slab.collect(view_of(referenced), kept);
           })
      .def("reset_used", &Slab::reset_used)
      .def("close", &Slab::close);
}

void bind_directory(nb::module_& module) {
  module.attr("MAX_VALUE") = Directory::kMaxValue;
  module.attr("MAX_LAYOUT") = Directory::kMaxLayout;

  nb::class_<Entry>(module, "Entry")
      .def_prop_ro("is_live", &Entry::is_live)
      .def_prop_ro("is_open", &Entry::is_open)
      .def_prop_ro("name", [](const Entry& entry) { return bytes_of(entry.name); })
      .def_prop_ro("layout", [](const Entry& entry) { return bytes_of(entry.layout); })
      .def_prop_ro("id", [](const Entry& entry) { return entry.record.id; })
      .def_prop_ro("version", [](const Entry& entry) { return entry.record.version; })
      .def_prop_ro("slab", [](const Entry& entry) { return entry.record.slab; })
      .def_prop_ro("slot", [](const Entry& entry) { return entry.record.slot; })
      .def_prop_ro("size", [](const Entry& entry) { return entry.record.size; })
      .def_prop_ro("expires", [](const Entry& entry) { return entry.record.expires; })
      .def_prop_ro("lease_mark", [](const Entry& entry) { return entry.record.lease_mark; });

  nb::class_<Census>(module, "Census")
      .def_ro("values", &Census::values)
      .def_ro("needed_size", &Census::needed_size)
      .def_ro("damaged", &Census::damaged)
      .def("referenced", [](const Census& census, std::uint64_t slab) {
        return bytes_of(census.referenced.at(slab));
      });

  nb::class_<Directory>(module, "Directory")
      .def(nb::init<int, std::size_t>())
      .def("find", &Directory::find)
      .def("is_current", &Directory::is_current)
      .def("publish",
           [](Directory& directory, Entry& entry, nb::bytes layout, std::uint64_t slab,
              std::uint32_t slot, std::uint32_t size, double expires, std::uint64_t lease_mark,
              std::uint64_t id, std::uint64_t version) {
             const Record record = {id, version, slab, lease_mark, expires, slot, size, 0, 0, 0};
             return directory.publish(entry, record, view_of(layout));
           })
      .def("remove", &Directory::remove)
      .def("wait",
           [](const Directory& directory, const Entry& entry, double seconds) {
             without_gil([&] { return directory.wait(entry, seconds), 0; });
           })
      .def("guard", &Directory::guard)
      .def("unguard", &Directory::unguard)
      .def("erase", &Directory::erase)
      .def("freeze", &Directory::freeze)
      .def("is_frozen", &Directory::is_frozen)
      .def("guarded_names",
           [](const Directory& directory) {
             nb::list names;
             for (const std::string& name : directory.guarded_names()) names.append(bytes_of(name));
             return names;
           })
      .def("copy_from", &Directory::copy_from)
      .def("sweep", &Directory::sweep)
      .def("page", &Directory::page)
      .def("name_of",
           [](const Directory& directory, std::uint64_t id) {
             return bytes_of(directory.name_of(id).value_or(""));
           })
      .def("count", &Directory::count)
      .def("has_lease_marks", &Directory::has_lease_marks)
      .def("next_version", &Directory::next_version)
      .def("seed_ids", &Directory::seed_ids)
      .def("appended", &Directory::appended);
}

}  // namespace

NB_MODULE(table, module) {
  nb::set_leak_warnings(false);  // Arrays may outlive the interpreter.
  nb::register_exception_translator(translate_system_error);
  pthread_atfork(nullptr, nullptr, [] { ++forks; });
  bind_slab(module);
  bind_directory(module);
}

// The Python bindings of the daemon's side of a table: the module memlease_common.table.
// common/memlease_common/table.pyi lists the interface.
#include <nanobind/nanobind.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/set.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include <cstring>

#include "calls.hpp"
#include "directory.hpp"
#include "slab.hpp"

using namespace memlease;

namespace {

std::string_view view_of(const nb::bytes& bytes) { return {bytes.c_str(), bytes.size()}; }

nb::bytes bytes_of(std::string_view text) { return nb::bytes(text.data(), text.size()); }

using BytesBySlab = std::map<std::uint64_t, nb::bytes>;

SlotSets slot_sets_of(const BytesBySlab& given) {
  SlotSets slots;
  for (const auto& [id, bits] : given) slots[id] = view_of(bits);
  return slots;
}

void bind_slab(nb::module_& module) {
  module.attr("MAX_SLOTS") = Slab::kMaxSlots;
  module.def("slot_size_for", &Slab::slot_size_for);
  module.def("slab_size_for", &Slab::size_for);
  module.def("slots_in", &Slab::count_in);

  nb::class_<Slab>(module, "Slab")
      .def(nb::init<int, std::size_t, std::size_t, bool>())
      .def("store",
           [](Slab& slab, nb::bytes data) {
             const auto slot = data.size() <= slab.slot_size() ? slab.take() : std::nullopt;
             if (slot) std::memcpy(slab.address_of(*slot), data.c_str(), data.size());
             return slot;
           })
      .def("keep", &Slab::keep)
      .def("free_slots", &Slab::free_slots)
      .def("readers", &Slab::readers)
      .def("reader_pids", &Slab::reader_pids)
      .def("held_slots", &Slab::held_slots)
      .def("drop_stale_pins", &Slab::drop_stale_pins)
      .def("mark",
           [](Slab& slab) {
             const std::string pinned = slab.mark();
             return nb::bytes(pinned.data(), pinned.size());
           })
      .def("collect",
           [](Slab& slab, nb::bytes referenced, const std::vector<std::size_t>& kept) {
             slab.collect(view_of(referenced), kept);
           })
      .def("reset_used", &Slab::reset_used)
      .def("close", &Slab::close);
}

void bind_entry(nb::module_& module) {
  nb::class_<Entry>(module, "Entry")
      .def("__init__",
           [](Entry* entry, std::string_view name, nb::bytes layout, std::uint64_t slab,
              std::uint32_t slot, std::uint32_t size, double expires, std::uint64_t lease_mark,
              std::uint64_t id, std::uint64_t version, std::uint32_t creator_pid,
              std::uint64_t used) {
             const Record record = {id,   version, slab, lease_mark,  expires, slot,
                                    size, 0,       0,    creator_pid, used};
             new (entry) Entry{record, std::string(name), std::string(view_of(layout))};
           })
      .def("serialise", [](const Entry& entry) { return bytes_of(entry.serialise()); })
      .def_prop_ro("is_live", &Entry::is_live)
      .def_prop_ro("name", [](const Entry& entry) { return bytes_of(entry.name); })
      .def_prop_ro("layout", [](const Entry& entry) { return bytes_of(entry.layout); })
      .def_prop_ro("id", [](const Entry& entry) { return entry.record.id; })
      .def_prop_ro("version", [](const Entry& entry) { return entry.record.version; })
      .def_prop_ro("slab", [](const Entry& entry) { return entry.record.slab; })
      .def_prop_ro("slot", [](const Entry& entry) { return entry.record.slot; })
      .def_prop_ro("size", [](const Entry& entry) { return entry.record.size; })
      .def_prop_ro("expires", [](const Entry& entry) { return entry.record.expires; })
      .def_prop_ro("creator_pid",
                   [](const Entry& entry) { return entry.record.creator_pid & INT32_MAX; })
      .def_prop_ro("used", [](const Entry& entry) { return entry.record.used; })
      .def_prop_ro("lease_mark", [](const Entry& entry) { return entry.record.lease_mark; });
}

void bind_directory(nb::module_& module) {
  module.attr("MAX_VALUE") = Directory::kMaxValue;
  module.attr("MAX_LAYOUT") = Directory::kMaxLayout;
  module.attr("UNSAVED") = int{Census::kUnsaved};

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
      .def("publish",
           [](Directory& directory, const Entry& wanted, bool saved) {
             Entry entry = directory.find(wanted.name);
             return directory.publish(entry, wanted.record, wanted.layout, saved);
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
      .def("save",
           [](Directory& directory, const BytesBySlab& slots) {
             BytesBySlab saved;
             for (const auto& [id, records] : directory.save(slot_sets_of(slots))) {
               saved.emplace(id, bytes_of(records));
             }
             return saved;
           })
      .def("restore",
           [](Directory& directory, nb::bytes records, nb::bytes slots) {
             return directory.restore(view_of(records), view_of(slots));
           })
      .def("sweep",
           [](Directory& directory,
              const std::map<std::uint64_t, std::pair<std::size_t, std::size_t>>& slabs,
              const std::set<std::uint64_t>& lease_marks, const BytesBySlab& saved,
              const BytesBySlab& pinned) {
             return directory.sweep(slabs, lease_marks, slot_sets_of(saved), slot_sets_of(pinned));
           })
      .def("page", &Directory::page)
      .def("deleted_in", &Directory::deleted_in)
      .def("name_of", [](const Directory& directory,
                         std::uint64_t id) { return bytes_of(directory.name_of(id).value_or("")); })
      .def("count", &Directory::count)
      .def("has_lease_marks", &Directory::has_lease_marks)
      .def("next_version", &Directory::next_version)
      .def("seed_ids", &Directory::seed_ids)
      .def("appended", &Directory::appended);
}

}  // namespace

NB_MODULE(table, module) {
  nb::set_leak_warnings(false);  // The daemon exits with its tables mapped.
  nb::register_exception_translator(translate_system_error);
  bind_slab(module);
  bind_entry(module);
  bind_directory(module);
}

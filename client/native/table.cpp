// A client's side of a table of small values. common/native/directory.hpp and slab.hpp describe
// the shared memory, and client/memlease/_internal/buffers/table.py maps it.
//
// Nothing here calls the daemon or blocks, except for `wait`. The GIL serialises a process's calls.
#include <nanobind/stl/optional.h>
#include <nanobind/stl/tuple.h>

#include <cmath>

#include "calls.hpp"
#include "table_mappings.hpp"

namespace memlease {
namespace {

constexpr int kAttempts = 16;  // How often to retry while others keep changing a name.
constexpr std::size_t kMaxLayouts = 256;

// Why a call could not be settled in the table.
enum class Miss { kNoDirectory, kNoSlab, kAbsent, kAskDaemon };

using Identity = std::tuple<std::uint64_t, std::uint64_t>;  // A value's id and version.

// Works for one connection to the daemon, because after a restart the table may be other memory.
struct TableClient {
  nb::object channel, connection, block_type;
  nb::object describe;  // Takes a layout, and returns what makes the value from a block, or None.
  // These are the fields of OpenTableResponse.
  std::size_t max_size = 0, max_transient_size = 0;
  std::uint64_t lease_mark = 0;
  bool has_own_slabs = false;
  std::uint32_t pid = 0;
  std::shared_ptr<Mapped> mapped = std::make_shared<Mapped>();
  std::unordered_map<std::string, nb::object> makers;

  Directory* directory() const {
    static const nb::handle ready = PyUnicode_InternFromString("_ready");
    static const nb::handle usable = PyUnicode_InternFromString("usable");
    const bool is_connected =
        nb::getattr(channel, ready).is(connection) && nb::getattr(channel, usable).is(Py_True);
    if (!is_connected || !mapped->directory) return nullptr;
    return mapped->directory->names.is_frozen() ? nullptr : &mapped->directory->names;
  }

  // Pins an entry's slot, if its slab is mapped. The entry may have changed meanwhile.
  std::unique_ptr<Pin> pin_slot(const Entry& entry) const {
    const auto found = mapped->slabs.find(entry.record.slab);
    if (found == mapped->slabs.end()) return nullptr;
    Slab& slots = found->second->slots;
    if (entry.record.slot >= slots.count() || entry.record.size > slots.slot_size()) return nullptr;
    slots.pin(entry.record.slot);
    return std::make_unique<Pin>(*found->second, entry.record.slot);
  }

  // Pins a name's value, unless its version is `seen`. Otherwise it sets `miss` and `entry`.
  std::unique_ptr<Pin> pin(std::string_view name, std::uint64_t seen, Miss& miss,
                           Entry& entry) const {
    Directory* names = directory();
    miss = names ? Miss::kAskDaemon : Miss::kNoDirectory;
    for (int attempt = 0; names && attempt < kAttempts; ++attempt) {
      if (!(entry = names->find(name)).is_open()) break;
      const bool is_absent = !entry.is_live() || entry.record.version == seen;
      auto pin = is_absent ? nullptr : pin_slot(entry);
      if (!pin) {
        if (!mapped->slabs.count(entry.record.slab)) miss = Miss::kNoSlab;
        if (is_absent) miss = Miss::kAbsent;
        break;
      }
      if (names->is_current(entry)) {
        names->note_use(entry);
        pin->entry = std::move(entry);
        return pin;
      }
    }
    return nullptr;
  }

  nb::object block_of(nb::handle owner) const {
    const Pin& pin = nb::cast<Pin&>(owner);
    const auto address = reinterpret_cast<Address>(pin.mapping->at(pin.offset()));
    return checked(wrap_memory(reinterpret_cast<PyTypeObject*>(block_type.ptr()), owner.ptr(),
                               address, pin.entry.record.size, true, !pin.is_private));
  }

  // Returns a name's value if it is bytes or one NumPy array, and otherwise None.
  nb::object get(std::string_view name) {
    Miss miss;
    Entry entry;
    auto pin = this->pin(name, 0, miss, entry);
    if (!pin || pin->is_unchanged() != true) return nb::none();
    const std::string& layout = pin->entry.layout;
    if (!makers.count(layout)) {
      nb::object maker = call(describe, nb::bytes(layout.data(), layout.size()));
      if (makers.size() == kMaxLayouts) makers.clear();
      makers[layout] = std::move(maker);
    }
    const nb::object maker = makers[layout];
    if (maker.is_none()) return maker;
    return call(maker, block_of(Pin::to_python(std::move(pin))));
  }

  // Returns whether the table would take this value under this name.
  bool accepts(const Entry& entry, std::size_t size, bool persistent, bool replace) const {
    const bool fits = persistent ? size <= max_size : lease_mark && size <= max_transient_size;
    return fits && entry.is_open() && !entry.is_saved() && (replace || !entry.is_live());
  }

  std::unique_ptr<Pin> allocate(std::size_t size, bool persistent) const {
    const bool is_own = has_own_slabs && !persistent;
    const auto& recent = mapped->with_room[{Slab::slot_size_for(size), is_own}];
    for (MappedSlab* slab : recent) {
      if (const auto slot = slab->slots.allocate()) {
        if (slab != recent.front()) slab->prefer();
        return std::make_unique<Pin>(*slab, *slot);
      }
    }
    return nullptr;
  }

  // Publishes a slot that has been filled. A directory that turns out to be full is frozen.
  std::optional<Identity> publish(Pin& pin, std::string_view name, std::string_view layout,
                                  std::uint32_t size, double expires, bool persistent,
                                  bool replace) const {
    Directory* names = pin.slab.all == mapped ? directory() : nullptr;
    const std::uint32_t slot = pin.slot;
    const Record record = {
        0, 0, pin.slab.id, persistent ? 0 : lease_mark, expires, slot, size, 0, 0, pid, 0};
    pin.slab.slots.set_live(slot, true);
    for (int attempt = 0; names && attempt < kAttempts; ++attempt) {
      Entry entry = names->find(name);
      if (!accepts(entry, size, persistent, replace) || layout.size() > Directory::kMaxLayout)
        break;
      // Without a pin on it, the old value's slot is left to the daemon's next sweep.
      const auto old = entry.is_live() ? pin_slot(entry) : nullptr;
      if (names->publish(entry, record, layout)) {
        if (old) old->slab.slots.set_live(old->slot, false);
        return Identity(entry.record.id, entry.record.version);
      }
      if (names->is_current(entry)) names->freeze();
    }
    pin.slab.slots.set_live(slot, false);
    return std::nullopt;
  }

  // Allocates, fills and publishes in one call, if everything that it needs is mapped.
  std::optional<Identity> put(std::string_view name, std::string_view layout, const Py_buffer& data,
                              bool persistent, bool replace) const {
    const std::size_t size = data.len;
    Directory* names = directory();
    if (!names || !accepts(names->find(name), size, persistent, replace)) return std::nullopt;
    const auto pin = allocate(size, persistent);
    if (!pin) return std::nullopt;
    if (size) std::memcpy(pin->slab.slots.address_of(pin->slot), data.buf, size);
    return publish(*pin, name, layout, size, INFINITY, persistent, replace);
  }

  bool remove(std::string_view name) const {
    Directory* names = directory();
    for (int attempt = 0; names && attempt < kAttempts; ++attempt) {
      const Entry entry = names->find(name);
      if (!entry.is_open() || !entry.is_live() || entry.is_saved()) break;
      const auto old = pin_slot(entry);
      if (names->remove(entry)) {
        if (old) old->slab.slots.set_live(old->slot, false);
        return true;
      }
    }
    return false;
  }
};

// Returns no text for an invalid name. No table has that name, so the daemon's path reports it.
std::string_view text_of(nb::handle name) {
  Py_ssize_t size = 0;
  const char* text = PyUnicode_Check(name.ptr()) ? PyUnicode_AsUTF8AndSize(name.ptr(), &size) : "";
  if (!text) PyErr_Clear();
  return text ? std::string_view(text, size) : "";
}

std::string_view view_of(const nb::bytes& bytes) { return {bytes.c_str(), bytes.size()}; }

void bind_pin(nb::module_& module) {
  nb::class_<MappedDirectory>(module, "MappedDirectory").def_rw("holds", &MappedDirectory::holds);
  nb::class_<MappedSlab>(module, "MappedSlab").def_rw("holds", &MappedSlab::holds);
  module.def("live_pins", &Pin::all);

  nb::class_<Pin>(module, "Pin", nb::is_weak_referenceable())
      .def_prop_ro("gpu", [](const Pin&) { return nb::none(); })
      .def_prop_ro("device", [](const Pin&) { return "cpu_shared"; })
      .def_prop_ro("holds", [](const Pin& pin) { return pin.slab.holds; })
      .def_prop_ro("session", [](const Pin& pin) { return pin.slab.holds.attr("session"); })
      .def_prop_ro("id", [](const Pin& pin) { return pin.entry.record.id; })
      .def_prop_ro("version", [](const Pin& pin) { return pin.entry.record.version; })
      .def_prop_ro("layout",
                   [](const Pin& pin) {
                     return nb::bytes(pin.entry.layout.data(), pin.entry.layout.size());
                   })
      .def_prop_ro("offset", &Pin::offset)
      .def_prop_ro("address",
                   [](const Pin& pin) {
                     return reinterpret_cast<std::uintptr_t>(pin.slab.slots.address_of(pin.slot));
                   })
      .def("contains",
           [](const Pin& pin, Address address) {
             const auto start = reinterpret_cast<Address>(pin.mapping->at(pin.offset()));
             return start <= address && address < start + pin.entry.record.size;
           })
      .def_rw("is_private", &Pin::is_private)
      .def("is_unchanged", &Pin::is_unchanged)
      .def("remap", [](Pin& pin, int fd, bool whole_slab) {
        const std::size_t start = pin.offset(), end = start + pin.entry.record.size;
        pin.mapping = std::make_shared<CopyOnWrite>(fd, whole_slab ? 0 : start,
                                                    whole_slab ? pin.slab.size : end);
        if (whole_slab) pin.slab.readable = pin.mapping;
      });
}

void bind_mapping(nb::class_<TableClient>& client) {
  client
      .def("map_directory",
           [](TableClient& self, int fd, std::size_t size) {
             return self.mapped->directory = new MappedDirectory(self.mapped, fd, size);
           })
      .def("map_slab",
           [](TableClient& self, std::uint64_t id, int fd, std::size_t size, std::size_t slot_size,
              bool fill, nb::object holds) {
             auto* slab = new MappedSlab(self.mapped, id, fd, size, slot_size, fill, self.pid);
             nb::object object = nb::cast(slab, nb::rv_policy::take_ownership);
             slab->self = object.ptr();
             slab->holds = std::move(holds);
             self.mapped->slabs[id] = slab;
             return object;
           })
      .def("prefer",
           [](TableClient& self, std::uint64_t id, bool persistent) {
             const auto found = self.mapped->slabs.find(id);
             if (found == self.mapped->slabs.end()) return false;
             found->second->is_own = self.has_own_slabs && !persistent;
             found->second->prefer();
             return true;
           })
      .def("is_open", [](const TableClient& self) { return self.directory() != nullptr; });
}

void bind_reading(nb::class_<TableClient>& client) {
  client
      .def(
          "get", [](TableClient& self, nb::handle name) { return self.get(text_of(name)); },
          nb::arg().none())
      .def("pin",
           [](const TableClient& self, nb::handle name, std::uint64_t seen) -> nb::object {
             Miss miss;
             Entry entry;
             if (auto pin = self.pin(text_of(name), seen, miss, entry)) {
               return Pin::to_python(std::move(pin));
             }
             return nb::make_tuple(miss, entry.record.slab, Slab::slot_size_for(entry.record.size));
           })
      .def("block_of", &TableClient::block_of)
      .def("find",
           [](const TableClient& self, nb::handle name) -> nb::object {
             Directory* names = self.directory();
             const Entry entry = names ? names->find(text_of(name)) : Entry();
             if (!entry.is_open() || !entry.is_live()) return nb::none();
             const Record& record = entry.record;
             return nb::make_tuple(record.id, record.version, record.size, !record.lease_mark);
           })
      .def("wait",
           [](const TableClient& self, nb::handle name, std::uint64_t seen, double seconds) {
             Directory* names = self.directory();
             if (!names) return;
             const nb::object alive = nb::find(self.mapped->directory);
             const Entry entry = names->find(text_of(name));
             if (entry.is_open() && (!entry.is_live() || entry.record.version == seen)) {
               without_gil([&] { return names->wait(entry, seconds), 0; });
             }
           });
}

void bind_writing(nb::class_<TableClient>& client) {
  client
      .def(
          "put",
          [](const TableClient& self, nb::handle name, nb::bytes layout, nb::handle value,
             bool persistent, bool replace) -> std::optional<Identity> {
            Py_buffer data;
            if (PyObject_GetBuffer(value.ptr(), &data, PyBUF_C_CONTIGUOUS) < 0) {
              PyErr_Clear();
              return std::nullopt;
            }
            const std::unique_ptr<Py_buffer, void (*)(Py_buffer*)> held(&data, PyBuffer_Release);
            return self.put(text_of(name), view_of(layout), data, persistent, replace);
          },
          nb::arg().none(), nb::arg(), nb::arg(), nb::arg(), nb::arg())
      .def("accepts",
           [](const TableClient& self, nb::handle name, std::size_t size, bool persistent,
              bool replace) {
             Directory* names = self.directory();
             return names && self.accepts(names->find(text_of(name)), size, persistent, replace);
           })
      .def("allocate",
           [](const TableClient& self, std::size_t size, bool persistent) {
             return Pin::to_python(self.allocate(size, persistent));
           })
      .def("publish",
           [](const TableClient& self, Pin& pin, nb::handle name, nb::bytes layout,
              std::uint32_t size, double expires, bool persistent, bool replace) {
             return self.publish(pin, text_of(name), view_of(layout), size, expires, persistent,
                                 replace);
           })
      .def(
          "remove",
          [](const TableClient& self, nb::handle name) { return self.remove(text_of(name)); },
          nb::arg().none());
}

}  // namespace

void bind_table(nb::module_& module) {
  nb::register_exception_translator(translate_system_error);
  nb::enum_<Miss>(module, "Miss")
      .value("NO_DIRECTORY", Miss::kNoDirectory)
      .value("NO_SLAB", Miss::kNoSlab)
      .value("ABSENT", Miss::kAbsent)
      .value("ASK_DAEMON", Miss::kAskDaemon);
  module.attr("MAX_SMALL_VALUE") = Directory::kMaxValue;
  module.attr("MAX_SMALL_LAYOUT") = Directory::kMaxLayout;
  module.def("slot_size_for", &Slab::slot_size_for);
  bind_pin(module);

  nb::class_<TableClient> client(module, "TableClient");
  client
      .def("__init__",
           [](TableClient* self, nb::object channel, nb::object connection, nb::object block_type,
              nb::object describe) {
             new (self) TableClient();
             self->channel = channel;
             self->connection = connection;
             self->block_type = block_type;
             self->describe = describe;
           })
      .def_ro("connection", &TableClient::connection)
      .def_rw("max_size", &TableClient::max_size)
      .def_rw("max_transient_size", &TableClient::max_transient_size)
      .def_rw("has_own_slabs", &TableClient::has_own_slabs)
      .def_rw("pid", &TableClient::pid)
      .def_rw("lease_mark", &TableClient::lease_mark);
  bind_mapping(client);
  bind_reading(client);
  bind_writing(client);
}

}  // namespace memlease

// What a client has mapped of a table of small values, and the pins that keep a slot in use.
#pragma once

#include <sys/resource.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <map>
#include <memory>
#include <unordered_map>

#include "block.hpp"
#include "directory.hpp"
#include "hooks.hpp"
#include "slab.hpp"

namespace memlease {

constexpr std::size_t kRecentSlabs = 8;  // Of each slot size, in which to look for room.
// Up to this size, comparing the bytes costs less than asking the kernel about the pages.
constexpr std::size_t kMaxCompared = 16 << 10;

// A private mapping of a range of a slab. Writing to it changes nothing for other processes.
class CopyOnWrite {
 public:
  CopyOnWrite(int fd, std::size_t start, std::size_t end)
      : start_(start - start % sysconf(_SC_PAGESIZE)), size_(std::max(end, start + 1) - start_) {
    address_ =
        mmap(nullptr, size_, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_NORESERVE, fd, start_);
    if (address_ == MAP_FAILED) throw std::system_error(errno, std::generic_category());
  }
  ~CopyOnWrite() { munmap(address_, size_); }
  CopyOnWrite(const CopyOnWrite&) = delete;

  char* at(std::size_t offset) const { return static_cast<char*>(address_) + (offset - start_); }

  // Returns whether this process has written to a range, or nothing if that is not known.
  std::optional<bool> has_changed(std::size_t offset, std::size_t size) {
    // The first write to a page is a fault, so the answer stands until the process has one.
    rusage usage;
    getrusage(RUSAGE_SELF, &usage);
    const long faults = usage.ru_minflt + usage.ru_majflt;
    long& checked_at = faults_when_unchanged_[offset];
    if (faults && faults == checked_at) return false;
    const auto changed = has_private_pages(reinterpret_cast<std::uintptr_t>(at(offset)), size);
    if (changed == false) checked_at = faults;
    return changed;
  }

 private:
  std::unordered_map<std::size_t, long> faults_when_unchanged_;  // By the range's offset.
  const std::size_t start_, size_;
  void* address_;
};

struct MappedSlab;
struct MappedDirectory;

// What is mapped now. The session's cache and the pins own the objects, which remove themselves.
struct Mapped {
  MappedDirectory* directory = nullptr;
  std::unordered_map<std::uint64_t, MappedSlab*> slabs;
  // By slot size, and by whether they are the lease's own.
  std::map<std::pair<std::size_t, bool>, std::vector<MappedSlab*>> with_room;
};

struct MappedDirectory {
  MappedDirectory(std::shared_ptr<Mapped> all, int fd, std::size_t size)
      : all(std::move(all)), names(fd, size) {}
  ~MappedDirectory() {
    if (all->directory == this) all->directory = nullptr;
  }

  nb::object holds;  // Dropping it releases the holds, so it is destroyed last.
  const std::shared_ptr<Mapped> all;
  Directory names;
};

struct MappedSlab {
  MappedSlab(std::shared_ptr<Mapped> all, std::uint64_t id, int fd, std::size_t size,
             std::size_t slot_size, bool fill, std::uint32_t pid)
      : all(std::move(all)),
        id(id),
        size(size),
        slots(fd, size, slot_size, fill),
        readable(std::make_shared<CopyOnWrite>(fd, 0, size)) {
    if (!slots.attach(fd, pid)) throw std::system_error(EUSERS, std::generic_category());
  }
  ~MappedSlab() {
    if (const auto found = all->slabs.find(id);
        found != all->slabs.end() && found->second == this) {
      all->slabs.erase(found);
    }
    auto& recent = all->with_room[{slots.slot_size(), is_own}];
    recent.erase(std::remove(recent.begin(), recent.end(), this), recent.end());
  }

  void prefer() {
    auto& recent = all->with_room[{slots.slot_size(), is_own}];
    recent.erase(std::remove(recent.begin(), recent.end(), this), recent.end());
    recent.insert(recent.begin(), this);
    recent.resize(std::min(recent.size(), kRecentSlabs));
  }

  nb::object holds;
  PyObject* self = nullptr;
  const std::shared_ptr<Mapped> all;
  const std::uint64_t id;
  const std::size_t size;
  bool is_own = false;  // Whether it is charged to this lease. It is set before the first `prefer`.
  Slab slots;
  std::shared_ptr<CopyOnWrite> readable;  // Shared by all read-only arrays.
};

// Keeps a slot from being reused for as long as it exists. It is the owner of the slot's block.
class Pin {
 public:
  // Takes over a pin that has just been set.
  Pin(MappedSlab& slab, std::size_t slot)
      : slab(slab),
        slot(slot),
        mapping(slab.readable),
        owner_(nb::borrow(slab.self)),
        next_(first) {
    if (next_) next_->previous_ = this;
    first = this;
  }
  ~Pin() {
    if (forks_ == ProcessHeap::forks) slab.slots.unpin(slot);  // A child's copy is its parent's.
    (previous_ ? previous_->next_ : first) = next_;
    if (next_) next_->previous_ = previous_;
  }
  Pin(const Pin&) = delete;

  std::size_t offset() const { return slab.slots.offset_of(slot); }

  // Returns whether `mapping` shows the shared bytes, or nothing if that is not known.
  std::optional<bool> is_unchanged() const {
    const std::size_t size = entry.record.size;
    if (size <= kMaxCompared) {
      return !std::memcmp(mapping->at(offset()), slab.slots.address_of(slot), size);
    }
    const auto changed = mapping->has_changed(offset(), slab.slots.slot_size());
    return changed ? std::optional(!*changed) : std::nullopt;
  }

  static nb::object to_python(std::unique_ptr<Pin> pin) {
    if (!pin) return nb::none();
    nb::object object = nb::cast(pin.get(), nb::rv_policy::take_ownership);
    pin.release()->self_ = object.ptr();
    return object;
  }

  static nb::list all() {
    std::vector<nb::object> pins;  // Growing a list could run finalisers, which destroy pins.
    for (Pin* pin = first; pin; pin = pin->next_) {
      if (pin->self_ && Py_REFCNT(pin->self_)) pins.push_back(nb::borrow(pin->self_));
    }
    nb::list list;
    for (const nb::object& pin : pins) list.append(pin);
    return list;
  }

  MappedSlab& slab;
  const std::size_t slot;
  std::shared_ptr<CopyOnWrite> mapping;
  Entry entry;
  bool is_private = false;  // Whether its block is writable.

 private:
  static inline Pin* first = nullptr;
  PyObject* self_ = nullptr;
  const nb::object owner_;
  const unsigned forks_ = ProcessHeap::forks;
  Pin *previous_ = nullptr, *next_;
};

}  // namespace memlease

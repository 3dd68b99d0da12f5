// Device addresses. Each is inaccessible to the host; only the functions here reach the bytes.
#pragma once

#include <array>
#include <map>
#include <memory>

#include "contexts.h"
#include "machine.h"
#include "physical.h"

namespace standin {

struct Range {
  CUdeviceptr start;
  size_t size;

  CUdeviceptr end() const { return start + size; }
  bool overlaps(Range other) const { return start < other.end() && other.start < end(); }
  bool contains(Range other) const { return start <= other.start && other.end() <= end(); }
};

// The value, in a map keyed by start address, whose range holds an address. Null if none does.
template <class Value>
Value* find_at(std::map<CUdeviceptr, Value>& map, CUdeviceptr address) {
  auto after = map.upper_bound(address);
  if (after == map.begin()) return nullptr;
  Value& value = std::prev(after)->second;
  return address < value.range.end() ? &value : nullptr;
}

template <class Value>
bool any_overlap(std::map<CUdeviceptr, Value>& map, Range range) {
  auto after = map.lower_bound(range.end());
  return after != map.begin() && std::prev(after)->second.range.overlaps(range);
}

enum class Origin { vmm, allocated, opened };

struct Reservation {
  Range range;
  Origin origin;
};

struct Mapping {
  Range range;
  Origin origin;
  std::shared_ptr<Physical> physical;

  // For VMM memory only.
  std::array<CUmemAccess_flags, max_devices> access{};  // by device
  bool exportable = false;

  // For legacy memory only.
  Context* context = nullptr;
  pid_t exporter = 0;
  int opens = 0;
};

inline auto& reservations = *new std::map<CUdeviceptr, Reservation>;
inline auto& mappings = *new std::map<CUdeviceptr, Mapping>;

CUdeviceptr reserve_addresses(size_t size, size_t alignment, Origin origin);
void free_addresses(CUdeviceptr start);

// Legacy memory is allocated and freed together with its addresses.
Mapping& add_legacy_mapping(std::shared_ptr<Physical> physical, size_t size, Origin origin);
void drop_legacy_mapping(CUdeviceptr start);
void drop_legacy_mappings(const Context& context);

// These raise a sticky error unless `device` may access the whole range in that way.
void check_access(Range range, CUdevice device, CUmemAccess_flags wanted);
void read_device(Range range, CUdevice device, uint8_t* to);
void write_device(Range range, CUdevice device, const uint8_t* from);
void fill_device(Range range, CUdevice device, uint8_t value);

}  // namespace standin

#include "address_space.h"

#include <signal.h>
#include <sys/mman.h>

#include <algorithm>

namespace standin {
namespace {

// The part of a range that lies in one mapping.
struct Piece {
  Physical& physical;
  size_t offset;    // in the physical memory
  size_t position;  // in the range
  size_t size;
};

bool allows(const Mapping& mapping, CUdevice device, CUmemAccess_flags wanted) {
  const Context* owner = mapping.context;
  if (owner) return owner->device == device || owner->open_to.count(device);
  return (mapping.access[device] & wanted) == wanted;
}

template <class Visit>
void for_each_piece(Range range, CUdevice device, CUmemAccess_flags wanted, Visit visit) {
  for (size_t position = 0; position < range.size;) {
    const CUdeviceptr address = range.start + position;
    Mapping* mapping = find_at(mappings, address);
    if (!mapping || !allows(*mapping, device, wanted)) raise_sticky(CUDA_ERROR_LAUNCH_FAILED);
    if (mapping->origin == Origin::opened && kill(mapping->exporter, 0) != 0 && errno == ESRCH) {
      complain("legacy IPC memory at %#llx was used after its exporter had died", address);
    }
    const size_t size = std::min<size_t>(range.size - position, mapping->range.end() - address);
    visit(Piece{*mapping->physical, address - mapping->range.start, position, size});
    position += size;
  }
}

}  // namespace

CUdeviceptr reserve_addresses(size_t size, size_t alignment, Origin origin) {
  const int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
  require(size + alignment > size, CUDA_ERROR_OUT_OF_MEMORY);
  void* padded = mmap(nullptr, size + alignment, PROT_NONE, flags, -1, 0);
  require(padded != MAP_FAILED, CUDA_ERROR_OUT_OF_MEMORY);

  const auto base = reinterpret_cast<CUdeviceptr>(padded);
  const CUdeviceptr start = round_up(base, alignment);
  if (start > base) munmap(padded, start - base);
  munmap(reinterpret_cast<void*>(start + size), base + alignment - start);
  reservations[start] = {{start, size}, origin};
  return start;
}

void free_addresses(CUdeviceptr start) {
  munmap(reinterpret_cast<void*>(start), reservations.at(start).range.size);
  reservations.erase(start);
}

Mapping& add_legacy_mapping(std::shared_ptr<Physical> physical, size_t size, Origin origin) {
  // The extra byte makes an overrun reach unmapped addresses, and never a neighbouring allocation.
  const CUdeviceptr start = reserve_addresses(round_up(size + 1, granularity), granularity, origin);
  Mapping& mapping = mappings[start] = {{start, size}, origin, std::move(physical)};
  mapping.context = &current_context();
  return mapping;
}

void drop_legacy_mapping(CUdeviceptr start) {
  const Origin origin = mappings.at(start).origin;
  const PhysicalId id = mappings.at(start).physical->id;
  mappings.erase(start);
  free_addresses(start);
  if (origin == Origin::allocated && is_held(id)) {
    complain("the allocation at %#llx was freed while another process had it open", start);
  }
}

void drop_legacy_mappings(const Context& context) {
  for (auto next = mappings.begin(); next != mappings.end();) {
    const Mapping& mapping = (next++)->second;
    if (mapping.context == &context) drop_legacy_mapping(mapping.range.start);
  }
}

void check_access(Range range, CUdevice device, CUmemAccess_flags wanted) {
  for (CUdeviceptr address = range.start; address < range.end();) {
    const Mapping* mapping = find_at(mappings, address);
    require(mapping && allows(*mapping, device, wanted));
    address = mapping->range.end();
  }
}

void read_device(Range range, CUdevice device, uint8_t* to) {
  for_each_piece(range, device, CU_MEM_ACCESS_FLAGS_PROT_READ, [&](const Piece& piece) {
    piece.physical.read(piece.offset, to + piece.position, piece.size);
  });
}

void write_device(Range range, CUdevice device, const uint8_t* from) {
  for_each_piece(range, device, CU_MEM_ACCESS_FLAGS_PROT_READWRITE, [&](const Piece& piece) {
    piece.physical.write(piece.offset, from + piece.position, piece.size);
  });
}

void fill_device(Range range, CUdevice device, uint8_t value) {
  for_each_piece(range, device, CU_MEM_ACCESS_FLAGS_PROT_READWRITE, [&](const Piece& piece) {
    piece.physical.fill(piece.offset, value, piece.size);
  });
}

}  // namespace standin

// Virtual memory management. None of it needs a context, and none of it waits for queued work.
#include <algorithm>
#include <vector>

#include "address_space.h"
#include "devices.h"
#include "work.h"

namespace standin {
namespace {

struct Handle {
  std::shared_ptr<Physical> physical;
  bool exportable;
};

auto& handles = *new std::map<CUmemGenericAllocationHandle, Handle>;

CUmemGenericAllocationHandle add_handle(std::shared_ptr<Physical> physical, bool exportable) {
  const auto handle = new_handle<CUmemGenericAllocationHandle>();
  handles[handle] = {std::move(physical), exportable};
  return handle;
}

int card_at(const CUmemLocation& location) {
  require(location.type == CU_MEM_LOCATION_TYPE_DEVICE);
  return card_of(location.id);
}

int card_for(const CUmemAllocationProp* properties) {
  require(properties != nullptr && properties->type == CU_MEM_ALLOCATION_TYPE_PINNED);
  return card_at(properties->location);
}

bool is_whole_granules(size_t size) { return size > 0 && size % granularity == 0; }

// The whole mappings that make up a range, which must have no holes.
std::vector<Mapping*> mappings_tiling(Range range) {
  require(range.size > 0 && range.end() > range.start);
  std::vector<Mapping*> tiles;
  for (CUdeviceptr next = range.start; next != range.end(); next = tiles.back()->range.end()) {
    Mapping& mapping = lookup(mappings, next, CUDA_ERROR_INVALID_VALUE);
    require(mapping.origin == Origin::vmm && range.contains(mapping.range));
    tiles.push_back(&mapping);
  }
  return tiles;
}

}  // namespace
}  // namespace standin

using namespace standin;

CUresult cuMemGetAllocationGranularity(size_t* size, const CUmemAllocationProp* properties,
                                       CUmemAllocationGranularity_flags) {
  return enter(__func__, Needs::init, [&] {
    card_for(properties);
    store(size, granularity);
  });
}

CUresult cuMemCreate(CUmemGenericAllocationHandle* handle, size_t size,
                     const CUmemAllocationProp* properties, unsigned long long flags) {
  return enter(__func__, Needs::health, [&] {
    require(handle != nullptr && flags == 0 && is_whole_granules(size));
    const int card = card_for(properties);
    // Libraries try a fabric handle first, and go on without one.
    require(properties->requestedHandleTypes <= CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR,
            CUDA_ERROR_NOT_PERMITTED);
    auto physical = Physical::create(card, size);
    *handle = add_handle(physical, properties->requestedHandleTypes != CU_MEM_HANDLE_TYPE_NONE);
  });
}

CUresult cuMemRelease(CUmemGenericAllocationHandle handle) {
  return enter(__func__, Needs::health, [&] {
    if (handles.erase(handle) == 1) return;
    complain("cuMemRelease of %#llx, which is not a live handle", handle);
    throw CUDA_ERROR_INVALID_VALUE;
  });
}

CUresult cuMemExportToShareableHandle(void* fd, CUmemGenericAllocationHandle handle,
                                      CUmemAllocationHandleType type, unsigned long long flags) {
  return enter(__func__, Needs::health, [&] {
    const Handle& memory = lookup(handles, handle, CUDA_ERROR_INVALID_VALUE);
    require(fd != nullptr && flags == 0);
    require(type == CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR && memory.exportable);
    *static_cast<int*>(fd) = memory.physical->export_descriptor();
  });
}

CUresult cuMemImportFromShareableHandle(CUmemGenericAllocationHandle* handle, void* fd,
                                        CUmemAllocationHandleType type) {
  return enter(__func__, Needs::health, [&] {
    require(handle != nullptr && type == CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR);
    auto physical = Physical::from_descriptor(reinterpret_cast<intptr_t>(fd));
    device_of(physical->id.card);
    // Nothing promises that an imported handle can be exported again.
    *handle = add_handle(physical, /*exportable=*/false);
  });
}

CUresult cuMemRetainAllocationHandle(CUmemGenericAllocationHandle* handle, void* address) {
  return enter(__func__, Needs::health, [&] {
    const Mapping* mapping = find_at(mappings, reinterpret_cast<CUdeviceptr>(address));
    require(handle != nullptr && mapping && mapping->origin == Origin::vmm);
    *handle = add_handle(mapping->physical, mapping->exportable);
  });
}

// The requested address is only a hint, and the stand-in always ignores it.
CUresult cuMemAddressReserve(CUdeviceptr* start, size_t size, size_t alignment, CUdeviceptr,
                             unsigned long long flags) {
  return enter(__func__, Needs::health, [&] {
    require(start != nullptr && flags == 0 && is_whole_granules(size));
    require((alignment & (alignment - 1)) == 0);
    *start = reserve_addresses(size, std::max(alignment, granularity), Origin::vmm);
  });
}

CUresult cuMemAddressFree(CUdeviceptr start, size_t size) {
  return enter(__func__, Needs::health, [&] {
    const Reservation& reservation = lookup(reservations, start, CUDA_ERROR_INVALID_VALUE);
    require(reservation.origin == Origin::vmm && reservation.range.size == size);
    require(!any_overlap(mappings, reservation.range));
    free_addresses(start);
  });
}

CUresult cuMemMap(CUdeviceptr start, size_t size, size_t offset,
                  CUmemGenericAllocationHandle handle, unsigned long long flags) {
  return enter(__func__, Needs::health, [&] {
    const auto& [physical, exportable] = lookup(handles, handle, CUDA_ERROR_INVALID_VALUE);
    require(flags == 0 && start % granularity == 0 && is_whole_granules(size));
    require(size <= physical->id.size);
    require(offset == 0 && size == physical->id.size, CUDA_ERROR_NOT_SUPPORTED);

    const Range range{start, size};
    const Reservation* reservation = find_at(reservations, start);
    require(reservation && reservation->origin == Origin::vmm);
    require(reservation->range.contains(range) && !any_overlap(mappings, range));
    mappings[start] = {range, Origin::vmm, physical};
    mappings[start].exportable = exportable;
  });
}

CUresult cuMemSetAccess(CUdeviceptr start, size_t size, const CUmemAccessDesc* entries,
                        size_t count) {
  return enter(__func__, Needs::health, [&] {
    require(entries != nullptr && count > 0);
    const std::vector<Mapping*> tiles = mappings_tiling({start, size});
    for (const CUmemAccessDesc* entry = entries; entry != entries + count; ++entry) {
      const CUdevice device = device_of(card_at(entry->location));
      for (Mapping* mapping : tiles) {
        const CUdevice owner = device_of(mapping->physical->id.card);
        require(device == owner || are_peers(device, owner), CUDA_ERROR_INVALID_DEVICE);
        mapping->access[device] = entry->flags;
      }
    }
  });
}

CUresult cuMemUnmap(CUdeviceptr start, size_t size) {
  return enter(__func__, Needs::health, [&] {
    const std::vector<Mapping*> tiles = mappings_tiling({start, size});
    if (has_work_on({start, size})) complain("cuMemUnmap of %#llx with work queued on it", start);
    for (const Mapping* tile : tiles) mappings.erase(CUdeviceptr{tile->range.start});
  });
}

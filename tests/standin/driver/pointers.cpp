// What the driver can tell about an address.
#include "address_space.h"
#include "devices.h"
#include "host_memory.h"

namespace standin {
namespace {

struct PointerFacts {
  CUmemorytype type;
  CUdevice device;
  Context* context;
  Range range;
  bool legacy_ipc_capable;
};

PointerFacts facts_about(CUdeviceptr address) {
  if (const Mapping* mapping = find_at(mappings, address)) {
    // For VMM memory, a real driver reports the reservation as the range.
    const bool vmm = mapping->origin == Origin::vmm;
    const Range range = vmm ? find_at(reservations, address)->range : mapping->range;
    const CUdevice device = device_of(mapping->physical->id.card);
    return {CU_MEMORYTYPE_DEVICE, device, mapping->context, range, !vmm};
  }
  const PinnedRange* pinned = find_at(pinned_ranges, address);
  require(pinned != nullptr);
  return {CU_MEMORYTYPE_HOST, pinned->context->device, pinned->context, pinned->range, false};
}

template <class T>
void store_as(void* out, T value) {
  store(static_cast<T*>(out), value);
}

}  // namespace
}  // namespace standin

using namespace standin;

CUresult cuPointerGetAttribute(void* out, CUpointer_attribute attribute, CUdeviceptr address) {
  return enter(__func__, Needs::health, [&] {
    const PointerFacts facts = facts_about(address);
    switch (attribute) {
      case CU_POINTER_ATTRIBUTE_CONTEXT:
        return store_as(out, handle_of(facts.context));
      case CU_POINTER_ATTRIBUTE_MEMORY_TYPE:
        return store_as(out, facts.type);
      case CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL:
        return store_as(out, facts.device);
      case CU_POINTER_ATTRIBUTE_DEVICE_POINTER:
        return store_as(out, address);
      case CU_POINTER_ATTRIBUTE_HOST_POINTER:
        require(facts.type == CU_MEMORYTYPE_HOST);
        return store_as(out, address);
      case CU_POINTER_ATTRIBUTE_RANGE_START_ADDR:
        return store_as(out, facts.range.start);
      case CU_POINTER_ATTRIBUTE_RANGE_SIZE:
        return store_as(out, facts.range.size);
      case CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE:
        return store_as(out, facts.legacy_ipc_capable);
      case CU_POINTER_ATTRIBUTE_IS_MANAGED:
        return store_as(out, false);
      case CU_POINTER_ATTRIBUTE_MAPPED:
        return store_as(out, true);
      default:
        throw CUDA_ERROR_NOT_SUPPORTED;
    }
  });
}

// For VMM memory the range is one mapping.
CUresult cuMemGetAddressRange(CUdeviceptr* start, size_t* size, CUdeviceptr address) {
  return enter(__func__, Needs::context, [&] {
    const Mapping* mapping = find_at(mappings, address);
    require(mapping != nullptr, CUDA_ERROR_NOT_FOUND);
    if (start) *start = mapping->range.start;
    if (size) *size = mapping->range.size;
  });
}

// cuMemAlloc, and the legacy IPC that shares what it returns.
#include <unistd.h>

#include <cstring>

#include "address_space.h"
#include "capture.h"
#include "devices.h"
#include "work.h"

namespace standin {
namespace {

constexpr uint64_t ipc_magic = 0x6e69'646e'6174'73;

// It has no padding, so one allocation always produces the same bytes.
struct IpcHandle {
  uint64_t magic;
  PhysicalId id;
  size_t size;
  int64_t exporter;
};
static_assert(sizeof(IpcHandle) <= sizeof(CUipcMemHandle));

Mapping& legacy_mapping(CUdeviceptr start, Origin origin) {
  Mapping& mapping = lookup(mappings, start, CUDA_ERROR_INVALID_VALUE);
  require(mapping.origin == origin);
  return mapping;
}

Mapping& open_once(const IpcHandle& handle) {
  for (auto& [start, mapping] : mappings) {
    if (mapping.context == &current_context() && mapping.physical->id.serial == handle.id.serial) {
      return mapping;
    }
  }
  Mapping& mapping = add_legacy_mapping(Physical::from_id(handle.id), handle.size, Origin::opened);
  mapping.exporter = handle.exporter;
  return mapping;
}

}  // namespace
}  // namespace standin

using namespace standin;

CUresult cuMemAlloc(CUdeviceptr* start, size_t size) {
  return enter(__func__, Needs::context, [&] {
    require(start != nullptr && size > 0);
    require(size < SIZE_MAX / 2, CUDA_ERROR_OUT_OF_MEMORY);
    forbid_if_unsafe_for_capture();
    // A real driver packs small allocations together, and gives large ones whole granules.
    const size_t charged = round_up(size, size < granularity / 2 ? 512 : granularity);
    auto physical = Physical::create(card_of(current_context().device), charged);
    *start = add_legacy_mapping(std::move(physical), size, Origin::allocated).range.start;
  });
}

CUresult cuMemFree(CUdeviceptr start) {
  return enter(__func__, Needs::context, [&] {
    if (start == 0) return;
    forbid_if_unsafe_for_capture();
    // CuPy and PyTorch count on this wait.
    finish_all(*legacy_mapping(start, Origin::allocated).context);
    drop_legacy_mapping(start);
  });
}

CUresult cuIpcGetMemHandle(CUipcMemHandle* out, CUdeviceptr start) {
  return enter(__func__, Needs::context, [&] {
    const Mapping& mapping = legacy_mapping(start, Origin::allocated);
    const IpcHandle handle{ipc_magic, mapping.physical->id, mapping.range.size, getpid()};
    store(out, CUipcMemHandle{});
    memcpy(out, &handle, sizeof handle);
  });
}

CUresult cuIpcOpenMemHandle(CUdeviceptr* start, CUipcMemHandle bytes, unsigned flags) {
  return enter(__func__, Needs::context, [&] {
    IpcHandle handle;
    memcpy(&handle, &bytes, sizeof handle);
    require(start != nullptr && flags == CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS);
    require(handle.magic == ipc_magic);
    require(handle.exporter != getpid(), CUDA_ERROR_INVALID_CONTEXT);
    device_of(handle.id.card);

    Mapping& mapping = open_once(handle);
    ++mapping.opens;
    *start = mapping.range.start;
  });
}

CUresult cuIpcCloseMemHandle(CUdeviceptr start) {
  return enter(__func__, Needs::context, [&] {
    Mapping& mapping = legacy_mapping(start, Origin::opened);
    if (--mapping.opens > 0) return;
    if (has_work_on(mapping.range)) {
      complain("cuIpcCloseMemHandle of %#llx with work queued on it", start);
    }
    drop_legacy_mapping(start);
  });
}

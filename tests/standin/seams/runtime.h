// What the CUDA runtime adds to the driver: implicit initialisation and an implicit context.
//
// The current device is that of the thread's current context, so CuPy, PyTorch and driver calls
// agree on it with no state here. Errors are the driver's, whose numbers the runtime shares.
#pragma once

#include <cuda.h>

#include <map>
#include <mutex>

#define TRY(call)                                    \
  do {                                               \
    if (const CUresult error = (call)) return error; \
  } while (false)

namespace runtime {

inline CUdeviceptr address(const void* pointer) { return reinterpret_cast<CUdeviceptr>(pointer); }

inline CUresult device_count(int* count) {
  TRY(cuInit(0));
  return cuDeviceGetCount(count);
}

inline CUresult device_attribute(int* value, int attribute, int device) {
  TRY(cuInit(0));
  return cuDeviceGetAttribute(value, static_cast<CUdevice_attribute>(attribute), device);
}

// The context is retained on first use, and never released.
inline CUresult primary_context(CUcontext* context, int device) {
  static std::mutex lock;
  static auto& retained = *new std::map<int, CUcontext>;

  TRY(cuInit(0));
  const std::lock_guard<std::mutex> guard(lock);
  if (!retained[device]) TRY(cuDevicePrimaryCtxRetain(&retained[device], device));
  *context = retained[device];
  return CUDA_SUCCESS;
}

inline CUresult set_device(int device) {
  CUcontext context;
  TRY(primary_context(&context, device));
  return cuCtxSetCurrent(context);
}

inline CUresult get_device(int* device) {
  CUcontext context;
  TRY(cuInit(0));
  TRY(cuCtxGetCurrent(&context));
  *device = 0;
  return context ? cuCtxGetDevice(device) : CUDA_SUCCESS;
}

inline CUresult ensure_context() {
  int device;
  TRY(get_device(&device));
  return set_device(device);
}

// Calls a driver function as the runtime would: with a context current.
template <class Function, class... Arguments>
CUresult call(Function function, Arguments... arguments) {
  TRY(ensure_context());
  return function(arguments...);
}

// Unlike the driver, the runtime accepts a size of zero.
inline CUresult allocate(CUdeviceptr* start, size_t size) {
  *start = 0;
  return size == 0 ? ensure_context() : call(cuMemAlloc, start, size);
}

inline CUresult copy_peer(CUdeviceptr to, int to_device, CUdeviceptr from, int from_device,
                          size_t size, CUstream stream) {
  CUcontext to_context, from_context;
  TRY(primary_context(&to_context, to_device));
  TRY(primary_context(&from_context, from_device));
  return call(cuMemcpyPeerAsync, to, to_context, from, from_context, size, stream);
}

// The defaults describe memory that CUDA does not know.
struct PointerInfo {
  int type = 0;
  int device = -2;
  CUdeviceptr device_pointer = 0;
  CUdeviceptr host_pointer = 0;
};

inline CUresult pointer_info(PointerInfo* info, CUdeviceptr pointer) {
  TRY(cuInit(0));
  const CUresult status =
      cuPointerGetAttribute(&info->type, CU_POINTER_ATTRIBUTE_MEMORY_TYPE, pointer);
  if (status == CUDA_ERROR_INVALID_VALUE) return CUDA_SUCCESS;
  TRY(status);
  info->device_pointer = pointer;
  info->host_pointer = info->type == CU_MEMORYTYPE_HOST ? pointer : 0;
  return cuPointerGetAttribute(&info->device, CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL, pointer);
}

}  // namespace runtime

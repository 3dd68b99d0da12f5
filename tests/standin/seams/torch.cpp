// The CUDA runtime functions that PyTorch calls, over the stand-in driver; see torch.py.
//
// Kernel launches are not among them. They fail inside the real runtime, whose last error nobody
// reads, so a kernel silently does nothing.
#pragma GCC visibility push(default)
#include <cuda_runtime_api.h>
#pragma GCC visibility pop

#include <cstring>
#include <utility>

#include "runtime.h"

using runtime::address;

namespace {

thread_local cudaError_t last_error = cudaSuccess;

cudaError_t report(CUresult status) {
  const auto error = static_cast<cudaError_t>(status);
  if (error != cudaSuccess && error != cudaErrorNotReady) last_error = error;
  return error;
}

template <class Function, class... Arguments>
cudaError_t forward(Function function, Arguments... arguments) {
  return report(runtime::call(function, arguments...));
}

CUresult describe_device(cudaDeviceProp* properties, int device) {
  *properties = {};
  const std::pair<int*, cudaDeviceAttr> attributes[] = {
      {&properties->major, cudaDevAttrComputeCapabilityMajor},
      {&properties->minor, cudaDevAttrComputeCapabilityMinor},
      {&properties->multiProcessorCount, cudaDevAttrMultiProcessorCount},
      {&properties->warpSize, cudaDevAttrWarpSize},
      {&properties->maxThreadsPerBlock, cudaDevAttrMaxThreadsPerBlock},
      {&properties->unifiedAddressing, cudaDevAttrUnifiedAddressing},
      {&properties->pciBusID, cudaDevAttrPciBusId},
  };
  for (auto [field, attribute] : attributes) {
    TRY(runtime::device_attribute(field, attribute, device));
  }

  // PyTorch divides by these when it sizes a launch.
  properties->maxThreadsPerMultiProcessor = 2048;
  properties->sharedMemPerBlock = 48 << 10;
  for (int& threads : properties->maxThreadsDim) threads = 1024;
  for (int& blocks : properties->maxGridSize) blocks = 65535;

  TRY(cuDeviceGetName(properties->name, sizeof properties->name, device));
  TRY(cuDeviceGetUuid_v2(&properties->uuid, device));
  return cuDeviceTotalMem(&properties->totalGlobalMem, device);
}

}  // namespace

// Errors and versions

cudaError_t cudaGetLastError() { return std::exchange(last_error, cudaSuccess); }

cudaError_t cudaPeekAtLastError() { return last_error; }

cudaError_t cudaDriverGetVersion(int* version) { return report(cuDriverGetVersion(version)); }

cudaError_t cudaRuntimeGetVersion(int* version) {
  *version = CUDART_VERSION;
  return cudaSuccess;
}

// PyTorch requires some functions to exist even though it may never call them.
cudaError_t cudaGetDriverEntryPointByVersion(const char* symbol, void** function, unsigned version,
                                             unsigned long long flags,
                                             cudaDriverEntryPointQueryResult* status) {
  const cudaError_t error = report(cuGetProcAddress(symbol, function, version, flags, nullptr));
  if (!*function) *function = reinterpret_cast<void*>(+[] { return CUDA_ERROR_NOT_SUPPORTED; });
  if (status) *status = cudaDriverEntryPointSuccess;
  return error;
}

#if CUDART_VERSION < 13000
cudaError_t cudaGetDriverEntryPoint(const char* symbol, void** function, unsigned long long flags,
                                    cudaDriverEntryPointQueryResult* status) {
  return cudaGetDriverEntryPointByVersion(symbol, function, CUDART_VERSION, flags, status);
}
#endif

// Devices

cudaError_t cudaGetDeviceCount(int* count) { return report(runtime::device_count(count)); }

cudaError_t cudaGetDevice(int* device) { return report(runtime::get_device(device)); }

cudaError_t cudaSetDevice(int device) { return report(runtime::set_device(device)); }

cudaError_t cudaDeviceSynchronize() { return forward(cuCtxSynchronize); }

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int device) {
  return report(describe_device(properties, device));
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int device) {
  return report(runtime::device_attribute(value, attribute, device));
}

cudaError_t cudaDeviceCanAccessPeer(int* can_access, int device, int peer) {
  return forward(cuDeviceCanAccessPeer, can_access, device, peer);
}

cudaError_t cudaDeviceEnablePeerAccess(int peer, unsigned flags) {
  CUcontext context;
  const cudaError_t error = report(runtime::primary_context(&context, peer));
  return error ? error : forward(cuCtxEnablePeerAccess, context, flags);
}

cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  *least = 0;
  *greatest = -5;
  return cudaSuccess;
}

// Memory

cudaError_t cudaMalloc(void** start, size_t size) {
  return report(runtime::allocate(reinterpret_cast<CUdeviceptr*>(start), size));
}

cudaError_t cudaFree(void* start) { return forward(cuMemFree, address(start)); }

cudaError_t cudaMemGetInfo(size_t* free, size_t* total) {
  return forward(cuMemGetInfo, free, total);
}

cudaError_t cudaHostAlloc(void** start, size_t size, unsigned flags) {
  return forward(cuMemHostAlloc, start, size, flags);
}

cudaError_t cudaFreeHost(void* start) { return forward(cuMemFreeHost, start); }

cudaError_t cudaHostRegister(void* start, size_t size, unsigned flags) {
  return forward(cuMemHostRegister, start, size, flags);
}

cudaError_t cudaHostUnregister(void* start) { return forward(cuMemHostUnregister, start); }

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* attributes, const void* pointer) {
  runtime::PointerInfo info;
  const cudaError_t error = report(runtime::pointer_info(&info, address(pointer)));
  *attributes = {};
  attributes->type = static_cast<cudaMemoryType>(info.type);
  attributes->device = info.device;
  attributes->devicePointer = reinterpret_cast<void*>(info.device_pointer);
  attributes->hostPointer = reinterpret_cast<void*>(info.host_pointer);
  return error;
}

// The stream-ordered allocator, with a pool that keeps nothing.

cudaError_t cudaMallocAsync(void** start, size_t size, cudaStream_t) {
  return cudaMalloc(start, size);
}

cudaError_t cudaFreeAsync(void* start, cudaStream_t) { return cudaFree(start); }

cudaError_t cudaDeviceGetDefaultMemPool(cudaMemPool_t* pool, int) {
  *pool = nullptr;
  return cudaSuccess;
}

cudaError_t cudaMemPoolSetAttribute(cudaMemPool_t, cudaMemPoolAttr, void*) { return cudaSuccess; }

cudaError_t cudaMemPoolTrimTo(cudaMemPool_t, size_t) { return cudaSuccess; }

// Legacy IPC. The stand-in cannot share an event between processes, so exporting an event waits for
// it instead.

cudaError_t cudaIpcGetMemHandle(cudaIpcMemHandle_t* handle, void* start) {
  return forward(cuIpcGetMemHandle, reinterpret_cast<CUipcMemHandle*>(handle), address(start));
}

cudaError_t cudaIpcOpenMemHandle(void** start, cudaIpcMemHandle_t handle, unsigned flags) {
  CUipcMemHandle same;
  std::memcpy(&same, &handle, sizeof same);
  return forward(cuIpcOpenMemHandle, reinterpret_cast<CUdeviceptr*>(start), same, flags);
}

cudaError_t cudaIpcCloseMemHandle(void* start) {
  return forward(cuIpcCloseMemHandle, address(start));
}

cudaError_t cudaIpcGetEventHandle(cudaIpcEventHandle_t* handle, cudaEvent_t event) {
  *handle = {};
  return cudaEventSynchronize(event);
}

cudaError_t cudaIpcOpenEventHandle(cudaEvent_t* event, cudaIpcEventHandle_t) {
  return cudaEventCreate(event);
}

// Copies. The addresses tell the direction.

cudaError_t cudaMemcpy(void* to, const void* from, size_t size, cudaMemcpyKind) {
  return forward(cuMemcpy, address(to), address(from), size);
}

cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t size, cudaMemcpyKind,
                            cudaStream_t stream) {
  return forward(cuMemcpyAsync, address(to), address(from), size, stream);
}

cudaError_t cudaMemcpyPeerAsync(void* to, int to_device, const void* from, int from_device,
                                size_t size, cudaStream_t stream) {
  return forward(runtime::copy_peer, address(to), to_device, address(from), from_device, size,
                 stream);
}

cudaError_t cudaMemset(void* start, int value, size_t size) {
  return forward(cuMemsetD8, address(start), value, size);
}

cudaError_t cudaMemsetAsync(void* start, int value, size_t size, cudaStream_t stream) {
  return forward(cuMemsetD8Async, address(start), value, size, stream);
}

// Streams

cudaError_t cudaStreamCreate(cudaStream_t* stream) {
  return forward(cuStreamCreate, stream, CU_STREAM_DEFAULT);
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned flags) {
  return forward(cuStreamCreate, stream, flags);
}

cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned flags, int) {
  return forward(cuStreamCreate, stream, flags);
}

cudaError_t cudaStreamGetPriority(cudaStream_t, int* priority) {
  *priority = 0;
  return cudaSuccess;
}

cudaError_t cudaStreamDestroy(cudaStream_t stream) { return forward(cuStreamDestroy, stream); }

cudaError_t cudaStreamQuery(cudaStream_t stream) { return forward(cuStreamQuery, stream); }

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  return forward(cuStreamSynchronize, stream);
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned flags) {
  return forward(cuStreamWaitEvent, stream, event, flags);
}

// Capture. A graph is empty, so a launch does nothing.

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode mode) {
  return forward(cuStreamBeginCapture, stream, static_cast<CUstreamCaptureMode>(mode));
}

cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t* graph) {
  return forward(cuStreamEndCapture, stream, graph);
}

cudaError_t cudaGraphGetNodes(cudaGraph_t, cudaGraphNode_t*, size_t* count) {
  *count = 0;
  return cudaSuccess;
}

cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t* made, cudaGraph_t graph,
                                          unsigned long long) {
  *made = reinterpret_cast<cudaGraphExec_t>(graph);
  return cudaSuccess;
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t, cudaStream_t) { return cudaSuccess; }

cudaError_t cudaGraphExecDestroy(cudaGraphExec_t) { return cudaSuccess; }

cudaError_t cudaGraphDestroy(cudaGraph_t graph) { return forward(cuGraphDestroy, graph); }

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus* status) {
  return forward(cuStreamIsCapturing, stream, reinterpret_cast<CUstreamCaptureStatus*>(status));
}

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, cudaStreamCaptureStatus* status,
                                     unsigned long long* id, cudaGraph_t*, const cudaGraphNode_t**,
#if CUDART_VERSION >= 13000
                                     const cudaGraphEdgeData**,
#endif
                                     size_t*) {
  if (id) *id = address(stream);
  return cudaStreamIsCapturing(stream, status);
}

cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode* mode) {
  return forward(cuThreadExchangeStreamCaptureMode, reinterpret_cast<CUstreamCaptureMode*>(mode));
}

// Events

cudaError_t cudaEventCreate(cudaEvent_t* event) {
  return forward(cuEventCreate, event, CU_EVENT_DEFAULT);
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned flags) {
  return forward(cuEventCreate, event, flags & ~cudaEventInterprocess);
}

cudaError_t cudaEventDestroy(cudaEvent_t event) { return forward(cuEventDestroy, event); }

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  return forward(cuEventRecord, event, stream);
}

cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned) {
  return forward(cuEventRecord, event, stream);
}

cudaError_t cudaEventQuery(cudaEvent_t event) { return forward(cuEventQuery, event); }

cudaError_t cudaEventSynchronize(cudaEvent_t event) { return forward(cuEventSynchronize, event); }

// Replacements for the functions of cupy_backends.cuda.api.runtime; see cupy.py.
//
// They keep Cython's conventions: called with the GIL, they fail by setting an exception and
// returning null, or the integer that CuPy declares for failure. Trailing arguments that are of
// no use here, such as Cython's skip_dispatch flag, are left undeclared.
#include <Python.h>

#include "runtime.h"

namespace {

PyObject* runtime_module;

// Runs a call without the GIL, as CuPy does. A failure sets CUDARuntimeError.
template <class Function, class... Arguments>
bool succeeds(Function function, Arguments... arguments) {
  PyThreadState* thread = PyEval_SaveThread();
  const CUresult status = function(arguments...);
  PyEval_RestoreThread(thread);
  if (status == CUDA_SUCCESS) return true;

  if (PyObject* error = PyObject_CallMethod(runtime_module, "CUDARuntimeError", "i", status)) {
    PyErr_SetObject(reinterpret_cast<PyObject*>(Py_TYPE(error)), error);
    Py_DECREF(error);
  }
  return false;
}

template <class Function, class... Arguments>
bool succeeds_in_context(Function function, Arguments... arguments) {
  return succeeds([&] { return runtime::call(function, arguments...); });
}

PyObject* none_if(bool succeeded) { return succeeded ? Py_NewRef(Py_None) : nullptr; }

// For the many functions that return nothing.
template <class Function, class... Arguments>
PyObject* perform(Function function, Arguments... arguments) {
  return none_if(succeeds_in_context(function, arguments...));
}

template <class Function, class Handle>
PyObject* status_of(Function query, Handle handle) {
  return PyLong_FromLong(runtime::call(query, handle));
}

CUresult enable_peer_access(int peer) {
  CUcontext context;
  TRY(runtime::primary_context(&context, peer));
  return cuCtxEnablePeerAccess(context, 0);
}

// How Cython passes one optional argument.
struct OptionalInt {
  int given;
  int value;
};

}  // namespace

#pragma GCC visibility push(default)
extern "C" {

void attach(PyObject* module) { runtime_module = Py_NewRef(module); }

// Devices

int cupy_driverGetVersion() {
  int version;
  return succeeds(cuDriverGetVersion, &version) ? version : -1;
}

int cupy_runtimeGetVersion() { return CUDA_VERSION; }

int cupy_getDeviceCount() {
  int count;
  return succeeds(runtime::device_count, &count) ? count : -1;
}

int cupy_getDevice() {
  int device;
  return succeeds(runtime::get_device, &device) ? device : -1;
}

PyObject* cupy_setDevice(int device) { return none_if(succeeds(runtime::set_device, device)); }

PyObject* cupy__ensure_context() { return none_if(succeeds(runtime::ensure_context)); }

PyObject* cupy_deviceSynchronize() { return perform(cuCtxSynchronize); }

int cupy_deviceGetAttribute(int attribute, int device) {
  int value;
  return succeeds(runtime::device_attribute, &value, attribute, device) ? value : -1;
}

int cupy_deviceCanAccessPeer(int device, int peer) {
  int can_access;
  return succeeds_in_context(cuDeviceCanAccessPeer, &can_access, device, peer) ? can_access : -1;
}

PyObject* cupy_deviceEnablePeerAccess(int peer) { return perform(enable_peer_access, peer); }

PyObject* cupy__deviceEnsurePeerAccess(int peer) {
  return perform([peer] {
    const CUresult status = enable_peer_access(peer);
    return status == CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED ? CUDA_SUCCESS : status;
  });
}

// Memory

intptr_t cupy_malloc(size_t size) {
  CUdeviceptr start;
  return succeeds(runtime::allocate, &start, size) ? start : 0;
}

PyObject* cupy_free(CUdeviceptr start) { return perform(cuMemFree, start); }

void* cupy_hostAlloc(size_t size, unsigned flags) {
  void* start;
  return succeeds_in_context(cuMemHostAlloc, &start, size, flags) ? start : nullptr;
}

PyObject* cupy_freeHost(void* start) { return perform(cuMemFreeHost, start); }

PyObject* cupy_hostRegister(void* start, size_t size, unsigned flags) {
  return perform(cuMemHostRegister, start, size, flags);
}

PyObject* cupy_hostUnregister(void* start) { return perform(cuMemHostUnregister, start); }

PyObject* cupy_memGetInfo() {
  size_t free, total;
  if (!succeeds_in_context(cuMemGetInfo, &free, &total)) return nullptr;
  return Py_BuildValue("kk", free, total);
}

PyObject* cupy_pointerGetAttributes(CUdeviceptr pointer) {
  runtime::PointerInfo info;
  if (!succeeds(runtime::pointer_info, &info, pointer)) return nullptr;
  return PyObject_CallMethod(runtime_module, "PointerAttributes", "iKKi", info.device,
                             info.device_pointer, info.host_pointer, info.type);
}

int cupy_pointerGetMemoryType(CUdeviceptr pointer) {
  runtime::PointerInfo info;
  return succeeds(runtime::pointer_info, &info, pointer) ? info.type : -1;
}

// Copies. The addresses tell the direction.

PyObject* cupy_memcpy(CUdeviceptr to, CUdeviceptr from, size_t size) {
  return perform(cuMemcpy, to, from, size);
}

PyObject* cupy_memcpyAsync(CUdeviceptr to, CUdeviceptr from, size_t size, int, CUstream stream) {
  return perform(cuMemcpyAsync, to, from, size, stream);
}

PyObject* cupy_memcpyPeerAsync(CUdeviceptr to, int to_device, CUdeviceptr from, int from_device,
                               size_t size, CUstream stream) {
  return perform(runtime::copy_peer, to, to_device, from, from_device, size, stream);
}

PyObject* cupy_memcpyPeer(CUdeviceptr to, int to_device, CUdeviceptr from, int from_device,
                          size_t size) {
  return cupy_memcpyPeerAsync(to, to_device, from, from_device, size, CU_STREAM_LEGACY);
}

PyObject* cupy_memset(CUdeviceptr start, int value, size_t size) {
  return perform(cuMemsetD8, start, value, size);
}

PyObject* cupy_memsetAsync(CUdeviceptr start, int value, size_t size, CUstream stream) {
  return perform(cuMemsetD8Async, start, value, size, stream);
}

// Legacy IPC

PyObject* cupy_ipcGetMemHandle(CUdeviceptr start) {
  CUipcMemHandle handle;
  if (!succeeds_in_context(cuIpcGetMemHandle, &handle, start)) return nullptr;
  return PyBytes_FromStringAndSize(reinterpret_cast<const char*>(&handle), sizeof handle);
}

intptr_t cupy_ipcOpenMemHandle(const CUipcMemHandle* handle, unsigned flags) {
  CUdeviceptr start;
  return succeeds_in_context(cuIpcOpenMemHandle, &start, *handle, flags) ? start : 0;
}

PyObject* cupy_ipcCloseMemHandle(CUdeviceptr start) { return perform(cuIpcCloseMemHandle, start); }

// Streams

CUstream cupy_streamCreateWithFlags(unsigned flags) {
  CUstream stream;
  return succeeds_in_context(cuStreamCreate, &stream, flags) ? stream : nullptr;
}

CUstream cupy_streamCreate() { return cupy_streamCreateWithFlags(CU_STREAM_DEFAULT); }

CUstream cupy_streamCreateWithPriority(unsigned flags) { return cupy_streamCreateWithFlags(flags); }

unsigned cupy_streamGetFlags(CUstream stream) {
  unsigned flags;
  return succeeds_in_context(cuStreamGetFlags, stream, &flags) ? flags : 0;
}

PyObject* cupy_streamDestroy(CUstream stream) { return perform(cuStreamDestroy, stream); }

PyObject* cupy_streamSynchronize(CUstream stream) { return perform(cuStreamSynchronize, stream); }

PyObject* cupy_streamQuery(CUstream stream) { return status_of(cuStreamQuery, stream); }

PyObject* cupy_streamWaitEvent(CUstream stream, CUevent event) {
  return perform(cuStreamWaitEvent, stream, event, CU_EVENT_WAIT_DEFAULT);
}

// Capture

PyObject* cupy_streamBeginCapture(CUstream stream, int, const OptionalInt* option) {
  const int mode = option && option->given ? option->value : CU_STREAM_CAPTURE_MODE_RELAXED;
  return perform(cuStreamBeginCapture, stream, static_cast<CUstreamCaptureMode>(mode));
}

CUgraph cupy_streamEndCapture(CUstream stream) {
  CUgraph graph;
  return succeeds_in_context(cuStreamEndCapture, stream, &graph) ? graph : nullptr;
}

int cupy_streamIsCapturing(CUstream stream) {
  CUstreamCaptureStatus status;
  if (!succeeds_in_context(cuStreamIsCapturing, stream, &status)) return -1;
  if (status != CU_STREAM_CAPTURE_STATUS_INVALIDATED) return status;
  PyErr_SetString(PyExc_RuntimeError, "the stream was capturing, but an error has invalidated it");
  return -1;
}

// Stream.end_capture() instantiates its graph. Launching one is left to fail.
CUgraph cupy_graphInstantiate(CUgraph graph) { return graph; }

PyObject* cupy_graphExecDestroy() { return none_if(true); }

PyObject* cupy_graphDestroy(CUgraph graph) { return perform(cuGraphDestroy, graph); }

// Events

CUevent cupy_eventCreateWithFlags(unsigned flags) {
  CUevent event;
  return succeeds_in_context(cuEventCreate, &event, flags) ? event : nullptr;
}

CUevent cupy_eventCreate() { return cupy_eventCreateWithFlags(CU_EVENT_DEFAULT); }

PyObject* cupy_eventDestroy(CUevent event) { return perform(cuEventDestroy, event); }

PyObject* cupy_eventRecord(CUevent event, CUstream stream) {
  return perform(cuEventRecord, event, stream);
}

PyObject* cupy_eventQuery(CUevent event) { return status_of(cuEventQuery, event); }

PyObject* cupy_eventSynchronize(CUevent event) { return perform(cuEventSynchronize, event); }

}  // extern "C"
#pragma GCC visibility pop

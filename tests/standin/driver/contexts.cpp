#include "contexts.h"

#include <fcntl.h>
#include <sys/file.h>
#include <unistd.h>

#include <utility>

#include "address_space.h"
#include "capture.h"
#include "devices.h"
#include "host_memory.h"
#include "machine.h"
#include "streams.h"

namespace standin {
namespace {

Context* const primary_contexts = new Context[max_devices];

// Not a vector, whose destructor would run before the last calls of an exiting thread.
constexpr int max_depth = 64;
thread_local CUcontext context_stack[max_depth];
thread_local int context_depth = 0;

CUcontext top_context() { return context_depth > 0 ? context_stack[context_depth - 1] : nullptr; }

Context& primary_context(CUdevice device) {
  card_of(device);
  return primary_contexts[device];
}

Context& context_or_current(CUcontext handle) {
  return handle ? context_of(handle) : current_context();
}

void push_context(CUcontext handle) {
  context_of(handle);
  require(context_depth < max_depth, CUDA_ERROR_OUT_OF_MEMORY);
  context_stack[context_depth++] = handle;
}

// Returns a descriptor that keeps other processes off the card for as long as it is open.
int lock_card(int card) {
  const std::string path = machine_path("context-" + std::to_string(card));
  const int fd = open(path.c_str(), O_RDONLY | O_CREAT | O_CLOEXEC, 0644);
  if (flock(fd, LOCK_EX | LOCK_NB) == 0) return fd;
  close(fd);
  throw CUDA_ERROR_DEVICE_UNAVAILABLE;
}

void destroy_context(Context& context) {
  discard_work(context);
  destroy_streams(context);
  drop_legacy_mappings(context);
  drop_pinned_ranges(context);
  context.overhead.reset();
  context.open_to.clear();
  if (context.exclusive_lock >= 0) close(std::exchange(context.exclusive_lock, -1));
}

void synchronize_context(Context& context) {
  forbid_during_any_capture(context);
  finish_all(context);
}

}  // namespace

Context& context_of(CUcontext handle) {
  for (int device = 0; device < max_devices; ++device) {
    Context& context = primary_contexts[device];
    if (handle_of(&context) != handle) continue;
    require(context.references > 0, CUDA_ERROR_CONTEXT_IS_DESTROYED);
    return context;
  }
  throw CUDA_ERROR_INVALID_CONTEXT;
}

Context& current_context() { return context_of(top_context()); }

}  // namespace standin

using namespace standin;

CUresult cuDevicePrimaryCtxRetain(CUcontext* handle, CUdevice device) {
  return enter(__func__, Needs::init, [&] {
    Context& context = primary_context(device);
    if (context.exclusive_lock < 0 && machine()->cards[card_of(device)].exclusive) {
      context.exclusive_lock = lock_card(card_of(device));
    }
    if (context.references == 0 && machine()->context_bytes > 0) {
      context.overhead = Physical::create(card_of(device), machine()->context_bytes);
    }
    store(handle, handle_of(&context));
    context.device = device;
    ++context.references;
  });
}

CUresult cuDevicePrimaryCtxRelease(CUdevice device) {
  return enter(__func__, Needs::init, [&] {
    Context& context = primary_context(device);
    require(context.references > 0, CUDA_ERROR_INVALID_CONTEXT);
    if (--context.references == 0) destroy_context(context);
  });
}

CUresult cuDevicePrimaryCtxGetState(CUdevice device, unsigned* flags, int* active) {
  return enter(__func__, Needs::init, [&] {
    store(active, primary_context(device).references > 0);
    store(flags, 0);
  });
}

CUresult cuCtxPushCurrent(CUcontext handle) {
  return enter(__func__, Needs::init, [&] { push_context(handle); });
}

CUresult cuCtxPopCurrent(CUcontext* handle) {
  return enter(__func__, Needs::init, [&] {
    require(context_depth > 0, CUDA_ERROR_INVALID_CONTEXT);
    if (handle) *handle = top_context();
    --context_depth;
  });
}

CUresult cuCtxSetCurrent(CUcontext handle) {
  return enter(__func__, Needs::init, [&] {
    if (handle) context_of(handle);
    if (context_depth > 0) --context_depth;
    if (handle) push_context(handle);
  });
}

CUresult cuCtxGetCurrent(CUcontext* handle) {
  return enter(__func__, Needs::init, [&] { store(handle, top_context()); });
}

CUresult cuCtxGetDevice_v2(CUdevice* device, CUcontext handle) {
  return enter(__func__, Needs::init, [&] { store(device, context_or_current(handle).device); });
}

CUresult cuCtxGetDevice(CUdevice* device) { return cuCtxGetDevice_v2(device, nullptr); }

CUresult cuCtxSynchronize_v2(CUcontext handle) {
  return enter(__func__, Needs::health, [&] { synchronize_context(context_or_current(handle)); });
}

CUresult cuCtxSynchronize() { return cuCtxSynchronize_v2(nullptr); }

// This does not affect VMM memory, whose access is set by cuMemSetAccess.
CUresult cuCtxEnablePeerAccess(CUcontext handle, unsigned flags) {
  return enter(__func__, Needs::context, [&] {
    Context& owner = context_of(handle);
    const CUdevice device = current_context().device;
    require(flags == 0);
    require(are_peers(device, owner.device), CUDA_ERROR_PEER_ACCESS_UNSUPPORTED);
    require(owner.open_to.insert(device).second, CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED);
  });
}

CUresult cuMemGetInfo(size_t* free, size_t* total) {
  return enter(__func__, Needs::context, [&] {
    const int card = card_of(current_context().device);
    if (free) *free = free_bytes(card);
    if (total) *total = machine()->cards[card].capacity;
  });
}

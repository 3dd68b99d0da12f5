// Initialisation, the checks common to all calls, and the look-up of entry points.
#include "entry.h"

#include <dlfcn.h>
#include <pthread.h>

#include <mutex>
#include <string>

#include "contexts.h"
#include "devices.h"
#include "machine.h"

namespace standin {
namespace {

std::mutex driver_lock;
bool initialised = false;
bool forked = false;
CUresult sticky_error = CUDA_SUCCESS;

void* own_symbol(const std::string& name) {
  static void* self = dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD);
  return dlsym(self, name.c_str());
}

}  // namespace

CUresult enter(const char* function, Needs needs, const std::function<void()>& body) {
  // Check before locking, because a thread that did not survive the fork may hold the lock.
  if (forked) return CUDA_ERROR_NOT_INITIALIZED;
  if (CUresult injected = obey_rules(function)) return injected;

  std::lock_guard<std::mutex> guard(driver_lock);
  try {
    if (needs >= Needs::init) require(initialised, CUDA_ERROR_NOT_INITIALIZED);
    if (needs >= Needs::health) require(sticky_error == CUDA_SUCCESS, sticky_error);
    if (needs >= Needs::context) current_context();
    body();
    return CUDA_SUCCESS;
  } catch (CUresult error) {
    return error;
  }
}

void raise_sticky(CUresult error) {
  sticky_error = error;
  throw error;
}

}  // namespace standin

using namespace standin;

CUresult cuInit(unsigned flags) {
  return enter(__func__, Needs::nothing, [&] {
    require(flags == 0);
    if (initialised) return;
    discover_devices();
    pthread_atfork(nullptr, nullptr, [] { forked = true; });
    initialised = true;
  });
}

CUresult cuDriverGetVersion(int* version) {
  return enter(__func__, Needs::nothing, [&] { store(version, 13000); });
}

// Callers ask for plain names, where cuda.h has renamed many of our definitions to NAME_v2.
CUresult cuGetProcAddress(const char* symbol, void** address, int version, cuuint64_t flags,
                          CUdriverProcAddressQueryResult* status) {
  if (flags & CU_GET_PROC_ADDRESS_PER_THREAD_DEFAULT_STREAM) return CUDA_ERROR_NOT_SUPPORTED;

  const std::string name = symbol;
  const bool changed_in_13 = name == "cuCtxSynchronize" || name == "cuCtxGetDevice";
  *address = changed_in_13 && version < 13000 ? nullptr : own_symbol(name + "_v2");
  if (!*address) *address = own_symbol(name);

  if (status) {
    *status = *address ? CU_GET_PROC_ADDRESS_SUCCESS : CU_GET_PROC_ADDRESS_SYMBOL_NOT_FOUND;
  }
  return CUDA_SUCCESS;
}

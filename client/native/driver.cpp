#include "driver.hpp"

#include <dlfcn.h>

#include <atomic>

#include "usage.hpp"

namespace memlease::driver {
namespace {

// From cuda.h.
constexpr int kNotFound = 500, kCaptureModeRelaxed = 2, kFileDescriptor = 1;
constexpr int kMemoryType = 2, kIsManaged = 8, kDeviceMemory = 2;
using Handle = unsigned long long;
struct Access {
  int location_type = 1, device, flags = 3;  // Read and write access for a device.
};

template <class... Arguments>
// A function of libcuda, found at run time. A call returns kNotFound if the function is missing.
class Function {
 public:
  explicit Function(const char* name) {
    if (void* library = dlopen("libcuda.so.1", RTLD_NOW)) address_ = dlsym(library, name);
  }
  int operator()(Arguments... arguments) const {
    return address_ ? reinterpret_cast<int (*)(Arguments...)>(address_)(arguments...) : kNotFound;
  }

 private:
  void* address_ = nullptr;
};

struct Api {
  Function<int*, int> get_device{"cuDeviceGet"};
  Function<void**, int> retain_context{"cuDevicePrimaryCtxRetain"};
  Function<void*> push_context{"cuCtxPushCurrent_v2"};
  Function<void**> pop_context{"cuCtxPopCurrent_v2"};
  Function<int*> exchange_capture_mode{"cuThreadExchangeStreamCaptureMode"};
  Function<StreamHandle, int*> is_capturing{"cuStreamIsCapturing"};
  Function<> synchronize{"cuCtxSynchronize"};
  Function<void*, int, Address> get_attribute{"cuPointerGetAttribute"};
  Function<Address*, Size, Size, Address, Handle> reserve{"cuMemAddressReserve"};
  Function<Handle*, std::intptr_t, int> import{"cuMemImportFromShareableHandle"};
  Function<Address, Size, Size, Handle, Handle> map{"cuMemMap"};
  Function<Address, Size, const Access*, Size> set_access{"cuMemSetAccess"};
  Function<Address, Size> unmap{"cuMemUnmap"};
  Function<Handle> release{"cuMemRelease"};
};

const Api& api() {
  static const Api loaded;
  return loaded;
}

void* context_of(int ordinal) {
  static std::atomic<void*> contexts[kSlots];
  void* context = contexts[ordinal];
  int device;
  if (!context && !api().get_device(&device, ordinal) && !api().retain_context(&context, device)) {
    contexts[ordinal] = context;
  }
  return context;
}

// Makes a device's primary context current for the lifetime of this object. It also selects the
// relaxed capture mode, so that a call cannot break another thread's graph capture.
class Current {
 public:
  explicit Current(int device) : pushed_(api().push_context(context_of(device)) == 0) {
    api().exchange_capture_mode(&mode_);
  }
  ~Current() {
    void* context;
    api().exchange_capture_mode(&mode_);
    if (pushed_) api().pop_context(&context);
  }

 private:
  const bool pushed_;
  int mode_ = kCaptureModeRelaxed;
};

}  // namespace

bool is_capturing(StreamHandle stream) {
  int status = 0;
  return api().is_capturing(stream, &status) == 0 && status != 0;
}

bool is_on_device(Address address) {
  unsigned type = 0, is_managed = 0;
  api().get_attribute(&type, kMemoryType, address);
  api().get_attribute(&is_managed, kIsManaged, address);
  return type == kDeviceMemory && !is_managed;
}

void synchronize(int device) {
  const Current current(device);
  api().synchronize();
}

Address reserve(int device, Size size, Size alignment) {
  const Current current(device);
  Address address;
  return api().reserve(&address, size, alignment, 0, 0) == 0 ? address : 0;
}

int map(int device, const std::vector<int>& peers, Address address, Size size, int fd) {
  const auto open_to = [&](int ordinal) {
    Access access;
    access.device = ordinal;
    return api().set_access(address, size, &access, 1);
  };
  const Current current(device);
  Handle handle;
  if (const int status = api().import(&handle, fd, kFileDescriptor)) return status;
  int status = api().map(address, size, 0, handle, 0);
  if (status == 0 && (status = open_to(device)) != 0) api().unmap(address, size);
  api().release(handle);  // The mapping keeps the memory alive.
  if (status == 0) std::for_each(peers.begin(), peers.end(), open_to);
  return status;
}

}  // namespace memlease::driver

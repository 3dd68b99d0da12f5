#include "driver.hpp"

#include <dlfcn.h>

#include <atomic>

#include "ledger.hpp"

namespace memlease::driver {
namespace {

constexpr int kNotFound = 500, kEventDisableTiming = 2, kCaptureModeRelaxed = 2;

template <class... Arguments>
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
  Function<Event*, unsigned> create_event{"cuEventCreate"};
  Function<Event, StreamHandle> record_event{"cuEventRecord"};
  Function<Event> query_event{"cuEventQuery"};
  Function<Event> destroy_event{"cuEventDestroy_v2"};
  Function<void*, void*, const void*, void*, std::size_t, StreamHandle> copy{"cuMemcpyPeerAsync"};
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

// A device's primary context, in a mode that cannot break another thread's graph capture.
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

Event record_event(int device, StreamHandle stream) {
  const Current current(device);
  Event event;
  if (api().create_event(&event, kEventDisableTiming)) return nullptr;
  if (api().record_event(event, stream) == 0) return event;
  api().destroy_event(event);
  return nullptr;
}

bool has_happened(int device, Event event) {
  const Current current(device);
  return api().query_event(event) == 0;
}

void destroy_event(int device, Event event) {
  const Current current(device);
  api().destroy_event(event);
}

int copy_between_gpus(void* target, int target_device, const void* source, int source_device,
                      std::size_t size, StreamHandle stream) {
  const Current current(source_device);
  return api().copy(target, context_of(target_device), source, context_of(source_device), size,
                    stream);
}

}  // namespace memlease::driver

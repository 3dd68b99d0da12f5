// Allocates PyTorch's host tensors from the cpu heap. If the program has not enabled the cpu heap,
// only the tensors of a training step are redirected, to the heap in step_heap.cpp.
//
// libc10 allocates tensors with posix_memalign and frees them with free. Both calls are redirected
// here, and may come from any thread, with or without the GIL. Tensors that were allocated before
// the hook was installed are freed by the C library.
#include <nanobind/stl/string.h>

#include <cerrno>
#include <thread>

#include "address_map.hpp"
#include "hooks.hpp"
#include "imports.hpp"
#include "routes.hpp"

namespace memlease {
namespace {

constexpr Size kAlignment = 64, kMaxSize = Size{1} << 62;

struct {
  int (*posix_memalign)(void**, std::size_t, std::size_t);
  void (*free)(void*);
  char* (*strerror_r)(int, char*, std::size_t);
} libc;

// A function from client/memlease/_internal/hooks/torch_host.py that returns this thread's heap, or
// the reason why there is none. It is null until the program enables the cpu heap.
PyObject* find_heap = nullptr;

// `routes_mutex` guards both variables. `outside_regions` is the route for threads that have no
// route yet, such as threads that Python does not know.
auto& tensors = *new AddressMap<Allocation>;
Routes outside_regions;

thread_local std::string last_failure;

// Returns this thread's heap, or null. The caller must hold `routes_mutex`.
PythonHeap* current_heap() {
  PythonHeap* heap = this_thread.to(kCpu);
  return heap || this_thread.in_region ? heap : outside_regions.to(kCpu);
}

void* record_tensor(PythonHeap* heap, Chunk* chunk, Size alignment) {
  const Address address = round_up(chunk->address, alignment);
  tensors.insert(address, {heap, chunk});
  return reinterpret_cast<void*>(address);
}

// Returns whether this thread may call Python. An OpenMP worker must not, because the thread that
// started it may hold the GIL while it waits for the worker.
bool may_call_python() { return PyGILState_GetThisThreadState() && !python_is_exiting(); }

// Calls Python to route this thread, or throws AllocationError. With `reconnect`, Python first
// waits for a daemon, and opens a new lease if necessary.
void request_route(bool reconnect) {
  const std::string why = route_quietly(find_heap, kCpu, reconnect);
  if (!why.empty()) throw AllocationError{why};
  const std::lock_guard lock(routes_mutex);
  if (!this_thread.in_region) outside_regions = this_thread;
}

// Allocates from this thread's heap, and grows it if necessary. Returns null if there is no route.
void* grow_and_allocate(Size size, Size alignment) {
  std::unique_lock lock(routes_mutex);
  PythonHeap* heap = current_heap();
  if (!heap) return nullptr;
  Chunk* chunk = allocate_unlocked(*heap, size, lock);
  return record_tensor(heap, chunk, alignment);
}

// The slow path, which finds a route, grows the heap and reconnects as needed. Returns null if the
// C library must serve the allocation.
[[gnu::noinline]] void* allocate_slowly(Size size, Size alignment) {
  for (int attempt = 1;; ++attempt) {
    bool reconnect = false;
    try {
      if (void* data = without_gil([&] { return grow_and_allocate(size, alignment); })) return data;
    } catch (const AllocationError& failure) {
      if (!failure.no_daemon || attempt >= Lease::kMaxAttempts) throw;
      reconnect = true;
    }
    if (!may_call_python()) return nullptr;
    if (reconnect) without_gil([] { std::this_thread::sleep_for(Lease::kPause); });
    request_route(reconnect);
  }
}

int allocate(void** out, std::size_t wanted_alignment, std::size_t bytes) noexcept {
  const Size alignment = std::max<Size>(wanted_alignment, kAlignment);
  const Size size = std::clamp<Size>(bytes, 1, kMaxSize) + alignment - kAlignment;
  try {
    std::unique_lock lock(routes_mutex);
    if (!find_heap) {
      lock.unlock();
      *out = in_step ? allocate_for_step(std::min<Size>(bytes, kMaxSize)) : nullptr;
      return *out ? 0 : libc.posix_memalign(out, wanted_alignment, bytes);
    }
    PythonHeap* heap = current_heap();
    if (Chunk* chunk = heap ? heap->allocate(size, kIdle) : nullptr) {
      *out = record_tensor(heap, chunk, alignment);
      return 0;
    }
    lock.unlock();
    *out = allocate_slowly(size, alignment);
    return *out ? 0 : libc.posix_memalign(out, wanted_alignment, bytes);
  } catch (const AllocationError& failure) {
    last_failure = "memlease: " + failure.why;
  } catch (const std::bad_alloc&) {
  }
  return ENOMEM;
}

void release(void* pointer) noexcept {
  const auto address = reinterpret_cast<Address>(pointer);
  if (address && address % kAlignment == 0) {
    const std::lock_guard lock(routes_mutex);
    if (tensors.find(address)) {
      const Allocation allocation = tensors.extract(address);
      if (!allocation.heap->inherited()) allocation.heap->free(allocation.chunk, kIdle);
      return;
    }
    if (free_for_step(address)) return;
  }
  libc.free(pointer);
}

// Replaces strerror_r. PyTorch quotes the description of ENOMEM in its error, so this function
// returns the reason for the last failed allocation as that description.
char* describe(int error, char* buffer, std::size_t size) noexcept {
  if (error != ENOMEM || last_failure.empty()) return libc.strerror_r(error, buffer, size);
  thread_local std::string shown;
  return (shown = std::exchange(last_failure, {})).data();
}

// Installs the hook. Returns false if this build of PyTorch has its own allocator, such as
// mimalloc.
bool hook_torch_host(const std::string& library, nb::object function) {
  if (!function.is_none()) {
    const std::lock_guard lock(routes_mutex);
    find_heap = function.release().ptr();
    host_heaps_need_lock = true;
  }
  redirect(library, "strerror_r", describe, libc.strerror_r);
  return redirect(library, "free", release, libc.free) &&
         redirect(library, "posix_memalign", allocate, libc.posix_memalign);
}

}  // namespace

GrowingHeap* heap_of_host_tensors() { return find_heap ? current_heap() : nullptr; }

void connect_for_host_tensors() noexcept {
  std::unique_lock lock(routes_mutex);
  if (current_heap() || !may_call_python()) return;
  lock.unlock();
  route_quietly(find_heap, kCpu, false);
}

void bind_torch_host_hook(nb::module_& module) {
  module.def("libraries_loaded", libraries_loaded);
  module.def("hook_torch_host", hook_torch_host, nb::arg("c10"), nb::arg("find_heap").none());
}

}  // namespace memlease

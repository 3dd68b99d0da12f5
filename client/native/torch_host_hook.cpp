// PyTorch's host tensors, on the cpu heap, or else in a training step on the steps' heap.
//
// libc10 gets their memory from posix_memalign and gives it to free, and those two calls come here
// instead: from any thread, with or without the GIL. Older tensors go on to the C library.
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

// From memlease/_internal/hooks/torch_host.py: gives this thread's heap, or why there is none.
// It is null until the program asks for the cpu heap.
PyObject* find_heap = nullptr;

// Both are under `routes_mutex`. The route is for threads that Python does not know.
auto& tensors = *new AddressMap<Held>;
Routes outside_regions;

thread_local std::string last_refusal;

// With `routes_mutex`.
PythonHeap* current_heap() {
  PythonHeap* heap = this_thread.to(kCpu);
  return heap || this_thread.in_region ? heap : outside_regions.to(kCpu);
}

void* hand_out(PythonHeap* heap, Chunk* chunk, Size alignment) {
  const Address address = round_up(chunk->address, alignment);
  tensors.insert(address, {heap, chunk});
  return reinterpret_cast<void*>(address);
}

// A thread of OpenMP's never waits for Python, since its master may hold the GIL and wait for it.
bool may_ask_python() { return PyGILState_GetThisThreadState() && !python_is_exiting(); }

// With `reconnect`, Python first waits for a daemon, and opens a new lease if it must.
void ask_for_route(bool reconnect) {
  const std::string why = route_quietly(find_heap, kCpu, reconnect);
  if (!why.empty()) throw Refusal{why};
  const std::lock_guard lock(routes_mutex);
  if (!this_thread.in_region) outside_regions = this_thread;
}

// Null if this thread has no route.
void* grow_and_allocate(Size size, Size alignment) {
  std::unique_lock lock(routes_mutex);
  PythonHeap* heap = current_heap();
  if (!heap) return nullptr;
  Chunk* chunk = allocate_unlocked(*heap, size, lock);
  return hand_out(heap, chunk, alignment);
}

// Null if the C library must serve it.
[[gnu::noinline]] void* allocate_slowly(Size size, Size alignment) {
  for (int attempt = 1;; ++attempt) {
    bool reconnect = false;
    try {
      if (void* data = without_gil([&] { return grow_and_allocate(size, alignment); })) return data;
    } catch (const Refusal& refusal) {
      if (!refusal.no_daemon || attempt >= Lease::kMaxAttempts) throw;
      reconnect = true;
    }
    if (!may_ask_python()) return nullptr;
    if (reconnect) without_gil([] { std::this_thread::sleep_for(Lease::kPause); });
    ask_for_route(reconnect);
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
      *out = hand_out(heap, chunk, alignment);
      return 0;
    }
    lock.unlock();
    *out = allocate_slowly(size, alignment);
    return *out ? 0 : libc.posix_memalign(out, wanted_alignment, bytes);
  } catch (const Refusal& refusal) {
    last_refusal = "memlease: " + refusal.why;
  } catch (const std::bad_alloc&) {
  }
  return ENOMEM;
}

void release(void* pointer) noexcept {
  const auto address = reinterpret_cast<Address>(pointer);
  if (address && address % kAlignment == 0) {
    const std::lock_guard lock(routes_mutex);
    if (tensors.find(address)) {
      const Held held = tensors.extract(address);
      if (!held.heap->inherited()) held.heap->free(held.chunk, kIdle);
      return;
    }
    if (free_for_step(address)) return;
  }
  libc.free(pointer);
}

// PyTorch quotes the description of ENOMEM in its error, and that is how ours gets there.
char* describe(int error, char* buffer, std::size_t size) noexcept {
  if (error != ENOMEM || last_refusal.empty()) return libc.strerror_r(error, buffer, size);
  thread_local std::string shown;
  return (shown = std::exchange(last_refusal, {})).data();
}

// False if this PyTorch has an allocator of its own, as builds with mimalloc do.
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
  if (current_heap() || !may_ask_python()) return;
  lock.unlock();
  route_quietly(find_heap, kCpu, false);
}

void bind_torch_host_hook(nb::module_& module) {
  module.def("hook_torch_host", hook_torch_host, nb::arg("c10"), nb::arg("find_heap").none());
}

}  // namespace memlease

// NumPy's allocator handler (NEP 49).
//
// The current handler is a context variable, which new threads do not inherit. So this one goes
// inside the capsule of NumPy's default, which every thread has. It is then also asked to free
// older arrays, and passes those on to the handler that it replaced.
//
// NumPy holds the GIL in all of these but `realloc`, and the GIL guards everything here.
#include <sys/mman.h>
#include <unistd.h>

#include <cstring>

#include "address_map.hpp"
#include "hooks.hpp"
#include "routes.hpp"

namespace memlease {
namespace {

// Version 1 of PyDataMem_Handler, and its place in NumPy's table. Both are part of NumPy's ABI.
struct Handler {
  char name[127];
  std::uint8_t version;
  void* context;
  void* (*malloc)(void*, std::size_t);
  void* (*calloc)(void*, std::size_t, std::size_t);
  void* (*realloc)(void*, void*, std::size_t);
  void (*free)(void*, void*, std::size_t);
};
constexpr int kDefaultHandler = 306;

constexpr Size kMaxSize = (Size{1} << 63) - 1;
constexpr Size kLazyZeros = 32 << 20;  // From here glibc, too, always takes fresh pages.

const Handler* original = nullptr;
PyObject* serve = nullptr;  // Null while the hook is off.
auto& arrays = *new AddressMap<Held>;

void* pointer_to(const Chunk* chunk) {
  return reinterpret_cast<void*>(chunk->address);
}

// A few freed blocks of each small size, of one heap that is not a region's. NumPy has such a cache
// too, and best fit alone cannot match it. The books count them as free.
class Spares {
 public:
  [[gnu::flatten]] Chunk* take(const Heap* from, Size size) {
    if (!from || from != heap_ || size > kLargest || !bin_of(size).count) return nullptr;
    Bin& bin = bin_of(size);
    Chunk* chunk = bin.chunks[--bin.count];
    heap_->recount(chunk, size);
    return chunk;
  }

  [[gnu::flatten]] bool keep(const Held& held) {
    const Size size = held.chunk->requested;
    if (held.heap != heap_ || size > kLargest || bin_of(size).count == kDepth) return false;
    if (!heap_->is_pooled) return false;
    Bin& bin = bin_of(size);
    heap_->recount(held.chunk, 0);
    bin.chunks[bin.count++] = held.chunk;
    return true;
  }

  // Frees them all. From now on it keeps those of `next`.
  void switch_to(PythonHeap* next) {
    for (Bin& bin : bins_) {
      while (bin.count) {
        Chunk* chunk = bin.chunks[--bin.count];
        arrays.extract(chunk->address);
        if (!heap_->inherited()) heap_->free(chunk, kIdle);
      }
    }
    // Under MXNet's rounding, the blocks of one bin could differ in size.
    heap_ = next && next->footprint(1) == kStep && next->footprint(kLargest) == kLargest ? next
                                                                                         : nullptr;
  }

  const Heap* heap() const { return heap_; }

 private:
  static constexpr Size kStep = 64, kLargest = 8192;
  static constexpr int kDepth = 3;
  struct Bin {
    int count;
    Chunk* chunks[kDepth];
  };
  Bin& bin_of(Size size) { return bins_[(size - 1) / kStep]; }

  PythonHeap* heap_ = nullptr;
  Bin bins_[kLargest / kStep] = {};
} spares;

bool is_on() { return serve && !python_is_exiting(); }

// Kept out of line, so that the path to a spare block saves no registers.
[[gnu::noinline, gnu::flatten]] void* allocate_anew(std::size_t size) {
  if (!is_on()) return original->malloc(original->context, size);
  if (size > kMaxSize) return nullptr;
  size = std::max<Size>(size, 1);
  Held held{this_thread.to(kCpu)};
  try {
    if (held.heap) held.chunk = held.heap->allocate(size, kIdle);
    if (!held.chunk) {
      spares.switch_to(nullptr);  // They may be all that splits a large hole.
      held = serve_quietly(serve, kCpu, size, 0);
      if (!held.chunk) return nullptr;
    }
    if (held.heap != spares.heap() && !this_thread.in_region) {
      spares.switch_to(static_cast<PythonHeap*>(held.heap));
    }
    arrays.insert(held.chunk->address, held);
    return pointer_to(held.chunk);
  } catch (const std::bad_alloc&) {
    if (held.chunk) held.heap->free(held.chunk, kIdle);
    return nullptr;
  }
}

void* allocate(void*, std::size_t size) {
  Chunk* chunk = serve && size ? spares.take(this_thread.to(kCpu), size) : nullptr;
  return chunk ? pointer_to(chunk) : allocate_anew(size);
}

[[gnu::flatten]] void release(void*, void* pointer, std::size_t size) {
  const Held* found = arrays.find(reinterpret_cast<Address>(pointer));
  if (!found) return original->free(original->context, pointer, size);
  const Held held = *found;
  const bool ours = !held.heap->inherited();
  if (ours && spares.keep(held)) return;
  arrays.extract(reinterpret_cast<Address>(pointer));
  if (ours) held.heap->free(held.chunk, kIdle);
}

// A large array that is mostly left alone costs no memory without the hook, so it must not with it.
void clear(char* start, Size size) {
  if (size >= kLazyZeros) {
    const Size page = getpagesize();
    const Size head = -reinterpret_cast<Address>(start) % page, body = (size - head) / page * page;
    if (madvise(start + head, body, MADV_DONTNEED) == 0) {
      std::memset(start + head + body, 0, size - head - body);
      size = head;
    }
  }
  std::memset(start, 0, size);
}

void* allocate_zeros(void*, std::size_t count, std::size_t item_size) {
  if (!is_on()) return original->calloc(original->context, count, item_size);
  std::size_t size;
  if (__builtin_mul_overflow(count, item_size, &size)) return nullptr;
  void* pointer = allocate(nullptr, size);
  if (!pointer) return nullptr;
  PyThreadState* thread = size >= 1 << 20 ? PyEval_SaveThread() : nullptr;
  clear(static_cast<char*>(pointer), size);
  if (thread) PyEval_RestoreThread(thread);
  return pointer;
}

void* reallocate_with_gil(void* pointer, std::size_t size) {
  if (!pointer) return allocate(nullptr, size);
  const Held* found = arrays.find(reinterpret_cast<Address>(pointer));
  if (!found) return original->realloc(original->context, pointer, size);
  if (size > kMaxSize) return nullptr;
  const Held held = *found;
  if (!held.heap->inherited() && held.heap->resize(held.chunk, std::max<Size>(size, 1))) {
    return pointer;
  }
  void* moved = allocate(nullptr, size);
  if (!moved) return nullptr;
  std::memcpy(moved, pointer, std::min<Size>(size, held.chunk->requested));
  release(nullptr, pointer, 0);
  return moved;
}

void* reallocate(void*, void* pointer, std::size_t size) {
  const PyGILState_STATE state = PyGILState_Ensure();
  void* result = reallocate_with_gil(pointer, size);
  PyGILState_Release(state);
  return result;
}

Handler handler = {"", 1, nullptr, allocate, allocate_zeros, reallocate, release};

// With None, new arrays go to NumPy's own allocator again.
void hook_numpy(nb::capsule api, nb::handle function) {
  if (!original) {
    PyObject* capsule = *static_cast<PyObject***>(api.data())[kDefaultHandler];
    original = static_cast<Handler*>(PyCapsule_GetPointer(capsule, "mem_handler"));
    if (!original || PyCapsule_SetPointer(capsule, &handler) < 0) throw nb::python_error();
  }
  serve = function.is_none() ? nullptr : function.inc_ref().ptr();
  std::strcpy(handler.name, serve ? "memlease" : original->name);
}

}  // namespace

void free_spare_arrays(const Heap& heap) {
  if (spares.heap() == &heap) spares.switch_to(nullptr);
}

void bind_numpy_hook(nb::module_& module) {
  module.def("hook_numpy", hook_numpy, nb::arg(), nb::arg().none());
}

}  // namespace memlease

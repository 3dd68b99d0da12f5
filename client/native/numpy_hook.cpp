// NumPy's allocator handler (NEP 49).
//
// NumPy stores the current handler in a context variable, which new threads do not inherit. This
// handler is therefore placed inside the capsule of NumPy's default handler, which every thread
// uses. As a result it also receives the frees of older arrays, and forwards them to the handler
// that it replaced.
//
// The GIL guards everything in this file. NumPy holds it in every callback except `realloc`.
#include <sys/mman.h>
#include <unistd.h>

#include <cstring>

#include "address_map.hpp"
#include "hooks.hpp"
#include "routes.hpp"

namespace memlease {
namespace {

// Version 1 of PyDataMem_Handler, and the index of the default handler in NumPy's API table. Both
// are part of NumPy's ABI.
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
constexpr Size kLazyZeros = 32 << 20;  // From this size up, glibc also always maps fresh pages.

const Handler* original = nullptr;
PyObject* serve = nullptr;  // Null while the hook is off.
auto& arrays = *new AddressMap<Allocation>;

void* pointer_to(const Chunk* chunk) {
  return reinterpret_cast<void*>(chunk->address);
}

// A cache of a few freed blocks of each small size. It serves one heap at a time, and never a
// region's heap. NumPy's own allocator has such a cache, and best fit alone cannot match its speed.
// The usage counters count the cached blocks as free.
class Spares {
 public:
  [[gnu::flatten]] Chunk* take(const Heap* from, Size size) {
    if (!from || from != heap_ || size > kLargest || !bin_of(size).count) return nullptr;
    Bin& bin = bin_of(size);
    Chunk* chunk = bin.chunks[--bin.count];
    heap_->recount(chunk, size);
    return chunk;
  }

  [[gnu::flatten]] bool keep(const Allocation& allocation) {
    const Size size = allocation.chunk->requested;
    if (allocation.heap != heap_ || size > kLargest || bin_of(size).count == kDepth) return false;
    if (!heap_->is_pooled) return false;
    Bin& bin = bin_of(size);
    heap_->recount(allocation.chunk, 0);
    bin.chunks[bin.count++] = allocation.chunk;
    return true;
  }

  // Frees all cached blocks, and caches the blocks of `next` from now on.
  void switch_to(PythonHeap* next) {
    for (Bin& bin : bins_) {
      while (bin.count) {
        Chunk* chunk = bin.chunks[--bin.count];
        arrays.extract(chunk->address);
        if (!heap_->inherited()) heap_->free(chunk, kIdle);
      }
    }
    // Do not cache for a heap with MXNet's rounding, where blocks of one bin could differ in size.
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

// Allocates when the cache has no block. It is not inlined, so that the cached path saves no
// registers.
[[gnu::noinline, gnu::flatten]] void* allocate_uncached(std::size_t size) {
  if (!is_on()) return original->malloc(original->context, size);
  if (size > kMaxSize) return nullptr;
  size = std::max<Size>(size, 1);
  Allocation allocation{this_thread.to(kCpu)};
  try {
    if (allocation.heap) allocation.chunk = allocation.heap->allocate(size, kIdle);
    if (!allocation.chunk) {
      spares.switch_to(nullptr);  // Cached blocks may be all that splits a large free range.
      allocation = serve_quietly(serve, kCpu, size, 0);
      if (!allocation.chunk) return nullptr;
    }
    if (allocation.heap != spares.heap() && !this_thread.in_region) {
      spares.switch_to(static_cast<PythonHeap*>(allocation.heap));
    }
    arrays.insert(allocation.chunk->address, allocation);
    return pointer_to(allocation.chunk);
  } catch (const std::bad_alloc&) {
    if (allocation.chunk) allocation.heap->free(allocation.chunk, kIdle);
    return nullptr;
  }
}

void* allocate(void*, std::size_t size) {
  Chunk* chunk = serve && size ? spares.take(this_thread.to(kCpu), size) : nullptr;
  return chunk ? pointer_to(chunk) : allocate_uncached(size);
}

[[gnu::flatten]] void release(void*, void* pointer, std::size_t size) {
  const Allocation* found = arrays.find(reinterpret_cast<Address>(pointer));
  if (!found) return original->free(original->context, pointer, size);
  const Allocation allocation = *found;
  const bool ours = !allocation.heap->inherited();
  if (ours && spares.keep(allocation)) return;
  arrays.extract(reinterpret_cast<Address>(pointer));
  if (ours) allocation.heap->free(allocation.chunk, kIdle);
}

// Fills memory with zeros. For a large array it discards the pages instead of writing to them, so
// that untouched pages use no memory, as with NumPy's own allocator.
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
  const Allocation* found = arrays.find(reinterpret_cast<Address>(pointer));
  if (!found) return original->realloc(original->context, pointer, size);
  if (size > kMaxSize) return nullptr;
  const Allocation allocation = *found;
  if (!allocation.heap->inherited() &&
      allocation.heap->resize(allocation.chunk, std::max<Size>(size, 1))) {
    return pointer;
  }
  void* moved = allocate(nullptr, size);
  if (!moved) return nullptr;
  std::memcpy(moved, pointer, std::min<Size>(size, allocation.chunk->requested));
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

// Installs the handler, with `function` as its slow path. If `function` is None, new arrays use
// NumPy's own allocator again.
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

// What the benchmarks cannot time from Python: an allocator's C entry points, and a bare barrier.
#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <atomic>
#include <climits>
#include <cstdint>
#include <cstdlib>

namespace {

// NumPy's PyDataMem_Handler.
struct Handler {
  char name[127];
  std::uint8_t version;
  void* context;
  void* (*malloc)(void*, std::size_t);
  void* (*calloc)(void*, std::size_t, std::size_t);
  void* (*realloc)(void*, void*, std::size_t);
  void (*free)(void*, void*, std::size_t);
};

void* glibc_malloc(void*, std::size_t size) { return std::malloc(size); }
void glibc_free(void*, void* pointer, std::size_t) { std::free(pointer); }

}  // namespace

extern "C" {

Handler glibc = {"glibc", 1, nullptr, glibc_malloc, nullptr, nullptr, glibc_free};

struct Event {
  std::int64_t block;
  std::int64_t size;  // Below zero to free it.
};

// False if an allocation failed.
bool replay(const Handler* handler, const Event* events, std::int64_t count, void** blocks) {
  for (const Event* event = events; event < events + count; ++event) {
    void*& block = blocks[event->block];
    if (event->size < 0) {
      handler->free(handler->context, block, 0);
    } else if (!(block = handler->malloc(handler->context, event->size))) {
      return false;
    }
  }
  return true;
}

struct Barrier {
  std::atomic<std::uint32_t> arrivals, generation;
};

// It has no timeout, and notices no death.
void meet(Barrier* barrier, std::uint32_t size, int rounds) {
  while (rounds--) {
    const std::uint32_t generation = barrier->generation;
    if (++barrier->arrivals == size) {
      barrier->arrivals = 0;
      ++barrier->generation;
      syscall(SYS_futex, &barrier->generation, FUTEX_WAKE, INT_MAX, nullptr, nullptr, 0);
    }
    while (barrier->generation == generation) {
      syscall(SYS_futex, &barrier->generation, FUTEX_WAIT, generation, nullptr, nullptr, 0);
    }
  }
}
}

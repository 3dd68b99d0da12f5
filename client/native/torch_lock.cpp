// Prevents a deadlock between the GIL and the lock of PyTorch's CUDA allocator.
//
// The thread that holds the allocator's lock needs the GIL after it has waited for the daemon, and
// may need the GIL in a program's pluggable allocator. A thread that waits for the lock therefore
// releases the GIL in two cases: while any thread waits for the daemon, and when memlease itself is
// calling PyTorch and has set `yields_gil`.
#include <pthread.h>

#include <utility>

#include "budget.hpp"
#include "hooks.hpp"
#include "imports.hpp"

namespace memlease {
namespace {

int (*lock_mutex)(pthread_mutex_t*);
thread_local bool yields_gil = false;

int lock_or_yield(pthread_mutex_t* mutex) {
  int status;
  while ((status = pthread_mutex_trylock(mutex)) == EBUSY) {
    if (!has_gil()) return lock_mutex(mutex);
    if (yields_gil || Budget::waiting) {
      without_gil([] { usleep(100); });
      continue;
    }
    timespec deadline;
    clock_gettime(CLOCK_REALTIME, &deadline);
    deadline.tv_sec += (deadline.tv_nsec += 1'000'000) / 1'000'000'000;
    deadline.tv_nsec %= 1'000'000'000;
    if ((status = pthread_mutex_timedlock(mutex, &deadline)) != ETIMEDOUT) break;
  }
  return status;
}

}  // namespace

void hook_allocator_lock(const std::string& c10_cuda) {
  redirect(c10_cuda, "pthread_mutex_lock", lock_or_yield, lock_mutex);
}

void bind_torch_lock(nb::module_& module) {
  module.def("yield_gil_to_allocator", [](bool on) { return std::exchange(yields_gil, on); });
}

}  // namespace memlease

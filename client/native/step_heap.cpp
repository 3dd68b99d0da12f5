// The heap for the host arrays that training steps allocate.
//
// malloc would either keep freed memory, which then lies outside every step's budget, or release it
// and take page faults on every reuse. This heap needs no daemon, and keeps idle pages only while
// some thread is in a step.
#include <nanobind/ndarray.h>
#include <nanobind/stl/tuple.h>

#include "address_map.hpp"
#include "hooks.hpp"
#include "routes.hpp"

namespace memlease {
namespace {

constexpr Size kLeast = 4 << 10;  // A smaller block would waste most of its page.
constexpr Size kAlignment = 4096;  // For direct I/O.
constexpr Size kGranule = 64 << 10;
constexpr Size kCapacity = Size{1} << 46;

// `routes_mutex` guards these three variables.
GrowingHeap* heap = nullptr;
auto& blocks = *new AddressMap<Allocation>;
int open_steps = 0;

std::atomic<std::int64_t> live_counter{0};

// Returns this process's heap, and creates it on first use. A forked child creates a new heap, and
// leaves the inherited heap untouched.
GrowingHeap& own_heap() {
  if (!heap || heap->inherited()) {
    heap = new GrowingHeap(ReleaseUnit::Pages, kAlignment, kGranule, &live_counter);
    heap->source.capacity = kCapacity;
  }
  return *heap;
}

void set_in_step(bool inside) {
  const std::lock_guard lock(routes_mutex);
  open_steps += inside - std::exchange(in_step, inside);
  if (!inside) own_heap().unmap_idle();
}

void trim_step_heap() {
  const std::lock_guard lock(routes_mutex);
  own_heap().unmap_idle();
}

nb::ndarray<nb::numpy, std::uint8_t> step_array(Size size) {
  void* data = nullptr;
  try {
    data = allocate_for_step(std::max(size, kLeast));
  } catch (const AllocationError&) {
    throw std::bad_alloc();
  }
  const nb::capsule owner(data, [](void* pointer) noexcept {
    const std::lock_guard lock(routes_mutex);
    free_for_step(reinterpret_cast<Address>(pointer));
  });
  return {data, {size}, owner};
}

// Returns three figures: the live bytes and the fragmented bytes of the two heaps that serve this
// thread's steps, and the live bytes of this file's heap alone.
std::tuple<Size, Size, Size> step_usage() {
  const std::lock_guard lock(routes_mutex);
  Size live = 0, fragmented = 0;
  for (const GrowingHeap* each : {&own_heap(), heap_of_host_tensors()}) {
    live += each ? each->live_bytes() : 0;
    fragmented += each ? each->fragmented_bytes(each->move_unit()) : 0;
  }
  return {live, fragmented, heap->live_bytes()};
}

}  // namespace

void* allocate_for_step(Size size) {
  if (size < kLeast) return nullptr;
  const std::lock_guard lock(routes_mutex);
  Chunk* chunk = own_heap().allocate_or_grow(size);
  blocks.insert(chunk->address, {heap, chunk});
  return reinterpret_cast<void*>(chunk->address);
}

bool free_for_step(Address address) {
  if (address % kAlignment || !blocks.find(address)) return false;
  const Allocation allocation = blocks.extract(address);
  if (allocation.heap->inherited()) return true;
  allocation.heap->free(allocation.chunk, kIdle);
  if (!open_steps) heap->unmap_idle();
  return true;
}

void bind_step_heap(nb::module_& module) {
  module.attr("STEP_HEAP_LEAST") = kLeast;
  module.def("set_in_step", set_in_step);
  module.def("trim_step_heap", trim_step_heap);
  module.def("step_array", step_array);
  module.def("step_usage", step_usage);
}

}  // namespace memlease

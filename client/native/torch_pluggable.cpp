// The pluggable allocators of PyTorch's MemPools. Each either allocates from a region, or wraps an
// allocator of the program and charges for its memory.
//
// PyTorch passes no context pointer to an allocator, so each needs a separate pair of functions.
#include <nanobind/stl/pair.h>

#include "driver.hpp"
#include "hooks.hpp"
#include "imports.hpp"
#include "routes.hpp"
#include "torch_memory.hpp"

namespace memlease {
namespace {

using driver::StreamHandle;
using torch_memory::Use;

using Allocate = Address (*)(Size, int, StreamHandle);
using Free = void (*)(Address, Size, int, StreamHandle);

// Either `region` is set, or the program's `allocate` and `free` are.
struct Pluggable {
  PythonHeap* region;  // Guarded by `routes_mutex`.
  Allocate allocate;
  Free free;
};

constexpr std::size_t kMaxPluggables = 1024;
Pluggable pluggables[kMaxPluggables];
std::size_t pluggable_count = 0;

[[gnu::noinline]] Address allocate_from(Pluggable& pluggable, Size size, int device,
                                        StreamHandle stream) {
  const Slot slot = kFirstGpu + device;
  if (!pluggable.allocate) return torch_memory::allocate_in_region(pluggable.region, slot, size);
  // Managed and host memory are not charged to the GPU, but only the returned address shows the
  // kind. If the charge is refused, allocate anyway, and keep the result unless it is on the GPU.
  Address address = 0;
  const auto allocate = [&] {
    address = pluggable.allocate(size, device, stream);
    return address && driver::is_on_device(address) ? address : 0;
  };
  if (torch_memory::charge(slot, size, Use::Tensor, allocate) || !allocate()) return address;
  pluggable.free(address, size, device, stream);
  return 0;
}

[[gnu::noinline]] void free_to(Pluggable& pluggable, Address address, Size size, int device,
                               StreamHandle stream) {
  if (torch_memory::free_in_region(address) || !pluggable.free) return;
  torch_memory::refund(address, [&] { pluggable.free(address, size, device, stream); });
}

template <std::size_t index>
Address allocate_at(Size size, int device, StreamHandle stream) {
  return allocate_from(pluggables[index], size, device, stream);
}

template <std::size_t index>
void free_at(Address address, Size size, int device, StreamHandle stream) {
  free_to(pluggables[index], address, size, device, stream);
}

using Functions = std::pair<Address, Address>;

template <std::size_t... indices>
Functions functions_at(std::size_t index, std::index_sequence<indices...>) {
  static constexpr Allocate allocators[] = {allocate_at<indices>...};
  static constexpr Free freers[] = {free_at<indices>...};
  return {reinterpret_cast<Address>(allocators[index]), reinterpret_cast<Address>(freers[index])};
}

// Registers an allocator, and returns the addresses of its pair of functions. PyTorch may call them
// for as long as the process lives, so an index is never reused for another allocator.
Functions add_pluggable(const Pluggable& wanted) {
  const std::lock_guard lock(routes_mutex);
  const auto is_same = [&](const Pluggable& each) {
    return std::tie(each.region, each.allocate, each.free) ==
           std::tie(wanted.region, wanted.allocate, wanted.free);
  };
  const std::size_t index =
      std::find_if(pluggables, pluggables + pluggable_count, is_same) - pluggables;
  if (index == kMaxPluggables) {
    throw std::invalid_argument(
        "a process can have at most 1,024 pluggable allocators and regions with a MemPool: "
        "reuse them");
  }
  pluggables[index] = wanted;
  pluggable_count = std::max(pluggable_count, index + 1);
  return functions_at(index, std::make_index_sequence<kMaxPluggables>());
}

Functions charge_pluggable(Address allocate, Address free) {
  // An allocator that maps its own memory may also unmap it without PyTorch knowing, as vLLM's does
  // when it sleeps. For such an allocator, hook its driver calls instead of wrapping it.
  const std::string library = library_at(reinterpret_cast<void*>(allocate));
  if (!library.empty() && charge_for_handles(library)) return {allocate, free};
  return add_pluggable(
      {nullptr, reinterpret_cast<Allocate>(allocate), reinterpret_cast<Free>(free)});
}

}  // namespace

void forget_pluggable(const Heap& region) {
  for (Pluggable& each : pluggables) {
    if (each.region == &region) each.region = nullptr;
  }
}

void bind_torch_pluggable(nb::module_& module) {
  module.def("charge_pluggable", charge_pluggable);
  module.def("pluggable_for", [](nb::handle heap) {
    return add_pluggable({keep_for_hooks(heap), nullptr, nullptr});
  });
}

}  // namespace memlease

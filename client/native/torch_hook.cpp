// What PyTorch's pluggable CUDA allocator calls, from any thread, with or without the GIL.
//
// Nothing here is compiled against PyTorch. memlease/hooks/torch_allocator.py finds the symbols.
#include <cxxabi.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>

#include <set>
#include <stdexcept>

#include "hooks.hpp"
#include "routes.hpp"
#include "tensors.hpp"

namespace memlease {
namespace {

using driver::StreamHandle;

struct SourceLocation {
  const char* function;
  const char* file;
  std::uint32_t line;
};

struct {
  PyObject *serve, *empty_cache, *room;
  void (*construct_error)(void*, SourceLocation, std::string);  // c10::Error's constructor.
  std::type_info* out_of_memory;                                // Of c10::OutOfMemoryError.
  int (*copy)(void*, void*, int, const void*, int, std::size_t, StreamHandle, bool);
} torch;

// Both are under `routes_mutex`, and outlast the tensors that are freed as the process exits.
auto& tensors = *new Tensors;
auto& introduced = *new std::set<std::pair<int, Stream>>;  // The streams that Python has seen.

// A forked child has its parent's tensors, and no CUDA.
unsigned forks_at_first_block = 0;
bool has_blocks = false;
bool inherited() { return has_blocks && forks_at_first_block != ProcessHeap::forks; }

// Only this type makes a convolution try a smaller workspace. It adds no member to c10::Error.
[[noreturn]] void throw_out_of_memory(const std::string& message) {
  constexpr std::size_t kRoom = 2048;  // Ten times what a c10::Error takes.
  void* error = abi::__cxa_allocate_exception(kRoom);
  torch.construct_error(error, {__func__, __FILE__, __LINE__}, message);
  abi::__cxa_throw(error, torch.out_of_memory,
                   [](void* thrown) { static_cast<std::exception*>(thrown)->~exception(); });
}

// PyTorch would take a null pointer for a success, so every failure is thrown.
void* allocate(std::size_t size, int device, StreamHandle handle) {
  if (!size) return nullptr;
  const Slot slot = kFirstGpu + device;
  if (slot >= kSlots) throw std::runtime_error("memlease serves a process's first 64 GPUs");
  const auto number = reinterpret_cast<std::uint64_t>(handle);
  const Tensors::Request request{std::min(size, Size{1} << 62), device, handle, tag_of(number)};

  std::unique_lock lock(routes_mutex);
  PythonHeap* heap = this_thread.to(slot);
  if (heap && (!handle || introduced.count({device, request.stream}))) {
    if (const Address address = tensors.allocate(*heap, request)) {
      return reinterpret_cast<void*>(address);
    }
  }
  const Size wanted = tensors.size_to_ask_for(request);
  lock.unlock();

  const Served served = serve_quietly(torch.serve, slot, wanted, number);
  if (served.out_of_memory) throw_out_of_memory("CUDA out of memory. memlease " + served.why);
  if (!served.chunk) throw std::runtime_error("memlease could not allocate: " + served.why);

  lock.lock();
  forks_at_first_block = ProcessHeap::forks;
  has_blocks = true;
  introduced.insert({device, request.stream});
  return reinterpret_cast<void*>(tensors.adopt(*served.heap, served.chunk, request));
}

void release(void* pointer, std::size_t, int, StreamHandle) noexcept {
  const std::lock_guard lock(routes_mutex);
  if (!inherited()) tensors.free(reinterpret_cast<Address>(pointer));
}

void record_stream(void* pointer, StreamHandle handle) {
  const Stream stream = tag_of(reinterpret_cast<std::uint64_t>(handle));
  const std::lock_guard lock(routes_mutex);
  tensors.record_stream(reinterpret_cast<Address>(pointer), handle, stream);
}

void begin_capture(int device, Tensors::PoolId id, Tensors::Filter filter) {
  const std::lock_guard lock(routes_mutex);
  tensors.begin_capture(device, id, std::move(filter));
}

void end_capture(int device, Tensors::PoolId id) {
  const std::lock_guard lock(routes_mutex);
  tensors.end_capture(device, id);
}

void release_pool(int device, Tensors::PoolId id) {
  const std::lock_guard lock(routes_mutex);
  if (!inherited()) tensors.release_pool(device, id);
}

bool is_capturing(int device) {
  const std::lock_guard lock(routes_mutex);
  return tensors.is_capturing(device);
}

// As `read_ledger`, of blocks, requested bytes and allocated bytes.
auto read_usage(std::uint8_t device, bool reset_peaks) {
  const std::lock_guard lock(routes_mutex);
  auto& [blocks, requested, allocated] = tensors.usage[std::min<int>(device, kSlots - 1)];
  for (Gauge* gauge : {&blocks, &requested, &allocated}) {
    if (reset_peaks) gauge->peak = gauge->current;
  }
  return std::tuple(blocks.read(), requested.read(), allocated.read());
}

void empty_cache() { ask_quietly(torch.empty_cache, kFirstGpu); }

// These two replace virtual methods, so the allocator comes first.

void cache_info(void*, std::int8_t device, std::size_t* largest) {
  *largest = ask_quietly(torch.room, kFirstGpu + device);
}

// Between GPUs that cannot address each other, only a peer copy can reach mapped memory.
int copy(void* allocator, void* target, int target_device, const void* source, int source_device,
         std::size_t size, StreamHandle stream, bool peers) {
  if (target_device != source_device) {
    return driver::copy_between_gpus(target, target_device, source, source_device, size, stream);
  }
  return torch.copy(allocator, target, target_device, source, source_device, size, stream, peers);
}

template <class Function>
Address address_of(Function* function) {
  return reinterpret_cast<Address>(function);
}

std::map<std::string, Address> prepare(nb::object serve, nb::object empty, nb::object room,
                                       Address construct_error, Address type, Address plain_copy) {
  torch = {serve.release().ptr(),
           empty.release().ptr(),
           room.release().ptr(),
           reinterpret_cast<decltype(torch.construct_error)>(construct_error),
           reinterpret_cast<std::type_info*>(type),
           reinterpret_cast<decltype(torch.copy)>(plain_copy)};
  return {{"allocate", address_of(allocate)},       {"free", address_of(release)},
          {"empty_cache", address_of(empty_cache)}, {"record_stream", address_of(record_stream)},
          {"end_capture", address_of(end_capture)}, {"begin_capture", address_of(begin_capture)},
          {"cache_info", address_of(cache_info)},   {"release_pool", address_of(release_pool)},
          {"copy", address_of(copy)}};
}

}  // namespace

void drop_fences(const Heap& heap) {
  const std::lock_guard lock(routes_mutex);
  tensors.drop_fences(heap);
}

void bind_torch_hook(nb::module_& module) {
  module.def("prepare_torch", prepare);
  module.def("read_torch_usage", read_usage);
  module.def("torch_is_capturing", is_capturing);
}

}  // namespace memlease

// Hooks the CUDA calls with which PyTorch's allocators allocate and free memory.
//
// PyTorch keeps its own allocators, and only their calls to CUDA are redirected. This file is not
// compiled against PyTorch or CUDA, so it declares the types of CUDA's C interface itself.
#include <nanobind/stl/string.h>

#include <cstdio>
#include <cstring>

#include "driver.hpp"
#include "hooks.hpp"
#include "imports.hpp"
#include "torch_memory.hpp"

namespace memlease {
namespace {

using driver::StreamHandle;
using torch_memory::Use;
using Flags = unsigned long long;

constexpr int kOutOfMemory = 2, kNcclCudaError = 1, kOnDevice = 1;

struct AllocationProperties {
  int type, handle_types, location_type, device;
};

// The original functions, which the hooks forward to.
struct {
  int (*get_device)(int*);
  int (*malloc)(Address*, Size);
  int (*free)(Address);
  int (*malloc_async)(Address*, Size, StreamHandle);
  int (*free_async)(Address, StreamHandle);
  int (*host_alloc)(Address*, Size, unsigned);
  int (*free_host)(Address);
  int (*create)(Address*, Size, const AllocationProperties*, Flags);
  int (*release)(Address);
  int (*map)(Address, Size, Size, Address, Flags);
  int (*unmap)(Address, Size);
  int (*nccl_alloc)(Address*, Size);
  int (*nccl_free)(Address);
  int (*entry_point)(const char*, void**, Flags, void*);
  int (*entry_point_by_version)(const char*, void**, unsigned, Flags, void*);
} cuda;

int (*current_stream)(int device, StreamHandle*);  // From PyTorch's stable C interface.

// Returns whether PyTorch's current stream is being captured. During a capture PyTorch also
// allocates on other streams, and that memory does not belong to the graph.
bool is_capturing(Slot slot) {
  StreamHandle stream = nullptr;
  return current_stream(slot - kFirstGpu, &stream) == 0 && stream && driver::is_capturing(stream);
}

Slot current_slot() {
  int device = 0;
  cuda.get_device(&device);
  return kFirstGpu + device;
}

// Charges for `size` bytes and calls `function`, which returns a status and stores an address or a
// handle in `*out`. Returns that status, or `refused` if the charge fails.
template <class... Rest>
int charged(Slot slot, Use use, int refused, int (*function)(Address*, Size, Rest...), Address* out,
            Size size, Rest... rest) {
  int status = refused;
  torch_memory::charge(slot, size, use, [&] {
    status = function(out, size, rest...);
    return status == 0 ? *out : 0;
  });
  return status;
}

template <class... Rest>
int refunded(int (*function)(Address, Rest...), Address key, Rest... rest) {
  int status = 0;
  torch_memory::refund(key, [&] { status = function(key, rest...); });
  return status;
}

// Prints the reason for a failed allocation, and returns `status`. It is for the calls whose error
// message in PyTorch cannot include the reason.
int print_failure(int status) {
  if (const std::string why = status ? torch_memory::take_last_failure() : ""; !why.empty()) {
    std::fprintf(stderr, "memlease: %s\n", why.c_str());
  }
  return status;
}

// The caching allocator's segments

int allocate_segment(Address* out, Size size) {
  const Slot slot = current_slot();
  const auto region = slot < kSlots ? torch_memory::regions[slot] : torch_memory::Region{};
  if (!region.heap || !size || (region.graphs_only && !is_capturing(slot))) {
    return charged(slot, Use::Segment, kOutOfMemory, cuda.malloc, out, size);
  }
  *out = torch_memory::allocate_in_region(region.heap, slot, size);
  return *out ? 0 : kOutOfMemory;
}

int free_segment(Address address) {
  return torch_memory::free_in_region(address) ? 0 : refunded(cuda.free, address);
}

// Expandable segments, and symmetric memory

int create_handle(Address* out, Size size, const AllocationProperties* properties, Flags flags) {
  if (properties->location_type != kOnDevice) return cuda.create(out, size, properties, flags);
  return charged(kFirstGpu + properties->device, Use::Segment, kOutOfMemory, cuda.create, out, size,
                 properties, flags);
}

int release_handle(Address handle) {
  int status = 0;
  torch_memory::refund_handle(handle, [&] { status = cuda.release(handle); });
  return status;
}

int map_handle(Address address, Size size, Size offset, Address handle, Flags flags) {
  const int status = cuda.map(address, size, offset, handle, flags);
  if (status == 0) torch_memory::note_mapping(address, handle);
  return status;
}

int unmap_handles(Address address, Size size) {
  const int status = cuda.unmap(address, size);
  if (status == 0) torch_memory::refund_mappings(address, size);
  return status;
}

// Replaces a driver function with its hook. PyTorch looks these functions up through the CUDA
// runtime instead of importing them.
int substitute(const char* name, void** function, int status) {
  const auto swap = [&](const char* wanted, auto* ours, auto*& original) {
    if (status != 0 || !*function || std::strcmp(name, wanted) != 0) return;
    original = reinterpret_cast<decltype(ours)>(*function);
    *function = reinterpret_cast<void*>(ours);
  };
  swap("cuMemCreate", create_handle, cuda.create);
  swap("cuMemRelease", release_handle, cuda.release);
  return status;
}

int entry_point(const char* name, void** function, Flags flags, void* result) {
  return substitute(name, function, cuda.entry_point(name, function, flags, result));
}

int entry_point_by_version(const char* name, void** function, unsigned version, Flags flags,
                           void* result) {
  return substitute(name, function,
                    cuda.entry_point_by_version(name, function, version, flags, result));
}

// The cudaMallocAsync back end

int allocate_async(Address* out, Size size, StreamHandle stream) {
  return charged(current_slot(), Use::Tensor, kOutOfMemory, cuda.malloc_async, out, size, stream);
}

int free_async(Address address, StreamHandle stream) {
  return refunded(cuda.free_async, address, stream);
}

// The pool of NCCL's user buffers

int allocate_for_nccl(Address* out, Size size) {
  const Slot slot = current_slot();
  return print_failure(charged(slot, Use::Tensor, kNcclCudaError, cuda.nccl_alloc, out, size));
}

int free_for_nccl(Address address) { return refunded(cuda.nccl_free, address); }

// Pinned host memory

int allocate_pinned(Address* out, Size size, unsigned flags) {
  connect_for_host_tensors();  // PyTorch holds no lock during this call, so Python may run.
  return print_failure(
      charged(kPinned, Use::Segment, kOutOfMemory, cuda.host_alloc, out, size, flags));
}

int free_pinned(Address address) { return refunded(cuda.free_host, address); }

// Installing the hooks. Each free function is redirected before its allocation function, so that no
// free is missed.

bool hook_torch_cuda(const std::string& c10_cuda, const std::string& torch_cuda) {
  cuda.get_device = reinterpret_cast<int (*)(int*)>(resolve_import(c10_cuda, "cudaGetDevice"));
  current_stream = reinterpret_cast<decltype(current_stream)>(
      resolve_import(torch_cuda, "aoti_torch_get_current_cuda_stream"));
  if (!cuda.get_device || !current_stream ||
      !redirect(c10_cuda, "cudaFree", free_segment, cuda.free) ||
      !redirect(c10_cuda, "cudaMalloc", allocate_segment, cuda.malloc)) {
    return false;
  }
  redirect(c10_cuda, "cudaGetDriverEntryPoint", entry_point, cuda.entry_point);
  redirect(c10_cuda, "cudaGetDriverEntryPointByVersion", entry_point_by_version,
           cuda.entry_point_by_version);
  hook_allocator_lock(c10_cuda);
  redirect(c10_cuda, "cudaFreeAsync", free_async, cuda.free_async);
  redirect(c10_cuda, "cudaMallocAsync", allocate_async, cuda.malloc_async);
  redirect(torch_cuda, "ncclMemFree", free_for_nccl, cuda.nccl_free);
  redirect(torch_cuda, "ncclMemAlloc", allocate_for_nccl, cuda.nccl_alloc);
  return true;
}

void hook_torch_pinned(const std::string& torch_cuda) {
  redirect(torch_cuda, "cudaFreeHost", free_pinned, cuda.free_host);
  redirect(torch_cuda, "cudaHostAlloc", allocate_pinned, cuda.host_alloc);
}

}  // namespace

bool charge_for_handles(const std::string& library) {
  return redirect(library, "cuMemUnmap", unmap_handles, cuda.unmap) &&
         redirect(library, "cuMemMap", map_handle, cuda.map) &&
         redirect(library, "cuMemRelease", release_handle, cuda.release) &&
         redirect(library, "cuMemCreate", create_handle, cuda.create);
}

void bind_torch_cuda_hook(nb::module_& module) {
  module.def("hook_torch_cuda", hook_torch_cuda);
  module.def("hook_torch_pinned", hook_torch_pinned);
}

}  // namespace memlease

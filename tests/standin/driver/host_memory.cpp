#include "host_memory.h"

#include <sys/mman.h>
#include <unistd.h>

#include "capture.h"
#include "work.h"

namespace standin {
namespace {

Range whole_pages(Range range) {
  const CUdeviceptr start = range.start - range.start % getpagesize();
  return {start, round_up(range.end() - start, getpagesize())};
}

// Like pinning, this backs every page, and fails on pages that do not allow the access.
bool populate(Range range, bool read_only) {
  const int advice = read_only ? MADV_POPULATE_READ : MADV_POPULATE_WRITE;
  // gVisor accepts any advice for no bytes, so this asks about a page of the stack.
  const Range probe = whole_pages({reinterpret_cast<CUdeviceptr>(&range), 1});
  const bool kernel_can_populate = !madvise(reinterpret_cast<void*>(probe.start), 1, advice);
  if (!kernel_can_populate) return is_mapped_on_host(range);
  const Range pages = whole_pages(range);
  return madvise(reinterpret_cast<void*>(pages.start), pages.size, advice) == 0;
}

void drop_pinned_range(PinnedRange pinned) {
  if (pinned.allocated) munmap(reinterpret_cast<void*>(pinned.range.start), pinned.range.size);
  pinned_ranges.erase(pinned.range.start);
}

PinnedRange pinned_range_from(void* start, CUresult otherwise) {
  return lookup(pinned_ranges, reinterpret_cast<CUdeviceptr>(start), otherwise);
}

}  // namespace

bool is_mapped_on_host(Range range) {
  const Range pages = whole_pages(range);
  return msync(reinterpret_cast<void*>(pages.start), pages.size, MS_ASYNC) == 0;
}

void drop_pinned_ranges(const Context& context) {
  for (auto next = pinned_ranges.begin(); next != pinned_ranges.end();) {
    const PinnedRange& pinned = (next++)->second;
    if (pinned.context == &context) drop_pinned_range(pinned);
  }
}

}  // namespace standin

using namespace standin;

CUresult cuMemHostRegister(void* start, size_t size, unsigned flags) {
  return enter(__func__, Needs::context, [&] {
    const Range range{reinterpret_cast<CUdeviceptr>(start), size};
    const bool read_only = flags & CU_MEMHOSTREGISTER_READ_ONLY;
    require(start != nullptr && size > 0);
    forbid_if_unsafe_for_capture();
    require(!any_overlap(pinned_ranges, range), CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED);
    require(populate(range, read_only));
    pinned_ranges[range.start] = {range, &current_context(), /*allocated=*/false, read_only};
  });
}

CUresult cuMemHostUnregister(void* start) {
  return enter(__func__, Needs::context, [&] {
    const PinnedRange pinned = pinned_range_from(start, CUDA_ERROR_HOST_MEMORY_NOT_REGISTERED);
    require(!pinned.allocated);
    forbid_if_unsafe_for_capture();
    if (has_work_on(pinned.range)) complain("cuMemHostUnregister of %p with a copy queued", start);
    if (!is_mapped_on_host(pinned.range)) complain("cuMemHostUnregister of %p after munmap", start);
    drop_pinned_range(pinned);
  });
}

CUresult cuMemHostAlloc(void** start, size_t size, unsigned) {
  return enter(__func__, Needs::context, [&] {
    store(start, nullptr);
    if (size == 0) return;
    forbid_if_unsafe_for_capture();
    void* pages = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    require(pages != MAP_FAILED, CUDA_ERROR_OUT_OF_MEMORY);

    const Range range{reinterpret_cast<CUdeviceptr>(pages), size};
    pinned_ranges[range.start] = {range, &current_context(), /*allocated=*/true, false};
    *start = pages;
  });
}

CUresult cuMemFreeHost(void* start) {
  return enter(__func__, Needs::context, [&] {
    if (start == nullptr) return;
    const PinnedRange pinned = pinned_range_from(start, CUDA_ERROR_INVALID_VALUE);
    require(pinned.allocated);
    forbid_if_unsafe_for_capture();
    finish_all(*pinned.context);
    drop_pinned_range(pinned);
  });
}

// Copies and memsets. Each call returns as early as CUDA allows:
//
//                          synchronous form             asynchronous form
//   device to device       queued                       queued
//   memset                 queued                       queued
//   pageable to device     waits, then staged, queued   staged, queued
//   to pageable            complete                     complete
//   to or from pinned      complete                     queued
//
// Addresses are checked at the call, and again when the work runs.
#include <algorithm>
#include <cstring>

#include "host_memory.h"
#include "streams.h"

namespace standin {
namespace {

enum class Place { device, pinned, pageable };
enum class Form { synchronous, asynchronous };

// The source or destination of a copy.
struct End {
  Place place;
  Range range;
  std::optional<CUdevice> accessor = std::nullopt;  // see accessor_of, unless given

  uint8_t* host() const { return reinterpret_cast<uint8_t*>(range.start); }
};

End on_device(CUdeviceptr start, size_t size) { return {Place::device, {start, size}}; }

End on_host(const void* start, size_t size) {
  const Range range{reinterpret_cast<CUdeviceptr>(start), size};
  if (size == 0) return {Place::pageable, range};
  require(!any_overlap(reservations, range) && is_mapped_on_host(range));
  if (!any_overlap(pinned_ranges, range)) return {Place::pageable, range};

  const PinnedRange* pinned = find_at(pinned_ranges, range.start);
  require(pinned && pinned->range.contains(range));
  return {Place::pinned, range};
}

End anywhere(CUdeviceptr start, size_t size) {
  if (find_at(reservations, start)) return on_device(start, size);
  return on_host(reinterpret_cast<void*>(start), size);
}

End on_peer(CUdeviceptr start, size_t size, CUcontext context) {
  return {Place::device, {start, size}, context_of(context).device};
}

// The driver copies legacy memory between any two devices, through the host if it must.
CUdevice accessor_of(const End& end, const Stream& stream) {
  const Mapping* mapping = find_at(mappings, end.range.start);
  return (mapping && mapping->context ? mapping->context : stream.context)->device;
}

void check_end(const End& end, CUmemAccess_flags wanted) {
  if (end.place == Place::device) check_access(end.range, *end.accessor, wanted);
  if (end.place == Place::pinned && wanted == CU_MEM_ACCESS_FLAGS_PROT_READWRITE) {
    require(!find_at(pinned_ranges, end.range.start)->read_only);
  }
}

void copy_between_devices(const End& to, const End& from) {
  std::vector<uint8_t> chunk(std::min(to.range.size, granularity));
  for (size_t done = 0; done < to.range.size; done += chunk.size()) {
    const size_t size = std::min(chunk.size(), to.range.size - done);
    read_device({from.range.start + done, size}, *from.accessor, chunk.data());
    write_device({to.range.start + done, size}, *to.accessor, chunk.data());
  }
}

void run_copy(const End& to, const End& from) {
  for (const End& end : {to, from}) {
    if (end.place != Place::pinned || is_mapped_on_host(end.range)) continue;
    complain("pinned memory at %#llx was unmapped with a copy queued", end.range.start);
    raise_sticky(CUDA_ERROR_ILLEGAL_ADDRESS);
  }

  if (to.place == Place::device && from.place == Place::device) {
    copy_between_devices(to, from);
  } else if (to.place == Place::device) {
    write_device(to.range, *to.accessor, from.host());
  } else if (from.place == Place::device) {
    read_device(from.range, *from.accessor, to.host());
  } else {
    memmove(to.host(), from.host(), to.range.size);
  }
}

// Takes the bytes now, so that the caller may reuse its memory at once.
Work staged_upload(const End& to, const End& from) {
  std::vector<uint8_t> staged(from.host(), from.host() + from.range.size);
  auto action = [to, staged = std::move(staged)] {
    write_device(to.range, *to.accessor, staged.data());
  };
  return {std::move(action), {to.range}, {}};
}

void copy(End to, End from, CUstream handle, Form form) {
  Stream& stream = stream_of(handle);
  if (to.range.size == 0) return;
  if (!to.accessor) to.accessor = accessor_of(to, stream);
  if (!from.accessor) from.accessor = accessor_of(from, stream);
  check_end(from, CU_MEM_ACCESS_FLAGS_PROT_READ);
  check_end(to, CU_MEM_ACCESS_FLAGS_PROT_READWRITE);

  const bool to_device = to.place == Place::device;
  const bool from_device = from.place == Place::device;
  if (to_device && from_device && to.range.overlaps(from.range)) {
    complain("a copy from %#llx to %#llx overlaps itself", from.range.start, to.range.start);
  }
  if (to_device && from.place == Place::pageable) {
    if (form == Form::synchronous) synchronize(stream);
    submit(stream, staged_upload(to, from));
    return;
  }

  const Ticket ticket = submit(stream, {[=] { run_copy(to, from); }, {to.range, from.range}, {}});
  const bool pageable = to.place == Place::pageable || from.place == Place::pageable;
  if (pageable || (form == Form::synchronous && !(to_device && from_device))) finish({ticket});
}

void fill(Range range, uint8_t value, CUstream handle) {
  Stream& stream = stream_of(handle);
  if (range.size == 0) return;
  const CUdevice device = stream.context->device;
  check_access(range, device, CU_MEM_ACCESS_FLAGS_PROT_READWRITE);
  submit(stream, {[=] { fill_device(range, device, value); }, {range}, {}});
}

}  // namespace
}  // namespace standin

using namespace standin;

CUresult cuMemcpy(CUdeviceptr to, CUdeviceptr from, size_t size) {
  return enter(__func__, Needs::context, [&] {
    copy(anywhere(to, size), anywhere(from, size), CU_STREAM_LEGACY, Form::synchronous);
  });
}

CUresult cuMemcpyAsync(CUdeviceptr to, CUdeviceptr from, size_t size, CUstream stream) {
  return enter(__func__, Needs::context, [&] {
    copy(anywhere(to, size), anywhere(from, size), stream, Form::asynchronous);
  });
}

CUresult cuMemcpyHtoD(CUdeviceptr to, const void* from, size_t size) {
  return enter(__func__, Needs::context, [&] {
    copy(on_device(to, size), on_host(from, size), CU_STREAM_LEGACY, Form::synchronous);
  });
}

CUresult cuMemcpyHtoDAsync(CUdeviceptr to, const void* from, size_t size, CUstream stream) {
  return enter(__func__, Needs::context, [&] {
    copy(on_device(to, size), on_host(from, size), stream, Form::asynchronous);
  });
}

CUresult cuMemcpyDtoH(void* to, CUdeviceptr from, size_t size) {
  return enter(__func__, Needs::context, [&] {
    copy(on_host(to, size), on_device(from, size), CU_STREAM_LEGACY, Form::synchronous);
  });
}

CUresult cuMemcpyDtoHAsync(void* to, CUdeviceptr from, size_t size, CUstream stream) {
  return enter(__func__, Needs::context, [&] {
    copy(on_host(to, size), on_device(from, size), stream, Form::asynchronous);
  });
}

CUresult cuMemcpyDtoD(CUdeviceptr to, CUdeviceptr from, size_t size) {
  return enter(__func__, Needs::context, [&] {
    copy(on_device(to, size), on_device(from, size), CU_STREAM_LEGACY, Form::synchronous);
  });
}

CUresult cuMemcpyDtoDAsync(CUdeviceptr to, CUdeviceptr from, size_t size, CUstream stream) {
  return enter(__func__, Needs::context, [&] {
    copy(on_device(to, size), on_device(from, size), stream, Form::asynchronous);
  });
}

CUresult cuMemcpyPeerAsync(CUdeviceptr to, CUcontext to_context, CUdeviceptr from,
                           CUcontext from_context, size_t size, CUstream stream) {
  return enter(__func__, Needs::context, [&] {
    const End source = on_peer(from, size, from_context);
    copy(on_peer(to, size, to_context), source, stream, Form::asynchronous);
  });
}

CUresult cuMemsetD8(CUdeviceptr start, unsigned char value, size_t size) {
  return enter(__func__, Needs::context, [&] { fill({start, size}, value, CU_STREAM_LEGACY); });
}

CUresult cuMemsetD8Async(CUdeviceptr start, unsigned char value, size_t size, CUstream stream) {
  return enter(__func__, Needs::context, [&] { fill({start, size}, value, stream); });
}

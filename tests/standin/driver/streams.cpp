#include "streams.h"

#include "capture.h"
#include "machine.h"

namespace standin {
namespace {

// What a context's default streams need.
struct Defaults {
  std::map<uint64_t, CUstream> handles;  // by thread number, with 0 for the legacy stream
  Ticket legacy_last = 0;
  // The last work of each blocking stream that the legacy stream has yet to wait for.
  std::map<CUstream, Ticket> blocking_last;
};

auto& context_defaults = *new std::map<const Context*, Defaults>;

uint64_t thread_number() {
  static uint64_t last = 0;
  thread_local const uint64_t number = ++last;
  return number;
}

CUstream create_stream(Stream::Kind kind) {
  const auto handle = new_handle<CUstream>();
  streams.emplace(handle, Stream{handle, &current_context(), kind});
  return handle;
}

Stream& default_stream(uint64_t owner, Stream::Kind kind) {
  CUstream& handle = context_defaults[&current_context()].handles[owner];
  if (!handle) handle = create_stream(kind);
  return streams.at(handle);
}

// What has to finish before this stream is idle.
std::vector<Ticket> outstanding(const Stream& stream) {
  std::vector<Ticket> tickets{stream.last};
  if (stream.kind != Stream::Kind::legacy) return tickets;
  for (const auto& [other, last] : context_defaults[stream.context].blocking_last) {
    tickets.push_back(last);
  }
  return tickets;
}

}  // namespace

Stream& stream_of(CUstream handle) {
  if (!handle || handle == CU_STREAM_LEGACY) return default_stream(0, Stream::Kind::legacy);
  if (handle == CU_STREAM_PER_THREAD) {
    return default_stream(thread_number(), Stream::Kind::blocking);
  }
  // A real driver would dereference the invalid handle as a pointer.
  if (!streams.count(handle)) complain("stream %p is used, and does not exist", handle);
  return lookup(streams, handle, CUDA_ERROR_INVALID_HANDLE);
}

Ticket submit(Stream& stream, Work work) {
  forbid_implicit_capture(stream);
  if (stream.capture) {
    require(!stream.capture->invalidated, CUDA_ERROR_STREAM_CAPTURE_INVALIDATED);
    return 0;
  }

  Defaults& defaults = context_defaults[stream.context];
  for (Ticket ticket : outstanding(stream)) work.after.push_back(ticket);
  if (stream.kind == Stream::Kind::blocking) work.after.push_back(defaults.legacy_last);
  stream.last = add_work(*stream.context, std::move(work));

  if (stream.kind == Stream::Kind::blocking) defaults.blocking_last[stream.handle] = stream.last;
  if (stream.kind == Stream::Kind::legacy) {
    defaults.legacy_last = stream.last;
    defaults.blocking_last.clear();
  }
  return stream.last;
}

void synchronize(Stream& stream) {
  forbid_waiting_for_capture(stream);
  finish(outstanding(stream));
}

void destroy_streams(const Context& context) {
  context_defaults.erase(&context);
  for (auto next = streams.begin(); next != streams.end();) {
    next = next->second.context == &context ? streams.erase(next) : std::next(next);
  }
}

}  // namespace standin

using namespace standin;

CUresult cuStreamCreate(CUstream* handle, unsigned flags) {
  return enter(__func__, Needs::context, [&] {
    require(handle != nullptr && flags <= CU_STREAM_NON_BLOCKING);
    *handle = create_stream(flags ? Stream::Kind::non_blocking : Stream::Kind::blocking);
  });
}

// The stream's work stays queued.
CUresult cuStreamDestroy(CUstream handle) {
  return enter(__func__, Needs::health, [&] {
    lookup(streams, handle, CUDA_ERROR_INVALID_HANDLE);
    streams.erase(handle);
  });
}

CUresult cuStreamGetFlags(CUstream handle, unsigned* flags) {
  return enter(__func__, Needs::health, [&] {
    const bool non_blocking = stream_of(handle).kind == Stream::Kind::non_blocking;
    store(flags, non_blocking ? CU_STREAM_NON_BLOCKING : CU_STREAM_DEFAULT);
  });
}

CUresult cuStreamSynchronize(CUstream handle) {
  return enter(__func__, Needs::health, [&] { synchronize(stream_of(handle)); });
}

CUresult cuStreamQuery(CUstream handle) {
  return enter(__func__, Needs::health, [&] {
    Stream& stream = stream_of(handle);
    forbid_waiting_for_capture(stream);
    for (Ticket ticket : outstanding(stream)) require(is_finished(ticket), CUDA_ERROR_NOT_READY);
  });
}

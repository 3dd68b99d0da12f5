// Events, and the waits that order one stream after another.
#include "capture.h"
#include "streams.h"

namespace standin {
namespace {

struct Event {
  Context* context;
  Ticket record = 0;
  CUstream captured_in = nullptr;
};

auto& events = *new std::map<CUevent, Event>;

Event& event_of(CUevent handle) { return lookup(events, handle, CUDA_ERROR_INVALID_HANDLE); }

// Returns the event's record, which the host is about to wait for or query.
Ticket awaited_record(CUevent handle) {
  const Event& event = event_of(handle);
  if (event.captured_in) {
    const auto found = streams.find(event.captured_in);
    if (found != streams.end() && found->second.capture) found->second.capture->invalidated = true;
    throw CUDA_ERROR_CAPTURED_EVENT;
  }
  forbid_if_unsafe_for_capture();
  return event.record;
}

}  // namespace
}  // namespace standin

using namespace standin;

CUresult cuEventCreate(CUevent* handle, unsigned flags) {
  return enter(__func__, Needs::context, [&] {
    require(!(flags & CU_EVENT_INTERPROCESS), CUDA_ERROR_NOT_SUPPORTED);
    store(handle, new_handle<CUevent>());
    events[*handle] = {&current_context()};
  });
}

CUresult cuEventDestroy(CUevent handle) {
  return enter(__func__, Needs::health, [&] {
    event_of(handle);
    events.erase(handle);
  });
}

CUresult cuEventRecord(CUevent handle, CUstream stream_handle) {
  return enter(__func__, Needs::health, [&] {
    Event& event = event_of(handle);
    Stream& stream = stream_of(stream_handle);
    require(event.context == stream.context, CUDA_ERROR_INVALID_HANDLE);
    event.record = submit(stream, Work{});
    event.captured_in = stream.capture ? stream.handle : nullptr;
  });
}

CUresult cuEventQuery(CUevent handle) {
  return enter(__func__, Needs::health, [&] {
    require(is_finished(awaited_record(handle)), CUDA_ERROR_NOT_READY);
  });
}

CUresult cuEventSynchronize(CUevent handle) {
  return enter(__func__, Needs::health, [&] { finish({awaited_record(handle)}); });
}

CUresult cuStreamWaitEvent(CUstream stream_handle, CUevent handle, unsigned flags) {
  return enter(__func__, Needs::health, [&] {
    const Event& event = event_of(handle);
    Stream& stream = stream_of(stream_handle);
    require(flags == CU_EVENT_WAIT_DEFAULT);
    // A real driver would draw this stream into the other's capture.
    require(!event.captured_in || event.captured_in == stream.handle, CUDA_ERROR_NOT_SUPPORTED);

    Work wait;
    wait.after = {event.record};
    submit(stream, std::move(wait));
  });
}

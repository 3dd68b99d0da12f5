// Enough of graph capture to show what would break one. The graphs are empty.
#include "capture.h"

#include <set>
#include <utility>

namespace standin {
namespace {

thread_local CUstreamCaptureMode thread_mode = CU_STREAM_CAPTURE_MODE_GLOBAL;

auto& capturing_streams = *new std::set<CUstream>;
auto& graphs = *new std::set<CUgraph>;

template <class Predicate>
std::vector<Stream*> captures_where(Predicate matches) {
  std::vector<Stream*> found;
  for (CUstream handle : capturing_streams) {
    const auto entry = streams.find(handle);
    if (entry != streams.end() && matches(entry->second)) found.push_back(&entry->second);
  }
  return found;
}

void invalidate(const std::vector<Stream*>& offended, CUresult error) {
  for (Stream* stream : offended) stream->capture->invalidated = true;
  require(offended.empty(), error);
}

std::vector<Stream*> captures_implied_by(const Stream& stream) {
  return captures_where([&](const Stream& other) {
    return stream.kind == Stream::Kind::legacy && other.kind == Stream::Kind::blocking &&
           other.context == stream.context;
  });
}

bool restricts_this_thread(const Stream& stream) {
  const Capture& capture = *stream.capture;
  if (thread_mode == CU_STREAM_CAPTURE_MODE_RELAXED) return false;
  if (capture.mode == CU_STREAM_CAPTURE_MODE_RELAXED) return false;
  if (capture.thread == std::this_thread::get_id()) return true;
  return capture.mode == CU_STREAM_CAPTURE_MODE_GLOBAL && thread_mode == capture.mode;
}

}  // namespace

void forbid_during_any_capture(const Context& context) {
  const auto in_context = [&](const Stream& other) { return other.context == &context; };
  invalidate(captures_where(in_context), CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
}

void forbid_implicit_capture(const Stream& stream) {
  invalidate(captures_implied_by(stream), CUDA_ERROR_STREAM_CAPTURE_IMPLICIT);
}

void forbid_if_unsafe_for_capture() {
  invalidate(captures_where(restricts_this_thread), CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
}

void forbid_waiting_for_capture(const Stream& stream) {
  const auto itself = [&](const Stream& other) { return &other == &stream; };
  invalidate(captures_where(itself), CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
  forbid_implicit_capture(stream);
  forbid_if_unsafe_for_capture();
}

}  // namespace standin

using namespace standin;

CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode* mode) {
  return enter(__func__, Needs::init, [&] {
    require(mode != nullptr && *mode <= CU_STREAM_CAPTURE_MODE_RELAXED);
    std::swap(*mode, thread_mode);
  });
}

CUresult cuStreamBeginCapture(CUstream handle, CUstreamCaptureMode mode) {
  return enter(__func__, Needs::health, [&] {
    Stream& stream = stream_of(handle);
    require(stream.kind != Stream::Kind::legacy, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
    require(!stream.capture, CUDA_ERROR_ILLEGAL_STATE);
    stream.capture = Capture{mode, std::this_thread::get_id()};
    capturing_streams.insert(stream.handle);
  });
}

CUresult cuStreamEndCapture(CUstream handle, CUgraph* graph) {
  return enter(__func__, Needs::health, [&] {
    Stream& stream = stream_of(handle);
    store(graph, nullptr);
    require(stream.capture.has_value(), CUDA_ERROR_ILLEGAL_STATE);
    const Capture capture = *std::exchange(stream.capture, std::nullopt);
    capturing_streams.erase(stream.handle);

    const bool any_thread = capture.mode == CU_STREAM_CAPTURE_MODE_RELAXED;
    require(any_thread || capture.thread == std::this_thread::get_id(),
            CUDA_ERROR_STREAM_CAPTURE_WRONG_THREAD);
    require(!capture.invalidated, CUDA_ERROR_STREAM_CAPTURE_INVALIDATED);
    *graph = new_handle<CUgraph>();
    graphs.insert(*graph);
  });
}

CUresult cuStreamIsCapturing(CUstream handle, CUstreamCaptureStatus* status) {
  return enter(__func__, Needs::health, [&] {
    const Stream& stream = stream_of(handle);
    require(captures_implied_by(stream).empty(), CUDA_ERROR_STREAM_CAPTURE_IMPLICIT);
    if (!stream.capture) return store(status, CU_STREAM_CAPTURE_STATUS_NONE);
    if (stream.capture->invalidated) return store(status, CU_STREAM_CAPTURE_STATUS_INVALIDATED);
    store(status, CU_STREAM_CAPTURE_STATUS_ACTIVE);
  });
}

CUresult cuGraphDestroy(CUgraph graph) {
  return enter(__func__, Needs::health, [&] { require(graphs.erase(graph) == 1); });
}

// Streams, which decide what each piece of work is ordered after.
#pragma once

#include <optional>
#include <thread>

#include "work.h"

namespace standin {

struct Capture {
  CUstreamCaptureMode mode;
  std::thread::id thread;
  bool invalidated = false;
};

struct Stream {
  enum class Kind { legacy, blocking, non_blocking };

  CUstream handle;
  Context* context;
  Kind kind;
  Ticket last = 0;
  std::optional<Capture> capture = std::nullopt;
};

inline auto& streams = *new std::map<CUstream, Stream>;

// Understands the handles of the default streams too.
Stream& stream_of(CUstream handle);

// Work submitted to a capturing stream is dropped, since no graph is ever launched.
Ticket submit(Stream& stream, Work work);

void synchronize(Stream& stream);

void destroy_streams(const Context& context);

}  // namespace standin

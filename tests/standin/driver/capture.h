// Checks for the calls that graph capture forbids. A check that fails throws, and invalidates the
// captures that the call conflicts with.
#pragma once

#include "streams.h"

namespace standin {

// For a wait on the whole context, whatever the thread and its mode.
void forbid_during_any_capture(const Context& context);

// For work on the legacy stream, which would have to wait for a capturing blocking stream.
void forbid_implicit_capture(const Stream& stream);

// For the calls that CUDA terms potentially unsafe, subject to the calling thread's mode.
void forbid_if_unsafe_for_capture();

// For a query or synchronisation of one stream.
void forbid_waiting_for_capture(const Stream& stream);

}  // namespace standin

// The few calls of the CUDA driver that the hooks make, mostly without the GIL. Each works from
// any thread. All others are in memlease/drivers/cuda.py.
#pragma once

#include <cstddef>

namespace memlease::driver {

using Event = void*;
using StreamHandle = void*;

bool is_capturing(StreamHandle stream);

// Null if the driver refuses.
Event record_event(int device, StreamHandle stream);
bool has_happened(int device, Event event);
void destroy_event(int device, Event event);

// Gives the driver's status.
int copy_between_gpus(void* target, int target_device, const void* source, int source_device,
                      std::size_t size, StreamHandle stream);

}  // namespace memlease::driver

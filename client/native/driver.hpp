// The few CUDA driver calls that the hooks make, mostly without the GIL. Any thread may call them.
// All other driver calls are in common/memlease_common/drivers/cuda.py.
#pragma once

#include <vector>

#include "chunk.hpp"

namespace memlease::driver {

using StreamHandle = void*;

bool is_capturing(StreamHandle stream);
// Returns whether the address is in GPU memory. Managed memory, which the driver pages, is not.
bool is_on_device(Address address);
void synchronize(int device);

// Reserves device addresses and returns the first, or zero if the driver refuses.
Address reserve(int device, Size size, Size alignment);
// Maps the segment `fd`, and lets `device` and its peers access it. Returns the driver's status.
int map(int device, const std::vector<int>& peers, Address address, Size size, int fd);

}  // namespace memlease::driver

// The few calls of the CUDA driver that the hooks make, mostly without the GIL. Each works from
// any thread. All others are in memlease_common/drivers/cuda.py.
#pragma once

#include <vector>

#include "chunk.hpp"

namespace memlease::driver {

using StreamHandle = void*;

bool is_capturing(StreamHandle stream);
// False for host memory, and for managed memory, which the driver pages.
bool is_on_device(Address address);
void synchronize(int device);

// Zero if the driver refuses.
Address reserve(int device, Size size, Size alignment);
// Maps a segment for its own GPU and for its peers. Gives the driver's status.
int map(int device, const std::vector<int>& peers, Address address, Size size, int fd);

}  // namespace memlease::driver

// A card is a GPU of the machine. A device is a card's ordinal in this process.
#pragma once

#include "entry.h"

namespace standin {

// Applies CUDA_VISIBLE_DEVICES.
void discover_devices();

// Both throw INVALID_DEVICE for what this process cannot see.
int card_of(CUdevice device);
CUdevice device_of(int card);

bool are_peers(CUdevice device, CUdevice other);

}  // namespace standin

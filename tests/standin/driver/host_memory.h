// Page-locked host memory.
#pragma once

#include "address_space.h"

namespace standin {

struct PinnedRange {
  Range range;
  Context* context;
  bool allocated;  // by the driver, rather than registered with it
  bool read_only;
};

inline auto& pinned_ranges = *new std::map<CUdeviceptr, PinnedRange>;

// Whether the process has pages at all of these addresses.
bool is_mapped_on_host(Range range);

void drop_pinned_ranges(const Context& context);

}  // namespace standin

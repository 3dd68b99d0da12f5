// What this process has of each device, and the log that the profiler reads.
#pragma once

#include <algorithm>
#include <cstdint>
#include <mutex>
#include <tuple>
#include <vector>

#include "chunk.hpp"

namespace memlease {

// Guards the GPUs' heaps and ledgers, and the log. With one lock, a fork has only one to take.
inline std::mutex heaps_mutex;
// The GIL guards the host's heaps, until PyTorch's hook lets threads without it use them.
inline bool host_heaps_need_lock = false;

// A device as the native code knows it: a kind of host memory, or a GPU by its ordinal.
using Slot = int;
inline constexpr Slot kCpu = 0, kPinned = 1, kShared = 2, kFirstGpu = 3, kSlots = kFirstGpu + 64;

struct Gauge {
  std::int64_t current = 0, peak = 0, added = 0;  // The last is the sum of its rises.

  void move(std::int64_t by) {
    current += by;
    if (by < 0) return;
    added += by;
    peak = std::max(peak, current);
  }
  std::tuple<std::int64_t, std::int64_t, std::int64_t> read() const {
    return {current, peak, added};
  }
};

struct Usage {
  Gauge live_bytes, backed_bytes;
};

inline Usage usage_by_slot[kSlots];

struct Log {
  enum Kind { Allocated, Reused, Freed, Backed, Unbacked };
  struct Entry {
    Kind kind;
    Slot slot;
    Address address;
    Size requested, actual;
    std::int64_t nanoseconds;
    int scope;
  };

  void add(Kind kind, Slot slot, Address address, Size requested, Size actual) noexcept;

  bool open = false;  // It changes under both the mutex and the GIL.
  Size room = 0;  // In entries. Those beyond it are only counted.
  Size dropped = 0;
  std::vector<Entry> entries;
  static inline thread_local int scope = 0;
};

inline Log allocation_log;

}  // namespace memlease

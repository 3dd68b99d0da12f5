// This process's usage counters for each device, and the allocation log that the profiler reads.
#pragma once

#include <algorithm>
#include <cstdint>
#include <mutex>
#include <tuple>
#include <vector>

#include "chunk.hpp"

namespace memlease {

// Guards the GPU heaps, the usage counters and the log. They share one mutex so that the fork
// handler has only one to lock.
inline std::mutex heaps_mutex;
// False while the GIL is enough to guard the host heaps. PyTorch's host hook sets it, because
// threads without the GIL then use those heaps too.
inline bool host_heaps_need_lock = false;

// A slot is the native code's index for a device: a kind of host memory, or kFirstGpu plus a GPU's
// ordinal.
using Slot = int;
inline constexpr Slot kCpu = 0, kPinned = 1, kShared = 2, kFirstGpu = 3, kSlots = kFirstGpu + 64;

struct Gauge {
  std::int64_t current = 0, peak = 0, added = 0;  // `added` is the sum of all increases.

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

  bool open = false;  // Changed only while both `heaps_mutex` and the GIL are held.
  Size capacity = 0;  // The most entries to keep. Further events are only counted in `dropped`.
  Size dropped = 0;
  std::vector<Entry> entries;
  static inline thread_local int scope = 0;
};

inline Log allocation_log;

}  // namespace memlease

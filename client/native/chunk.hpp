// A chunk is a contiguous range of a heap's addresses that are all in the same state. heap.hpp has
// a diagram of the states.
#pragma once

#include <cstdint>

namespace memlease {

using Address = std::uint64_t;
using Size = std::uint64_t;
using Stream = std::uint64_t;

// The stream tag of memory with no pending work, which any stream may reuse. Host memory has this
// tag, except for a pinned block that a GPU may still be copying.
inline constexpr Stream kIdle = 0;
// Other tags below kPerThread are CUDA stream handles. The tags from kPerThread up are special.
inline constexpr Stream kPerThread = Stream{1} << 63;  // Add a thread's id for its default stream.
inline constexpr Stream kMany = ~Stream{0};            // Any stream may have pending work.

enum class State : std::uint8_t { Unbacked, Busy, Free, Live };

struct Chunk {
  Address address;
  Size size;
  State state;
  // With SeparateSegments, marks the start of a segment. The chunk never merges with `prev`.
  bool starts_segment = false;
  Stream stream = kIdle;
  std::uint64_t freed_at = 0;
  Size requested = 0;
  void* owner = nullptr;  // An opaque pointer that the caller may set while the chunk is live.
  Chunk* prev = nullptr;
  Chunk* next = nullptr;
  Chunk* children[2] = {};  // The left and right children in the free index.
  Chunk** link = nullptr;   // The pointer in the free index that points to this chunk.

  Address end() const { return address + size; }
};

// `unit` must be a power of two.
inline Size round_down(Size size, Size unit) { return size & ~(unit - 1); }
inline Size round_up(Size size, Size unit) { return round_down(size + unit - 1, unit); }
inline bool is_power_of_two(Size unit) { return unit != 0 && (unit & (unit - 1)) == 0; }

}  // namespace memlease

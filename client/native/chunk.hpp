// A run of a heap's addresses that are all in one state. heap.hpp draws the states.
#pragma once

#include <cstdint>

namespace memlease {

using Address = std::uint64_t;
using Size = std::uint64_t;
using Stream = std::uint64_t;

// Marks memory with no work pending, which any stream may have. All host memory is so.
inline constexpr Stream kIdle = 0;
// The numbers below this are the handles of streams. Those from here on are not:
inline constexpr Stream kPerThread = Stream{1} << 63;  // Plus a thread's id: its default stream.
inline constexpr Stream kMany = ~Stream{0};            // Any stream may have work on it.

enum class State : std::uint8_t { Unbacked, Busy, Free, Live };

struct Chunk {
  Address address;
  Size size;
  State state;
  bool starts_island = false;
  Stream stream = kIdle;
  std::uint64_t freed_at = 0;
  Size requested = 0;
  void* owner = nullptr;  // For the caller, while it is live.
  Chunk* prev = nullptr;
  Chunk* next = nullptr;
  Chunk* children[2] = {};  // In the free index: those before it, and those after,
  Chunk** link = nullptr;   // and what points to it.

  Address end() const { return address + size; }
};

// Units are powers of two.
inline Size round_down(Size size, Size unit) { return size & ~(unit - 1); }
inline Size round_up(Size size, Size unit) { return round_down(size + unit - 1, unit); }
inline bool is_power_of_two(Size unit) { return unit != 0 && (unit & (unit - 1)) == 0; }

}  // namespace memlease

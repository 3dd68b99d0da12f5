// The blocks that PyTorch has, by address, and the two things that delay their reuse.
//
// A block that `record_stream` has named other streams for is freed behind a fence: under a number
// that is no stream's, until an event on each of those streams has happened.
//
// A graph replays on the addresses that it was captured with. So what is allocated during a capture
// comes from a pool, which keeps its pieces of the heap for as long as a graph uses it. To divide
// them, a pool has a heap of its own.
//
// The caller provides the lock. Nothing here calls Python.
#pragma once

#include <deque>
#include <functional>
#include <memory>

#include "address_map.hpp"
#include "driver.hpp"
#include "heap.hpp"

namespace memlease {

class Tensors {
 public:
  using PoolId = std::pair<unsigned long long, unsigned long long>;
  using Filter = std::function<bool(driver::StreamHandle)>;

  struct Request {
    Size size;
    int device;
    driver::StreamHandle handle;
    Stream stream;
  };

  // Zero if the heap has no room. Then get a block of `size_to_ask_for`, and `adopt` it.
  Address allocate(Heap& heap, const Request& request);
  Size size_to_ask_for(const Request& request);
  Address adopt(Heap& heap, Chunk* chunk, const Request& request);

  // Both ignore an address that is not a block's.
  void free(Address address);
  void record_stream(Address address, driver::StreamHandle handle, Stream stream);

  // Until `end_capture`, the pool serves the streams that `filter` accepts. Each beginning is a use
  // of the pool, which `release_pool` ends.
  void begin_capture(int device, PoolId id, Filter filter);
  void end_capture(int device, PoolId id);
  void release_pool(int device, PoolId id);
  bool is_capturing(int device) const;

  void drop_fences(const Heap& heap);

  // PyTorch's own share of a device, as its statistics count it.
  struct Usage {
    Gauge blocks, requested_bytes, allocated_bytes;
  };
  Usage usage[kSlots];

 private:
  // What a pool has of one heap.
  struct Arena {
    explicit Arena(Heap& parent);
    Heap& parent;
    std::atomic<std::int64_t> live_bytes{0};
    Heap heap;
    std::map<Address, Chunk*> pieces;
    std::vector<Chunk*> shelved;  // Freed after other streams used them, so never reused.
    bool released = false;
  };
  struct Pool {
    int uses = 0;
    std::map<Heap*, std::shared_ptr<Arena>> arenas;
  };
  struct Capture {
    int device;
    PoolId id;
    Filter filter;
  };
  struct Block {
    Heap* heap;
    Chunk* chunk;
    Request request;
    std::shared_ptr<Arena> arena;
    std::vector<driver::StreamHandle> users;  // Beside the stream that it was allocated on.
  };
  struct Fence {
    Heap* heap;
    Stream number;
    int device;
    std::vector<driver::Event> events;
  };

  std::shared_ptr<Arena> arena_for(Heap& heap, const Request& request);
  Pool* pool_for(const Request& request);
  Address note(Heap& heap, Chunk* chunk, const Request& request, std::shared_ptr<Arena> arena);
  void count(const Request& request, int sign);
  static void give_back_idle_pieces(Arena& arena);
  Stream raise_fence(Block& block);
  bool try_to_lower(Fence& fence);

  AddressMap<Block> blocks_;
  std::map<std::pair<int, PoolId>, Pool> pools_;
  std::vector<Capture> captures_;
  std::deque<Fence> fences_;
  Stream next_fence_ = kFirstFence;
};

}  // namespace memlease

// The books of one heap: best fit with coalescing, over addresses that it never touches.
//
// Every reserved byte is in exactly one chunk. A range's chunks are linked in address order:
//
//             claim()          commit()         allocate()
//   Unbacked --------> Busy  ----------> Free  ----------> Live
//            <--------       <----------       <----------
//             forget()        take_idle()         free()
//
// Busy chunks belong to a caller that is mapping or unmapping them. That is how the heap grows
// and shrinks with no lock held while the daemon or the driver is called.
//
// A free chunk carries the stream that last used it, and is handed out only on that stream
// until settle() says that its work is done. To the heap a stream is only a number.
//
// heap.cpp has the blocks and the chunks, and heap_backing.cpp the memory behind them.
#pragma once

#include <atomic>
#include <cstdint>
#include <map>
#include <optional>
#include <vector>

#include "free_index.hpp"
#include "usage.hpp"

namespace memlease {

struct Range {
  Address address;
  Size size;
};

// Backed addresses, and the hold under which the daemon granted them.
struct Segment {
  Address address;
  Size size;
  std::int64_t hold;
};

// What the backing allows.
enum class Backing {
  Pages,     // Any whole pages can be given back.
  Segments,  // Segments go back whole. A block may span several.
  Islands,   // Segments go back whole. A block lies within one.
};

// MXNet's size classes. memlease_common/policy.py explains them.
struct Rounding {
  Size page = 0;  // Zero for none.
  Size large = 1;
  bool doubles = false;  // Up to `large`, sizes are powers of two.

  Size apply(Size size) const;
};

class Heap {
 public:
  // `live_counter` follows the requested bytes of live blocks. Several heaps may share one.
  // A heap with no `slot` is in no ledger.
  Heap(Backing backing, Size alignment, Size granule, std::atomic<std::int64_t>* live_counter,
       std::optional<Slot> slot = std::nullopt, Rounding rounding = {});
  ~Heap();
  Heap(const Heap&) = delete;
  Heap& operator=(const Heap&) = delete;

  // Null if nothing fits. The size is above zero and below 2^63.
  Chunk* allocate(Size size, Stream stream);
  void free(Chunk* chunk, Stream stream) noexcept;
  // Changes a block's size where it lies, if there is room. For memory that has no stream.
  bool resize(Chunk* chunk, Size size);
  // Counts a block as `size` bytes of the same footprint, or with zero as freed, leaving it in place.
  void recount(Chunk* chunk, Size size) noexcept;
  // The bytes that a block of this size takes up.
  Size footprint(Size size) const;
  // Of the live chunks.
  std::vector<void*> owners() const;

  // Adds reserved addresses. Only an island may touch a range that was added before.
  void add_range(Range range);

  struct Claim {
    Address address;
    Size needed;   // Backing this much, from the start, makes room for the block.
    Size claimed;  // At least `needed`.
  };
  // Takes unbacked addresses, up to `preferred` bytes or what a block of `size` needs. With
  // `extend`, free neighbours count towards the block. Nothing, if more must be reserved.
  std::optional<Claim> claim(Size size, Size preferred, Stream stream, bool extend);
  // Gives up the start of a claim, so that it begins on a multiple of `unit`. It must be larger.
  Address align_claim(Address address, Size unit);
  // Ends a claim: `segments` now back its start. Then allocates, before another thread can,
  // unless `size` is zero.
  Chunk* commit(const std::vector<Segment>& segments, Size size, Stream stream);
  // Ends a claim, or a segment from take_idle(), with nothing backing it.
  void forget(Address address);

  // Takes backing that holds no live block until it has `wanted` bytes, from the last chunk back.
  // With `around`, looks only at the free space that this address lies in. With `whole`, it
  // takes no part of a segment, whatever the backing allows. With a `unit`, it takes only aligned
  // runs of that size.
  std::vector<Segment> take_idle(Size wanted, std::optional<Address> around, bool whole = false,
                                 Size unit = 0);
  // The free bytes that share an aligned `unit` with a live block.
  Size fragmented_bytes(Size unit) const;
  std::optional<Segment> segment_at(Address address) const;

  struct Snapshot {
    std::vector<Segment> segments;
    std::vector<Range> live;  // Rounded out to `unit`, and merged.
  };
  // For a region that goes to sleep. Until resume(), nothing is allocated or taken, and live
  // blocks are left out of the counter. They can still be freed.
  Snapshot suspend(Size unit);
  // `holds` has a new hold for each of the snapshot's segments. If every block has been freed
  // meanwhile it may be empty, and the heap goes on with no backing.
  void resume(const std::vector<std::int64_t>& holds);

  // Counts frees. Read it, see that a stream has no work left, then settle with the reading.
  std::uint64_t clock() const;
  // Opens to all streams what was freed on `stream`, or on any, up to `clock`.
  void settle(std::optional<Stream> stream, std::uint64_t clock);
  // The free bytes of every stream that has a chunk, live or free.
  std::map<Stream, Size> streams() const;

  Size backed_bytes() const;
  Size live_bytes() const;
  bool is_suspended() const;
  Size granule() const { return granule_; }
  std::optional<Slot> slot() const { return slot_; }
  // Recomputes every index and total from the chunks. Throws std::logic_error if one differs.
  void validate() const;

 protected:
  void leave_usage();

 private:
  std::unique_lock<std::mutex> guard() const;
  Chunk* allocate_locked(Size size, Stream stream, Log::Kind kind);
  std::vector<Segment> take_idle_locked(Size wanted, std::optional<Address> around, bool whole,
                                        Size unit);
  Size usable_beside(const Chunk* neighbour, Stream stream) const;
  bool may_join(const Chunk* left, const Chunk* right) const;
  void make_free(Chunk* chunk);
  void make_unbacked(Chunk* chunk);
  void make_busy(Chunk* chunk);
  Chunk* pop_busy(Address address);
  void idle_segments_in(Range run, bool whole, Size& wanted, std::vector<Segment>& found);
  Chunk* carve(Chunk* run_start, Range range);

  Chunk* split(Chunk* chunk, Size size);
  void absorb_next(Chunk* chunk);
  void count_live(Chunk* chunk, Size requested, Log::Kind kind = Log::Reused);
  void count_backed(Range range, Log::Kind kind);
  void count_presence(int sign);

  const Backing backing_;
  const Size alignment_;
  const Size granule_;
  std::atomic<std::int64_t>* const live_counter_;
  const std::optional<Slot> slot_;
  const Rounding rounding_;

  Chunk* last_ = nullptr;
  std::map<Address, Chunk*> holes_;
  std::map<Address, Chunk*> busy_;
  std::map<Address, Segment> segments_;
  std::uint64_t clock_ = 0;
  Size backed_ = 0;
  Size live_ = 0;
  bool suspended_ = false;
  Chunk* spares_ = nullptr;  // Linked by `prev`. They save a split and a join a trip to malloc.
  FreeIndex free_;
};

}  // namespace memlease

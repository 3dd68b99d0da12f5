// The bookkeeping of one heap: a best-fit allocator with coalescing. It manages only addresses, and
// never reads or writes the memory.
//
// Every reserved byte is in exactly one chunk. A range's chunks are linked in address order:
//
//             claim()          commit()         allocate()
//   Unbacked --------> Busy  ----------> Free  ----------> Live
//            <--------       <----------       <----------
//          mark_unbacked()    take_idle()         free()
//
// A busy chunk belongs to a caller that is mapping or unmapping it. This state lets the heap grow
// and shrink without holding a lock during calls to the daemon or the driver.
//
// A free chunk is tagged with the stream that last used it. Only that stream can reuse the chunk
// until mark_idle() reports that its work has finished. The heap treats a stream as a plain number.
//
// heap.cpp allocates and frees blocks. heap_backing.cpp adds and removes the memory behind them.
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

// How the memory behind a heap can be released, and whether a block can span segments.
enum class ReleaseUnit {
  Pages,             // Any whole pages can be released.
  Segments,          // Only whole segments can be released. A block may span several segments.
  SeparateSegments,  // Only whole segments can be released. A block lies within one segment.
};

// Rounds sizes up to MXNet's size classes, which common/memlease_common/policy.py explains.
struct Rounding {
  Size page = 0;  // Zero turns rounding off.
  Size large = 1;
  bool doubles = false;  // If true, sizes up to `large` are rounded to powers of two.

  Size apply(Size size) const;
};

class Heap {
 public:
  // The heap adds the requested bytes of its live blocks to `live_counter`, which several heaps may
  // share. A heap without a `slot` is left out of the usage counters and the profiler's log.
  // `granule` is the unit in which backing is added and removed.
  Heap(ReleaseUnit release, Size alignment, Size granule, std::atomic<std::int64_t>* live_counter,
       std::optional<Slot> slot = std::nullopt, Rounding rounding = {});
  ~Heap();
  Heap(const Heap&) = delete;
  Heap& operator=(const Heap&) = delete;

  // Returns a live chunk, or null if no free chunk fits. `size` must be above zero and below 2^63.
  Chunk* allocate(Size size, Stream stream);
  void free(Chunk* chunk, Stream stream) noexcept;
  // Resizes a block in place, or returns false if there is no room. The block must have no stream.
  bool resize(Chunk* chunk, Size size);
  // Changes the size that a live chunk is counted as, without freeing it. `size` must have the same
  // footprint as the chunk, or be zero to count the chunk as freed.
  void recount(Chunk* chunk, Size size) noexcept;
  // Returns the bytes that a block of this size occupies after rounding and alignment.
  Size footprint(Size size) const;
  // Returns the `owner` of each live chunk that has one.
  std::vector<void*> owners() const;

  // Adds reserved, unbacked addresses. The range may be adjacent to an earlier range only if the
  // release unit is SeparateSegments.
  void add_range(Range range);

  struct Claim {
    Address address;
    Size needed;   // The block fits once this many bytes from `address` are backed.
    Size claimed;  // At least `needed`.
  };
  // Claims unbacked addresses for the caller to map: as many as a block of `size` needs, and up to
  // `preferred` bytes if there is room. With `extend`, adjacent free chunks count towards the
  // block. Returns nothing if more addresses must be reserved first.
  std::optional<Claim> claim(Size size, Size preferred, Stream stream, bool extend);
  // Drops the start of a claim so that it begins on a multiple of `unit`, and returns the new
  // start. The claim must be larger than `unit`.
  Address align_claim(Address address, Size unit);
  // Ends a claim whose start is now backed by `segments`. Unless `size` is zero, it also allocates
  // a block of that size before another thread can take the new memory.
  Chunk* commit(const std::vector<Segment>& segments, Size size, Stream stream);
  // Marks a claim, or a segment from take_idle(), as unbacked.
  void mark_unbacked(Address address);

  // Removes backing that holds no live block, for the caller to unmap. It works from the last chunk
  // backwards until it has `wanted` bytes. With `around`, it considers only the free range that
  // contains this address. With `whole`, it takes only whole segments, whatever the release unit.
  // With a `unit`, it takes only ranges that are aligned to that size.
  std::vector<Segment> take_idle(Size wanted, std::optional<Address> around, bool whole = false,
                                 Size unit = 0);
  // Returns the free bytes that share an aligned `unit` with a live block.
  Size fragmented_bytes(Size unit) const;
  std::optional<Segment> segment_at(Address address) const;

  struct Contents {
    std::vector<Segment> segments;
    std::vector<Range> live;  // The live blocks, rounded outwards to `unit` and merged.
  };
  // Suspends the heap of a region that goes to sleep, and returns its layout. Until resume(),
  // allocate() and take_idle() return nothing, and live blocks are left out of the counters. Blocks
  // can still be freed.
  Contents suspend(Size unit);
  // Ends a suspension. `holds` has a new hold for each segment of the contents. If every block has
  // been freed meanwhile, `holds` may be empty, and the heap then continues with no backing.
  void resume(const std::vector<std::int64_t>& holds);

  // Returns the number of frees so far. To make memory reusable by all streams, read the clock,
  // check that the streams have finished their work, and pass the reading to mark_idle().
  std::uint64_t clock() const;
  // Marks as idle the chunks that were freed up to `clock` on `stream`, or on any stream if none is
  // given. Every stream can then reuse them.
  void mark_idle(std::optional<Stream> stream, std::uint64_t clock);
  // Returns the free bytes of each stream that has a live or free chunk.
  std::map<Stream, Size> streams() const;

  Size backed_bytes() const;
  Size live_bytes() const;
  bool is_suspended() const;
  Size granule() const { return granule_; }
  std::optional<Slot> slot() const { return slot_; }
  // Recomputes every index and total from the chunks. Throws std::logic_error if one differs.
  void validate() const;

 protected:
  // Subtracts this heap's backed bytes from the process's usage counters.
  void remove_from_usage();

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
  void count_all_bytes(int sign);

  const ReleaseUnit release_unit_;
  const Size alignment_;
  const Size granule_;
  std::atomic<std::int64_t>* const live_counter_;
  const std::optional<Slot> slot_;
  const Rounding rounding_;

  Chunk* last_ = nullptr;  // The end of the list of chunks.
  std::map<Address, Chunk*> holes_;  // The unbacked chunks.
  std::map<Address, Chunk*> busy_;
  std::map<Address, Segment> segments_;
  std::uint64_t clock_ = 0;
  Size backed_ = 0;
  Size live_ = 0;
  bool suspended_ = false;
  // Unused Chunk objects, linked by `prev`. Reusing them keeps malloc out of splits and merges.
  Chunk* spares_ = nullptr;
  FreeIndex free_;
};

}  // namespace memlease

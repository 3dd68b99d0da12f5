// The memory behind a heap's addresses: growing, shrinking and sleeping.
#include <algorithm>
#include <stdexcept>
#include <utility>

#include "heap.hpp"

namespace memlease {

// Growing

void Heap::add_range(Range range) {
  const auto lock = guard();
  auto* chunk = new Chunk{range.address, range.size, State::Unbacked};
  chunk->prev = last_;
  if (last_) last_->next = chunk;
  last_ = chunk;
  holes_[chunk->address] = chunk;
}

std::optional<Heap::Claim> Heap::claim(Size size, Size preferred, Stream stream, bool extend) {
  const auto lock = guard();
  size = footprint(size);
  extend = extend && release_unit_ != ReleaseUnit::SeparateSegments;

  Chunk* best = nullptr;
  Size least = 0;
  for (const auto& [address, hole] : holes_) {
    const bool before = extend && hole->prev && hole->prev->end() == address;
    const bool after = extend && hole->next && hole->next->address == hole->end();
    const Size left = before ? usable_beside(hole->prev, stream) : 0;
    const Size right = after ? usable_beside(hole->next, stream) : 0;
    if (left + hole->size + right < size) continue;
    const Size missing = size > left ? size - left : 1;
    const Size needed = std::min(round_up(missing, granule_), hole->size);
    if (!best || needed < least) std::tie(best, least) = std::pair(hole, needed);
  }
  if (!best) return std::nullopt;

  const Size claimed = std::clamp(round_up(preferred, granule_), least, best->size);
  holes_.erase(best->address);
  if (claimed < best->size) holes_[best->address + claimed] = split(best, claimed);
  make_busy(best);
  return Claim{best->address, least, claimed};
}

Address Heap::align_claim(Address address, Size unit) {
  const auto lock = guard();
  const Address aligned = round_up(address, unit);
  if (aligned == address) return address;
  Chunk* chunk = pop_busy(address);
  make_busy(split(chunk, aligned - address));
  make_unbacked(chunk);
  return aligned;
}

Chunk* Heap::commit(const std::vector<Segment>& segments, Size size, Stream stream) {
  const auto lock = guard();
  if (segments.empty()) throw std::invalid_argument("a commit needs a segment");
  Chunk* chunk = pop_busy(segments.front().address);
  const Size total = segments.back().address + segments.back().size - chunk->address;
  if (total > chunk->size) throw std::invalid_argument("the segments overrun their claim");
  if (total < chunk->size) make_unbacked(split(chunk, total));

  for (const Segment& segment : segments) segments_[segment.address] = segment;
  count_backed({chunk->address, total}, Log::Backed);
  chunk->stream = stream;  // An idle chunk could merge into another stream's chunk.
  chunk->freed_at = 0;
  chunk->starts_segment = release_unit_ == ReleaseUnit::SeparateSegments;
  make_free(chunk);
  return size ? allocate_locked(size, stream, Log::Allocated) : nullptr;
}

void Heap::mark_unbacked(Address address) {
  const auto lock = guard();
  make_unbacked(pop_busy(address));
}

// Shrinking

std::vector<Segment> Heap::take_idle(Size wanted, std::optional<Address> around, bool whole,
                                     Size unit) {
  const auto lock = guard();
  if (suspended_) return {};
  return take_idle_locked(wanted, around, whole, std::max(unit, granule_));
}

Size Heap::fragmented_bytes(Size unit) const {
  const auto lock = guard();
  Size total = 0;
  for (const Chunk* chunk = last_; chunk; chunk = chunk->prev) {
    if (chunk->state != State::Free) continue;
    const Address low = round_up(chunk->address, unit), high = round_down(chunk->end(), unit);
    total += chunk->size - (high > low ? high - low : 0);
  }
  return total;
}

std::vector<Segment> Heap::take_idle_locked(Size wanted, std::optional<Address> around,
                                            bool whole, Size unit) {
  std::vector<Segment> taken;
  for (Chunk* chunk = last_; chunk && wanted > 0; chunk = chunk->prev) {
    if (chunk->state != State::Free) continue;

    // Adjacent free chunks of different streams are not merged, but they form one free range.
    const Address end = chunk->end();
    while (chunk->prev && chunk->prev->state == State::Free &&
           chunk->prev->end() == chunk->address) {
      chunk = chunk->prev;
    }
    if (around && (*around < chunk->address || *around >= end)) continue;

    const std::size_t first = taken.size();
    const Address low = round_up(chunk->address, unit), high = round_down(end, unit);
    if (low < high) idle_segments_in({low, high - low}, whole, wanted, taken);
    Chunk* from = chunk;
    for (std::size_t i = taken.size(); i > first; --i) {
      from = carve(from, {taken[i - 1].address, taken[i - 1].size});
    }
  }
  return taken;
}

// Moves the backing that lies entirely within `run` from `segments_` to `found`, highest address
// first, and subtracts its size from `wanted`.
void Heap::idle_segments_in(Range run, bool only_whole, Size& wanted, std::vector<Segment>& found) {
  const Address low = run.address;
  Address high = run.address + run.size;
  while (wanted > 0 && high > low) {
    const Segment whole = std::prev(segments_.lower_bound(high))->second;
    const Address end = whole.address + whole.size;
    Segment part = whole;
    if (release_unit_ == ReleaseUnit::Pages && !only_whole) {
      part.size = high - std::max(low, whole.address);
      if (wanted < part.size) part.size = round_up(wanted, granule_);
      part.address = high - part.size;
    } else if (whole.address < low || end > high) {
      high = whole.address;
      continue;
    }

    segments_.erase(whole.address);
    if (whole.address < part.address) {
      segments_[whole.address] = {whole.address, part.address - whole.address, whole.hold};
    }
    if (high < end) segments_[high] = {high, end - high, whole.hold};
    count_backed({part.address, part.size}, Log::Unbacked);
    wanted -= std::min(wanted, part.size);
    found.push_back(part);
    high = part.address;
  }
}

// Turns `range` into one busy chunk. The range must be free, and start at or after `chunk`.
Chunk* Heap::carve(Chunk* chunk, Range range) {
  while (chunk->end() <= range.address) chunk = chunk->next;
  free_.erase(chunk);
  if (chunk->address < range.address) {
    Chunk* rest = split(chunk, range.address - chunk->address);
    free_.insert(std::exchange(chunk, rest));
  }
  while (chunk->size < range.size) {
    free_.erase(chunk->next);
    chunk->stream = chunk->next->stream;  // The remainder, split off below, keeps its stream.
    chunk->freed_at = chunk->next->freed_at;
    absorb_next(chunk);
  }
  if (chunk->size > range.size) free_.insert(split(chunk, range.size));
  make_busy(chunk);
  return chunk;
}

std::optional<Segment> Heap::segment_at(Address address) const {
  const auto lock = guard();
  const auto after = segments_.upper_bound(address);
  if (after == segments_.begin()) return std::nullopt;
  const Segment& segment = std::prev(after)->second;
  if (address >= segment.address + segment.size) return std::nullopt;
  return segment;
}

// Sleeping

Heap::Contents Heap::suspend(Size unit) {
  const auto lock = guard();
  if (suspended_ || !is_power_of_two(unit)) {
    throw std::invalid_argument("the heap is already suspended, or the unit is not a power of two");
  }
  Contents contents;
  for (const auto& entry : segments_) contents.segments.push_back(entry.second);

  std::map<Address, Address> ends;
  for (const Chunk* chunk = last_; chunk; chunk = chunk->prev) {
    if (chunk->state != State::Live) continue;
    Address& end = ends[round_down(chunk->address, unit)];
    end = std::max(end, round_up(chunk->end(), unit));
  }
  auto& live = contents.live;
  for (const auto& [start, end] : ends) {
    if (live.empty() || start > live.back().address + live.back().size) live.push_back({start, 0});
    live.back().size = std::max(live.back().size, end - live.back().address);
  }
  count_all_bytes(-1);
  suspended_ = true;
  return contents;
}

void Heap::resume(const std::vector<std::int64_t>& holds) {
  const auto lock = guard();
  if (suspended_ && holds.empty() && live_ == 0) {
    for (const Segment& segment : take_idle_locked(backed_, std::nullopt, false, granule_)) {
      make_unbacked(pop_busy(segment.address));
    }
  }
  if (!suspended_ || holds.size() != segments_.size()) {
    throw std::invalid_argument("the heap is not suspended, or there is not one hold per segment");
  }
  auto hold = holds.begin();
  for (auto& entry : segments_) entry.second.hold = *hold++;
  count_all_bytes(+1);
  suspended_ = false;
}

// Changes of state

void Heap::make_unbacked(Chunk* chunk) {
  chunk->state = State::Unbacked;
  chunk->stream = kIdle;
  chunk->starts_segment = false;
  if (may_join(chunk, chunk->next)) {
    holes_.erase(chunk->next->address);
    absorb_next(chunk);
  }
  if (may_join(chunk->prev, chunk)) {
    absorb_next(chunk->prev);
  } else {
    holes_[chunk->address] = chunk;
  }
}

void Heap::make_busy(Chunk* chunk) {
  chunk->state = State::Busy;
  busy_[chunk->address] = chunk;
}

Chunk* Heap::pop_busy(Address address) {
  const auto node = busy_.extract(address);
  if (!node) throw std::invalid_argument("no claim starts at this address");
  return node.mapped();
}

}  // namespace memlease

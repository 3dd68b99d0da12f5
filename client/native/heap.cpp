#include "heap.hpp"

#include <algorithm>
#include <stdexcept>
#include <string>
#include <utility>

namespace memlease {

struct Heap::Chunk {
  Address address;
  Size size;
  State state;
  Stream stream = kIdle;
  std::uint64_t freed_at = 0;
  Size requested = 0;
  void* owner = nullptr;
  bool starts_island = false;
  Chunk* prev = nullptr;
  Chunk* next = nullptr;
  FreeIndex::iterator entry = {};

  Address end() const { return address + size; }
};

namespace {

// Units are powers of two.
Size round_down(Size size, Size unit) { return size & ~(unit - 1); }
Size round_up(Size size, Size unit) { return round_down(size + unit - 1, unit); }
bool is_power_of_two(Size unit) { return unit != 0 && (unit & (unit - 1)) == 0; }

void expect(bool holds, const char* what) {
  if (!holds) throw std::logic_error(std::string("heap invariant broken: ") + what);
}

// The daemon only reads the counter, and its writers exclude each other, so the sum need not be
// one atomic step.
void publish(std::atomic<std::int64_t>* counter, std::int64_t change) {
  counter->store(counter->load(std::memory_order_relaxed) + change, std::memory_order_relaxed);
}

}  // namespace

Size Rounding::apply(Size size) const {
  const auto multiple = [](Size of, Size least) { return (least + of - 1) / of * of; };
  if (!doubles) size = multiple(page, size);
  if (size > large) return multiple(large, size);
  if (!doubles) return size;
  Size power = page;
  while (power < size) power *= 2;
  return power;
}

Heap::Heap(Backing backing, Size alignment, Size granule, std::atomic<std::int64_t>* live_counter,
           std::optional<Slot> slot, Rounding rounding)
    : backing_(backing),
      alignment_(alignment),
      granule_(granule),
      live_counter_(live_counter),
      slot_(slot),
      rounding_(rounding) {
  if (slot && (*slot < 0 || *slot >= kSlots)) {
    throw std::invalid_argument("a process can use 64 GPUs: set CUDA_VISIBLE_DEVICES");
  }
  if (!is_power_of_two(alignment) || !is_power_of_two(granule) || alignment > granule) {
    throw std::invalid_argument("alignment and granule must be powers of two, in that order");
  }
}

Heap::~Heap() {
  delete spare_chunk_;
  while (last_) delete std::exchange(last_, last_->prev);
}

// Only holders of the GIL use a host heap. They share nothing with other threads but the log.
std::unique_lock<std::mutex> Heap::guard() const {
  if (slot_ && *slot_ < kFirstGpu && !allocation_log.open) return {};
  return std::unique_lock(books_mutex);
}

// Blocks

Heap::Chunk* Heap::allocate(Size size, Stream stream) {
  const auto lock = guard();
  return allocate_locked(size, stream, Log::Reused);
}

Heap::Chunk* Heap::allocate_locked(Size size, Stream stream, Log::Kind kind) {
  const Size aligned = footprint(size);
  Chunk* chunk = best_fit(aligned, stream);
  if (stream != kIdle) {
    Chunk* idle = best_fit(aligned, kIdle);
    if (idle && (!chunk || idle->size < chunk->size)) chunk = idle;
  }
  if (!chunk || suspended_) return nullptr;

  unindex(chunk);
  if (chunk->size > aligned) index(split(chunk, aligned));
  chunk->state = State::Live;
  chunk->stream = stream;
  chunk->requested = 0;
  chunk->owner = nullptr;
  count_live(chunk, size, kind);
  return chunk;
}

void Heap::free(Chunk* chunk, Stream stream) noexcept {
  const auto lock = guard();
  count_live(chunk, 0);
  chunk->stream = stream;
  chunk->freed_at = ++clock_;
  make_free(chunk);
}

bool Heap::resize(Chunk* chunk, Size size) {
  const auto lock = guard();
  const Size aligned = footprint(size);
  const Chunk* next = chunk->next;
  const bool touches = next && next->address == chunk->end() && !next->starts_island;
  if (suspended_ || aligned > chunk->size + (touches ? usable_beside(next, kIdle) : 0)) return false;

  count_live(chunk, 0);
  if (aligned > chunk->size) {
    unindex(chunk->next);
    absorb_next(chunk);
  }
  if (chunk->size > aligned) {
    Chunk* rest = split(chunk, aligned);
    rest->freed_at = ++clock_;
    make_free(rest);
  }
  count_live(chunk, size);
  return true;
}

void Heap::recount(Chunk* chunk, Size size) noexcept {
  const auto lock = guard();
  count_live(chunk, size);
}

Size Heap::footprint(Size size) const {
  return round_up(rounding_.page ? rounding_.apply(size) : size, alignment_);
}

Address Heap::address_of(const Chunk* chunk) { return chunk->address; }

Size Heap::size_of(const Chunk* chunk) { return chunk->requested; }

void Heap::set_owner(Chunk* chunk, void* owner) { chunk->owner = owner; }

std::vector<void*> Heap::owners() const {
  const auto lock = guard();
  std::vector<void*> found;
  for (const Chunk* chunk = last_; chunk; chunk = chunk->prev) {
    if (chunk->state == State::Live && chunk->owner) found.push_back(chunk->owner);
  }
  return found;
}

Heap::Chunk* Heap::best_fit(Size size, Stream stream) const {
  const auto found = free_.lower_bound({stream, size, 0, nullptr});
  return found != free_.end() && found->stream == stream ? found->chunk : nullptr;
}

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
  extend = extend && backing_ != Backing::Islands;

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

Size Heap::usable_beside(const Chunk* neighbour, Stream stream) const {
  const bool ours = neighbour->stream == stream || neighbour->stream == kIdle;
  return neighbour->state == State::Free && ours ? neighbour->size : 0;
}

Heap::Chunk* Heap::commit(const std::vector<Segment>& segments, Size size, Stream stream) {
  const auto lock = guard();
  if (segments.empty()) throw std::invalid_argument("a commit needs a segment");
  Chunk* chunk = pop_busy(segments.front().address);
  const Size total = segments.back().address + segments.back().size - chunk->address;
  expect(total <= chunk->size, "the segments overrun their claim");
  if (total < chunk->size) make_unbacked(split(chunk, total));

  for (const Segment& segment : segments) segments_[segment.address] = segment;
  count_backed({chunk->address, total}, Log::Backed);
  chunk->stream = stream;  // Were it idle, it could join another stream's chunk.
  chunk->freed_at = 0;
  chunk->starts_island = backing_ == Backing::Islands;
  make_free(chunk);
  return size ? allocate_locked(size, stream, Log::Allocated) : nullptr;
}

void Heap::forget(Address address) {
  const auto lock = guard();
  make_unbacked(pop_busy(address));
}

// Shrinking

std::vector<Segment> Heap::take_idle(Size wanted, std::optional<Address> around, bool whole) {
  const auto lock = guard();
  return suspended_ ? std::vector<Segment>() : take_idle_locked(wanted, around, whole);
}

std::vector<Segment> Heap::take_idle_locked(Size wanted, std::optional<Address> around,
                                            bool whole) {
  std::vector<Segment> taken;
  for (Chunk* chunk = last_; chunk && wanted > 0; chunk = chunk->prev) {
    if (chunk->state != State::Free) continue;

    // Neighbours that different streams freed are separate chunks, yet one idle run.
    const Address end = chunk->end();
    while (chunk->prev && chunk->prev->state == State::Free &&
           chunk->prev->end() == chunk->address) {
      chunk = chunk->prev;
    }
    if (around && (*around < chunk->address || *around >= end)) continue;

    const std::size_t first = taken.size();
    idle_segments_in({chunk->address, end - chunk->address}, whole, wanted, taken);
    Chunk* from = chunk;
    for (std::size_t i = taken.size(); i > first; --i) {
      from = carve(from, {taken[i - 1].address, taken[i - 1].size});
    }
  }
  return taken;
}

// Moves backing that lies wholly in `run` from the table to `found`, highest first.
void Heap::idle_segments_in(Range run, bool only_whole, Size& wanted, std::vector<Segment>& found) {
  const Address low = round_up(run.address, granule_);
  Address high = round_down(run.address + run.size, granule_);
  while (wanted > 0 && high > low) {
    const Segment whole = std::prev(segments_.lower_bound(high))->second;
    const Address end = whole.address + whole.size;
    Segment part = whole;
    if (backing_ == Backing::Pages && !only_whole) {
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

// Makes one busy chunk of `range`, which is free and starts at or after `chunk`.
Heap::Chunk* Heap::carve(Chunk* chunk, Range range) {
  while (chunk->end() <= range.address) chunk = chunk->next;
  unindex(chunk);
  if (chunk->address < range.address) {
    Chunk* rest = split(chunk, range.address - chunk->address);
    index(std::exchange(chunk, rest));
  }
  while (chunk->size < range.size) {
    unindex(chunk->next);
    chunk->stream = chunk->next->stream;  // What is split off below keeps its own stream.
    chunk->freed_at = chunk->next->freed_at;
    absorb_next(chunk);
  }
  if (chunk->size > range.size) index(split(chunk, range.size));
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

Heap::Snapshot Heap::suspend(Size unit) {
  const auto lock = guard();
  if (suspended_ || !is_power_of_two(unit)) throw std::invalid_argument("cannot suspend");
  Snapshot snapshot;
  for (const auto& entry : segments_) snapshot.segments.push_back(entry.second);

  std::map<Address, Address> ends;
  for (const Chunk* chunk = last_; chunk; chunk = chunk->prev) {
    if (chunk->state != State::Live) continue;
    Address& end = ends[round_down(chunk->address, unit)];
    end = std::max(end, round_up(chunk->end(), unit));
  }
  auto& live = snapshot.live;
  for (const auto& [start, end] : ends) {
    if (live.empty() || start > live.back().address + live.back().size) live.push_back({start, 0});
    live.back().size = std::max(live.back().size, end - live.back().address);
  }
  count_presence(-1);
  suspended_ = true;
  return snapshot;
}

void Heap::resume(const std::vector<std::int64_t>& holds) {
  const auto lock = guard();
  if (suspended_ && holds.empty() && live_ == 0) {
    for (const Segment& segment : take_idle_locked(backed_, std::nullopt, false)) {
      make_unbacked(pop_busy(segment.address));
    }
  }
  if (!suspended_ || holds.size() != segments_.size()) throw std::invalid_argument("cannot resume");
  auto hold = holds.begin();
  for (auto& entry : segments_) entry.second.hold = *hold++;
  count_presence(+1);
  suspended_ = false;
}

// Streams

std::uint64_t Heap::clock() const {
  const auto lock = guard();
  return clock_;
}

void Heap::settle(std::optional<Stream> stream, std::uint64_t clock) {
  const auto lock = guard();
  std::vector<Chunk*> done;
  auto key = free_.lower_bound({stream.value_or(kIdle + 1), 0, 0, nullptr});
  for (; key != free_.end() && key->stream == stream.value_or(key->stream); ++key) {
    if (key->stream != kIdle && key->chunk->freed_at <= clock) done.push_back(key->chunk);
  }
  // All are set aside first, so that none joins another while that still has its stream.
  for (Chunk* chunk : done) {
    unindex(chunk);
    chunk->state = State::Busy;
    chunk->stream = kIdle;
  }
  for (Chunk* chunk : done) make_free(chunk);
}

std::map<Stream, Size> Heap::streams() const {
  const auto lock = guard();
  std::map<Stream, Size> free_bytes;
  for (const Chunk* chunk = last_; chunk; chunk = chunk->prev) {
    if (chunk->state == State::Free) free_bytes[chunk->stream] += chunk->size;
    if (chunk->state == State::Live) free_bytes[chunk->stream] += 0;
  }
  free_bytes.erase(kIdle);
  return free_bytes;
}

// Changes of state

bool Heap::may_join(const Chunk* left, const Chunk* right) const {
  if (!left || !right || left->state != right->state) return false;
  if (left->end() != right->address || right->starts_island) return false;
  const auto [low, high] = std::minmax(left->stream, right->stream);
  // Behind a fence, idle memory would be of use to no stream.
  return low == high || (low == kIdle && (high < kFirstFence || high >= kPerThread));
}

void Heap::make_free(Chunk* chunk) {
  chunk->state = State::Free;
  // Idle memory that joins a stream's chunk becomes that stream's.
  const auto join = [this](Chunk* left) {
    left->stream = std::max(left->stream, left->next->stream);
    left->freed_at = std::max(left->freed_at, left->next->freed_at);
    absorb_next(left);
  };
  while (may_join(chunk, chunk->next)) {
    unindex(chunk->next);
    join(chunk);
  }
  while (may_join(chunk->prev, chunk)) {
    chunk = chunk->prev;
    unindex(chunk);
    join(chunk);
  }
  index(chunk);
}

void Heap::make_unbacked(Chunk* chunk) {
  chunk->state = State::Unbacked;
  chunk->stream = kIdle;
  chunk->starts_island = false;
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

Heap::Chunk* Heap::pop_busy(Address address) {
  const auto node = busy_.extract(address);
  if (!node) throw std::invalid_argument("no claim starts at this address");
  return node.mapped();
}

// The list and the index

void Heap::index(Chunk* chunk) {
  const FreeKey key{chunk->stream, chunk->size, chunk->address, chunk};
  if (spare_node_) {
    // A chunk that was only trimmed or grown mostly goes back where it was.
    spare_node_.value() = key;
    chunk->entry = free_.insert(hint_, std::move(spare_node_));
  } else {
    chunk->entry = free_.insert(key).first;
  }
}

void Heap::unindex(Chunk* chunk) {
  hint_ = std::next(chunk->entry);
  spare_node_ = free_.extract(chunk->entry);
}

// Leaves `size` bytes in `chunk`, and returns the rest as a chunk like it.
Heap::Chunk* Heap::split(Chunk* chunk, Size size) {
  Chunk* rest = spare_chunk_ ? std::exchange(spare_chunk_, nullptr) : new Chunk{};
  *rest = *chunk;
  rest->address += size;
  rest->size -= size;
  rest->starts_island = false;
  rest->prev = chunk;
  (chunk->next ? chunk->next->prev : last_) = rest;
  chunk->next = rest;
  chunk->size = size;
  return rest;
}

void Heap::absorb_next(Chunk* chunk) {
  Chunk* next = chunk->next;
  chunk->size += next->size;
  chunk->next = next->next;
  (next->next ? next->next->prev : last_) = chunk;
  delete std::exchange(spare_chunk_, next);
}

// Totals

// A chunk's requested size goes from zero, or to zero.
void Heap::count_live(Chunk* chunk, Size requested, Log::Kind kind) {
  const Size before = std::exchange(chunk->requested, requested);
  const auto bytes = static_cast<std::int64_t>(requested - before);
  live_ += requested - before;
  if (!suspended_) publish(live_counter_, bytes);
  if (!slot_ || !bytes) return;
  if (!suspended_) ledgers[*slot_].live_bytes.move(bytes);
  if (allocation_log.open) {
    allocation_log.add(requested ? kind : Log::Freed, *slot_, chunk->address, requested + before,
                       chunk->size);
  }
}

void Heap::count_backed(Range range, Log::Kind kind) {
  const std::int64_t bytes = kind == Log::Backed ? range.size : -range.size;
  backed_ += bytes;
  if (!slot_) return;
  if (!suspended_) ledgers[*slot_].backed_bytes.move(bytes);
  if (allocation_log.open) allocation_log.add(kind, *slot_, range.address, 0, range.size);
}

// All of its bytes leave the device, or come back.
void Heap::count_presence(int sign) {
  publish(live_counter_, sign * static_cast<std::int64_t>(live_));
  if (!slot_) return;
  ledgers[*slot_].live_bytes.move(sign * static_cast<std::int64_t>(live_));
  ledgers[*slot_].backed_bytes.move(sign * static_cast<std::int64_t>(backed_));
}

void Heap::leave_ledger() {
  const auto lock = guard();
  if (slot_ && !suspended_) ledgers[*slot_].backed_bytes.move(-static_cast<std::int64_t>(backed_));
}

Size Heap::backed_bytes() const {
  const auto lock = guard();
  return backed_;
}

Size Heap::live_bytes() const {
  const auto lock = guard();
  return live_;
}

void Heap::validate() const {
  const auto lock = guard();
  std::map<State, std::size_t> count;
  Size backed = 0, live = 0, in_segments = 0;
  for (const Chunk* chunk = last_; chunk; chunk = chunk->prev) {
    ++count[chunk->state];
    expect(chunk->size > 0 && chunk->address % alignment_ == 0, "an empty or misaligned chunk");
    expect((chunk->next ? chunk->next->prev : last_) == chunk, "the links disagree");
    if (chunk->state == State::Free) {
      const auto found = free_.find({chunk->stream, chunk->size, chunk->address, nullptr});
      expect(found == chunk->entry && found->chunk == chunk, "a free chunk is not indexed");
    }
    if (chunk->state == State::Free || chunk->state == State::Unbacked) {
      expect(!may_join(chunk, chunk->next), "neighbours were not joined");
    }
    if (chunk->state == State::Free || chunk->state == State::Live) backed += chunk->size;
    if (chunk->state == State::Live) live += chunk->requested;
  }
  for (const auto& entry : segments_) in_segments += entry.second.size;
  expect(count[State::Free] == free_.size(), "the free index has strays");
  expect(count[State::Unbacked] == holes_.size(), "the holes are miscounted");
  expect(count[State::Busy] == busy_.size(), "the claims are miscounted");
  expect(backed == backed_ && in_segments == backed_, "backed bytes are miscounted");
  expect(live == live_, "live bytes are miscounted");
}

}  // namespace memlease

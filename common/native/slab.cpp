#include "slab.hpp"

#include <fcntl.h>

#include <algorithm>
#include <stdexcept>

namespace memlease {
namespace {

constexpr std::size_t kHeaderBytes = 320;
constexpr std::size_t kLine = 64;
constexpr std::size_t kPage = 4096;

constexpr std::uint64_t kPins = (1ULL << Slab::kPinBits) - 1;
constexpr std::uint64_t kKept = 1ULL << 61;
// Set by `mark`. Freeing a slot clears it, which shows that the slot has changed since.
constexpr std::uint64_t kMarked = 1ULL << 62;
constexpr std::uint64_t kLive = 1ULL << 63;

std::size_t round_up(std::size_t size, std::size_t step) { return (size + step - 1) / step * step; }

std::size_t head_size(std::size_t count) {
  return round_up(kHeaderBytes + count * sizeof(AtomicWord), kPage);
}

bool set_lock(int fd, int bit, short type) {
  struct flock lock = {};
  lock.l_type = type;
  lock.l_whence = SEEK_SET;
  lock.l_start = bit;
  lock.l_len = 1;
  return fcntl(fd, F_OFD_SETLK, &lock) == 0;
}

}  // namespace

// There are four sizes for each doubling, and every size is a multiple of a cache line.
std::size_t Slab::slot_size_for(std::size_t size) {
  std::size_t step = kLine;
  while (8 * step < size) step *= 2;
  return round_up(std::max<std::size_t>(size, 1), step);
}

std::size_t Slab::size_for(std::size_t slot_size, std::size_t count) {
  return round_up(head_size(count) + count * slot_size, kPage);
}

std::size_t Slab::count_in(std::size_t size, std::size_t slot_size) {
  std::size_t count = std::min(size / (slot_size + sizeof(AtomicWord)), kMaxSlots);
  while (count && size_for(slot_size, count) > size) --count;
  return count;
}

Slab::Slab(int fd, std::size_t size, std::size_t slot_size, bool populate)
    : memory_(fd, size, populate),
      slot_size_(slot_size),
      count_(count_in(size, slot_size)),
      first_offset_(head_size(count_)),
      header_(*memory_.at<Header>(0)),
      states_(memory_.at<AtomicWord>(kHeaderBytes)) {
  static_assert(sizeof(Header) <= kHeaderBytes);
  if (!count_) throw std::invalid_argument("a slab needs room for a slot");
}

bool Slab::attach(int fd, std::uint32_t pid) {
  for (int bit = 0; bit < kPinBits; ++bit) {
    if (set_lock(fd, bit, F_WRLCK)) {
      pin_bit_ = 1ULL << bit;
      header_.pids[bit] = pid;
      pins_.resize(count_);
      clear_everywhere(pin_bit_);  // The bit's last owner may have been killed.
      return true;
    }
  }
  return false;
}

std::optional<std::size_t> Slab::allocate() {
  const auto slot = claim(pin_bit_);
  if (slot) ++pins_.at(*slot);
  return slot;
}

void Slab::pin(std::size_t slot) {
  if (!pins_.at(slot)++) states_[slot] |= pin_bit_;
  note_use();
}

void Slab::unpin(std::size_t slot) {
  // The slot that was freed last is the likeliest to be in the processor's cache.
  if (!--pins_[slot] && !(states_[slot] &= ~pin_bit_)) {
    header_.hint.store(slot, std::memory_order_relaxed);
  }
}

void Slab::set_live(std::size_t slot, bool live) {
  if (live) {
    state(slot) |= kLive;
  } else {
    state(slot) &= ~(kLive | kMarked);
  }
}

std::optional<std::size_t> Slab::take() { return claim(kLive); }

void Slab::keep(std::size_t slot) { state(slot) |= kKept; }

std::size_t Slab::free_slots() const { return std::count(states_, states_ + count_, 0U); }

std::map<std::size_t, std::vector<std::uint32_t>> Slab::readers() const {
  std::map<std::size_t, std::vector<std::uint32_t>> pids;
  for (std::size_t slot = 0; slot < count_; ++slot) {
    for (std::uint64_t pins = states_[slot] & kPins; pins; pins &= pins - 1) {
      pids[slot].push_back(header_.pids[__builtin_ctzll(pins)] & INT32_MAX);
    }
  }
  return pids;
}

std::vector<std::uint32_t> Slab::reader_pids() const {
  std::uint64_t pins = 0;
  for (std::size_t slot = 0; slot < count_; ++slot) pins |= states_[slot] & kPins;
  std::vector<std::uint32_t> pids;
  for (; pins; pins &= pins - 1) pids.push_back(header_.pids[__builtin_ctzll(pins)] & INT32_MAX);
  return pids;
}

std::vector<std::size_t> Slab::held_slots() const {
  std::vector<std::size_t> held;
  for (std::size_t slot = 0; slot < count_; ++slot) {
    if (states_[slot] & (kPins | kKept)) held.push_back(slot);
  }
  return held;
}

void Slab::drop_stale_pins(int fd) {
  std::uint64_t seen = 0, stale = 0;
  for (std::size_t slot = 0; slot < count_; ++slot) seen |= states_[slot];
  for (int bit = 0; bit < kPinBits; ++bit) {
    if (seen >> bit & 1 && set_lock(fd, bit, F_WRLCK)) stale |= 1ULL << bit;
  }
  if (stale) clear_everywhere(stale);
  for (int bit = 0; bit < kPinBits; ++bit) {
    if (stale >> bit & 1) set_lock(fd, bit, F_UNLCK);
  }
}

// A writer pins its slot until the directory refers to it, so such a slot is never marked.
std::string Slab::mark() {
  std::string pinned((count_ + 7) / 8, 0);
  for (std::size_t slot = 0; slot < count_; ++slot) {
    std::uint64_t seen = states_[slot];
    if ((seen & ~kKept) == kLive) states_[slot].compare_exchange_strong(seen, seen | kMarked);
    if (seen & kPins) pinned[slot / 8] |= 1 << slot % 8;
  }
  return pinned;
}

void Slab::collect(std::string_view referenced, const std::vector<std::size_t>& kept) {
  std::vector<bool> is_kept(count_);
  for (const std::size_t slot : kept) is_kept.at(slot) = true;
  for (std::size_t slot = 0; slot < count_; ++slot) {
    std::uint64_t seen = states_[slot], wanted = seen;
    if (!is_kept[slot]) {
      wanted &= ~kKept;
      // A slot that is in use stays marked, which saves writing to it at the next sweep.
      if (seen & kMarked && !referenced.at(slot)) wanted &= ~(kLive | kMarked);
    }
    if (wanted != seen) states_[slot].compare_exchange_strong(seen, wanted);
  }
}

bool Slab::reset_used() { return header_.used.exchange(0); }

bool Slab::close() {
  for (std::size_t slot = 0; slot < count_; ++slot) {
    std::uint64_t free = 0;
    if (!states_[slot].compare_exchange_strong(free, kLive)) {
      while (slot--) states_[slot] &= ~kLive;
      return false;
    }
  }
  return true;
}

std::optional<std::size_t> Slab::claim(std::uint64_t state) {
  std::size_t slot = header_.hint.load(std::memory_order_relaxed) % count_;
  for (std::size_t tried = 0; tried < count_; ++tried) {
    std::uint64_t free = 0;
    const std::size_t next = slot + 1 == count_ ? 0 : slot + 1;
    if (!states_[slot] && states_[slot].compare_exchange_strong(free, state)) {
      header_.hint.store(next, std::memory_order_relaxed);
      note_use();
      return slot;
    }
    slot = next;
  }
  return std::nullopt;
}

void Slab::clear_everywhere(std::uint64_t bits) {
  for (std::size_t slot = 0; slot < count_; ++slot) {
    if (states_[slot] & bits) states_[slot] &= ~bits;
  }
}

AtomicWord& Slab::state(std::size_t slot) const {
  if (slot >= count_) throw std::out_of_range("the slab has no such slot");
  return states_[slot];
}

void Slab::note_use() {
  if (!header_.used.load(std::memory_order_relaxed)) header_.used = 1;
}

}  // namespace memlease

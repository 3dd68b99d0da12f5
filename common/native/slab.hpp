// A slab: shared memory that is divided into equal slots, each of which holds one small value.
//
// Each slot has a state word. One bit says that the directory may refer to the slot, and each
// process that maps the slab has another bit, which pins the slot. A slot is free if its word is 0.
//
// A process owns pin bit k for as long as it holds a lock on byte k of the slab's memfd. The lock
// belongs to the open file description, so the kernel drops it only when the process and its forked
// children have all unmapped the slab. Nobody ever waits for such a lock.
#pragma once

#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "shared_mapping.hpp"

namespace memlease {

class Slab {
 public:
  static constexpr std::size_t kMaxSlots = 1 << 16;
  static constexpr int kPinBits = 61;

  // Returns the size of the slots in which a value of `size` bytes is stored.
  static std::size_t slot_size_for(std::size_t size);
  // Returns the size of a slab with `count` slots.
  static std::size_t size_for(std::size_t slot_size, std::size_t count);
  // Returns how many slots a slab of `size` bytes has.
  static std::size_t count_in(std::size_t size, std::size_t slot_size);

  Slab(int fd, std::size_t size, std::size_t slot_size, bool populate);

  std::size_t count() const { return count_; }
  std::size_t slot_size() const { return slot_size_; }
  std::size_t offset_of(std::size_t slot) const { return first_offset_ + slot * slot_size_; }
  char* address_of(std::size_t slot) const { return memory_.at<char>(offset_of(slot)); }

  // For clients. The caller serialises these calls within its process.

  // Takes a pin bit, and returns false if none is left. `fd` is the descriptor that was mapped.
  bool attach(int fd, std::uint32_t pid);
  // Finds a free slot, and pins it.
  std::optional<std::size_t> allocate();
  // Pins a slot, whatever it holds. The caller then checks that the directory still refers to it.
  void pin(std::size_t slot);
  void unpin(std::size_t slot);
  // Says whether the directory may refer to a slot, which the caller has pinned.
  void set_live(std::size_t slot, bool live);

  // For the daemon, which takes no pin bit and runs on one thread.

  // Finds a free slot, and makes it live.
  std::optional<std::size_t> take();
  // Keeps a slot that a client has pinned, for as long as `collect` is told that it is in use.
  void keep(std::size_t slot);
  std::size_t free_slots() const;
  // Returns, for each pinned slot, the pids that its pinners have given.
  std::map<std::size_t, std::vector<std::uint32_t>> readers() const;
  // Returns the pids of all the pinners.
  std::vector<std::uint32_t> reader_pids() const;
  // Returns the slots that are pinned or kept.
  std::vector<std::size_t> held_slots() const;
  // Removes the pins of processes that have gone.
  void drop_stale_pins(int fd);
  // Marks the live slots that nobody is working on. Call it before the directory is scanned.
  // Returns a bit for each slot that is pinned, as in `SlotSets`.
  std::string mark();
  // Frees the marked slots that are not in use.
  void collect(std::string_view referenced, const std::vector<std::size_t>& kept);
  // Returns whether any slot was pinned or taken since the last call.
  bool reset_used();
  // Takes every slot, so that the slab can be freed. Changes nothing unless all are free.
  bool close();

 private:
  struct Header {
    AtomicWord hint;  // Where to start looking for a free slot.
    AtomicWord used;
    std::atomic<std::uint32_t> pids[kPinBits];  // Of the owner of each pin bit.
  };

  std::optional<std::size_t> claim(std::uint64_t state);
  void clear_everywhere(std::uint64_t bits);
  AtomicWord& state(std::size_t slot) const;
  void note_use();

  SharedMapping memory_;
  const std::size_t slot_size_, count_, first_offset_;
  Header& header_;
  AtomicWord* const states_;
  std::uint64_t pin_bit_ = 0;
  std::vector<std::uint32_t> pins_;  // How many times this process has pinned each slot.
};

}  // namespace memlease

// The page of shared memory that implements the barrier between a group's ranks on one node.
//
// The page uses no locks, so a process that is stopped or killed at any instruction cannot leave it
// locked. A single atomic word holds the generation (the number of completed rounds), the count of
// arrivals, and whether the group is broken. A round therefore either completes or fails, and never
// both.
//
// Each rank has an entry on the page, and the last entry belongs to the node's relay. An entry
// contains a robust futex, which a dedicated thread holds. The kernel marks the futex as soon as
// that thread dies, which is before it frees the process's memory and long before it closes the
// process's descriptors.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <string_view>
#include <tuple>
#include <vector>

namespace memlease {

enum Outcome {
  kReleased,  // The round has completed.
  kPending,   // The round is still open: the wait timed out, or a signal interrupted it.
  kBroken,
  kDeath,     // The holder of an entry has died, and the group is not yet marked as broken.
  kMismatch,  // Another rank made a different call in this round, so this rank did not arrive.
};

// A copy of an entry: its index, whether its holder is alive, its status, the number of rounds that
// it has entered, and the CLOCK_MONOTONIC time at which it entered the last round.
using EntryView = std::tuple<int, bool, int, std::uint64_t, double>;

class Page {
 public:
  static constexpr std::size_t kLabelBytes = 2048;  // Reserved for Python at the start of the page.
  // Returns the size in bytes of the page for `size` ranks.
  static std::size_t span(int size);

  // Maps a file of at least span(size) bytes, which must have been created full of zeros. The last
  // rank to arrive completes a round, unless the page is `relayed`, in which case the relay does.
  Page(int fd, int size, bool relayed);
  // Creates a private page from a copy of such a file, for observers. Mapping the file itself would
  // crash an observer if the owner truncated the file.
  Page(std::string_view copy, int size);
  Page(const Page&) = delete;
  ~Page();

  // Takes the entry at `index`. Returns false if the entry is already taken.
  bool join(int index);
  // Leaves this process's entry. With `vacate` the entry becomes free again, and without it the
  // other ranks see a death.
  void leave(bool vacate);
  // Returns whether this object is a forked child's copy, which has no entry and must not be used.
  bool inherited() const;

  // Enters the current round, and waits as `wait` does.
  Outcome arrive(std::uint32_t call, double seconds);
  // Waits up to `seconds` for the round that this rank has entered to complete.
  Outcome wait(double seconds);
  // Marks the group as broken by the entry at `index`. It does nothing if the group is already
  // broken, or if `generation` is given and that round has completed.
  void fail(int index, std::optional<std::uint64_t> generation);

  // Completes the current round. Only the relay calls it.
  void release();
  // Sets the number of arrivals at which the ranks wake the relay.
  void expect(std::uint32_t arrivals);

  // To wait for any other condition, read `wakeup_count`, check the condition, and pass the count
  // to `pause`. It returns when the count changes, a holder dies, a signal arrives or time runs
  // out.
  std::uint32_t wakeup_count() const;
  void pause(std::uint32_t seen, double seconds);
  void set_status(int index, int status);

  std::uint64_t generation() const;
  // Returns the call that the first rank to arrive made in the latest round.
  std::uint32_t call() const;
  // Returns the index of the entry that broke the group, if the group is broken.
  std::optional<int> broken_by() const;
  int status(int index) const;
  std::vector<EntryView> entries() const;  // Returns the entries that are taken.

 private:
  struct Wakeup;
  struct Header;
  struct Entry;
  class FutexOwner;

  Entry& entry(int index) const;
  Wakeup& wakeup() const;
  void spin_then_yield();
  bool sleep(std::uint32_t seen, double seconds) const;
  bool anyone_died() const;
  Outcome outcome() const;

  const int size_;
  const bool relayed_;
  const unsigned forks_;
  const int spins_;
  Header* const header_;
  int index_ = -1;
  std::uint64_t entered_ = 0;
  double yield_from_ = 0;
  std::unique_ptr<FutexOwner> owner_;
};

}  // namespace memlease

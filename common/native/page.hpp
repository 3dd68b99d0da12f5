// The shared page on which the ranks of one node meet.
//
// Nothing here takes a lock, so a process that is stopped or killed at any instruction holds up
// nobody. One word has the generation, the arrivals, and whether the group is broken: a round
// therefore ends or fails, and never both.
//
// Each rank has a seat, and after them comes one for the node's relay. A seat is a robust futex,
// held by a thread that does nothing else. The kernel marks it as soon as that thread is gone,
// which is before it frees the process's memory and long before it closes its descriptors.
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
  kReleased,  // The round is over.
  kPending,   // Not yet: the time is up, or a signal came.
  kBroken,
  kDeath,     // A seat's holder has died, and nobody has broken the group yet.
  kMismatch,  // Another rank made a different call in this round. This one has not arrived.
};

// A seat's index, whether its holder lives, its status, the rounds that it has entered, and when
// it entered the last, by CLOCK_MONOTONIC.
using EntryView = std::tuple<int, bool, int, std::uint64_t, double>;

class Page {
 public:
  static constexpr std::size_t kLabelBytes = 2048;  // At the start, and not used here.
  static std::size_t span(int size);

  // Maps a file of at least span(size) bytes, which were zero at first. The last arrival ends a
  // round, unless it is `relayed`.
  Page(int fd, int size, bool relayed);
  // For onlookers: over a copy of such a file, which its owner cannot cut short under them.
  Page(std::string_view copy, int size);
  Page(const Page&) = delete;
  ~Page();

  // False if the seat is taken.
  bool join(int index);
  // A seat that is left counts as a death, unless it is vacated.
  void leave(bool vacate);
  // Whether this is a forked child's copy, which has no seat and must touch nothing.
  bool inherited() const;

  // Enters the current round, and waits as `wait` does.
  Outcome arrive(std::uint32_t call, double seconds);
  Outcome wait(double seconds);
  // Breaks the group in this seat's name, unless it is broken or `generation` is over.
  void fail(int author, std::optional<std::uint64_t> generation);

  // For the relay.
  void release();
  void expect(std::uint32_t arrivals);  // At which it is woken.

  // To wait for anything else: take a ticket, look, and pause until the ticket is out of date.
  std::uint32_t ticket() const;
  void pause(std::uint32_t ticket, double seconds);
  void set_status(int index, int status);

  std::uint64_t generation() const;
  std::uint32_t call() const;
  std::optional<int> author() const;  // Of the break.
  int status(int index) const;
  std::vector<EntryView> entries() const;  // Those that are taken.

 private:
  struct Wakeup;
  struct Header;
  struct Entry;
  class FutexOwner;

  Entry& entry(int index) const;
  Wakeup& wakeup() const;
  void linger();
  bool sleep(std::uint32_t ticket, double seconds) const;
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

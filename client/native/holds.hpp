// What a lease holds, with the descriptors that bring its memory back to a restarted daemon.
//
// It is native because threads without the GIL take and release holds too.
#pragma once

#include <map>
#include <optional>
#include <vector>

#include "chunk.hpp"

namespace memlease {

using HoldId = std::int64_t;

class Holds {
 public:
  ~Holds() { clear(); }

  // The size is zero for all but a heap's holds. A hold that is there already stays as it is.
  void add(HoldId id, Size size);
  // Keeps a copy of the descriptor, unless the process has too few and it is not `essential`.
  void keep(HoldId id, int fd, bool essential);
  // Takes `size` bytes off a budget, and gives what is left. With zero it removes any hold.
  Size give_up(HoldId id, Size size);
  void clear();
  // Whether all leases together have kept seven eighths of the descriptors that they may.
  static bool is_short_of_descriptors();

  std::optional<Size> size_of(HoldId id) const;
  // A new one, for the caller to close.
  std::optional<int> descriptor(HoldId id) const;
  std::vector<HoldId> ids() const;

 private:
  struct Hold {
    Size size = 0;
    int fd = -1;
  };
  static void close_descriptor(const Hold& hold);

  std::map<HoldId, Hold> holds_;  // Under `heaps_mutex`, which a fork leaves unlocked.
};

}  // namespace memlease

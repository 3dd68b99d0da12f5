#include "holds.hpp"

#include <fcntl.h>
#include <sys/resource.h>
#include <unistd.h>

#include "usage.hpp"

namespace memlease {
namespace {

constexpr rlim_t kLimitDivisor = 4;  // Holds use at most 1/4 of the soft limit on descriptors.
rlim_t kept_descriptors = 0;  // The total for all leases.

// Duplicates `fd` to a number above the soft limit, which leaves the lower numbers to the program.
// Returns -1 on failure. The limit is raised only for the call, because a higher limit would break
// programs that use select(). The copy stays valid afterwards.
int copy_above_limit(int fd, const rlimit& limit) {
  const rlimit raised{limit.rlim_max, limit.rlim_max};
  if (limit.rlim_cur == limit.rlim_max || setrlimit(RLIMIT_NOFILE, &raised) != 0) return -1;
  const int copy = fcntl(fd, F_DUPFD_CLOEXEC, static_cast<int>(limit.rlim_cur));
  setrlimit(RLIMIT_NOFILE, &limit);
  return copy;
}

}  // namespace

void Holds::add(HoldId id, Size size) {
  const std::lock_guard lock(heaps_mutex);
  holds_.try_emplace(id, Hold{size});
}

void Holds::keep(HoldId id, int fd, bool essential) {
  const std::lock_guard lock(heaps_mutex);
  Hold& hold = holds_[id];
  if (hold.fd >= 0) return;
  rlimit limit;
  getrlimit(RLIMIT_NOFILE, &limit);
  const bool within_share = kept_descriptors < limit.rlim_cur / kLimitDivisor;
  if (essential || within_share) hold.fd = fcntl(fd, F_DUPFD_CLOEXEC, 0);
  if (hold.fd < 0) hold.fd = copy_above_limit(fd, limit);
  kept_descriptors += hold.fd >= 0;
}

Size Holds::remove(HoldId id, Size size) {
  const std::lock_guard lock(heaps_mutex);
  const auto found = holds_.find(id);
  if (found == holds_.end()) return 0;
  if (size && size < found->second.size) return found->second.size -= size;
  close_descriptor(found->second);
  holds_.erase(found);
  return 0;
}

void Holds::clear() {
  const std::lock_guard lock(heaps_mutex);
  for (const auto& entry : holds_) close_descriptor(entry.second);
  holds_.clear();
}

bool Holds::is_short_of_descriptors() {
  rlimit limit;
  getrlimit(RLIMIT_NOFILE, &limit);
  const rlim_t allowed = limit.rlim_cur / kLimitDivisor + (limit.rlim_max - limit.rlim_cur);
  const std::lock_guard lock(heaps_mutex);
  return kept_descriptors >= allowed - allowed / 8;
}

std::optional<Size> Holds::size_of(HoldId id) const {
  const std::lock_guard lock(heaps_mutex);
  const auto found = holds_.find(id);
  return found == holds_.end() ? std::nullopt : std::optional(found->second.size);
}

std::optional<int> Holds::descriptor(HoldId id) const {
  const std::lock_guard lock(heaps_mutex);
  const auto found = holds_.find(id);
  const int copy = found == holds_.end() ? -1 : fcntl(found->second.fd, F_DUPFD_CLOEXEC, 0);
  return copy < 0 ? std::nullopt : std::optional(copy);
}

std::vector<HoldId> Holds::ids() const {
  const std::lock_guard lock(heaps_mutex);
  std::vector<HoldId> ids;
  for (const auto& entry : holds_) ids.push_back(entry.first);
  return ids;
}

void Holds::close_descriptor(const Hold& hold) {
  if (hold.fd < 0) return;
  close(hold.fd);
  --kept_descriptors;
}

}  // namespace memlease

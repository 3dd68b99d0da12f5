// The account of the memory that PyTorch takes from the CUDA driver itself, on one device.
//
// The daemon grants a budget before each allocation, and gets it back after each free. While there
// is no daemon an allocation goes ahead on credit, as far as the lease's own quota allows, and
// Python has it charged later.
#pragma once

#include <atomic>
#include <memory>

#include "lease.hpp"
#include "usage.hpp"

namespace memlease {

class Budget {
 public:
  // Who pays.
  struct Account {
    std::shared_ptr<Lease> lease;
    std::string device;
    Size granule = 1;
    std::atomic<std::int64_t>* live_counter = nullptr;
    Size limit = ~Size{0};  // On credit.
  };

  explicit Budget(Slot slot) : slot_(slot) {}

  // Gives the earlier lease everything back. The new one, if any, owes for all that is in use.
  void move_to(Account account);

  // Throws a Refusal. `may_retry` says that PyTorch empties its cache after a first one.
  // False if it is on credit.
  bool charge(Size size, bool may_retry);
  void refund(Size size);
  // Gives back what is granted and not in use.
  void trim();
  // Asks for what was taken on credit.
  void settle();

  // Enters a charged allocation in the profile, or with `Log::Freed` its end.
  void log(Log::Kind kind, Address address, Size size) const;
  // How much of what is in use lies idle in PyTorch's cache.
  void set_idle(Size size);
  // What is in use or, if that is more, granted.
  Size size() const { return std::max<Size>(used_, granted_); }

  // The threads that wait for the daemon inside PyTorch's allocator, which is locked meanwhile.
  static inline std::atomic<int> waiting{0};

 private:
  void obtain(Size missing, Size block_size, bool will_retry);
  void release_beyond(Size kept);
  void count(std::int64_t used, std::int64_t idle, std::int64_t granted);

  const Slot slot_;
  std::mutex mutex_;  // Held across calls of the daemon, so never taken with the GIL.
  Account account_;
  std::vector<Lease::Grant> grants_;
  bool was_refused_ = false;
  // These change under `heaps_mutex`.
  std::atomic<Size> used_{0}, granted_{0};
  std::int64_t idle_ = 0;
};

// Counts this thread in `Budget::waiting`.
struct Waiting {
  Waiting() { ++Budget::waiting; }
  ~Waiting() { --Budget::waiting; }
};

}  // namespace memlease

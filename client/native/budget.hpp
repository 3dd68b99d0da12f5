// Accounting for the memory that PyTorch allocates directly from the CUDA driver, on one device.
//
// The daemon grants a budget before each allocation, and the budget is released after each free.
// While no daemon is running, an allocation goes ahead "on credit": without a grant, up to the
// lease's quota. Python has those bytes charged once a daemon is running again.
#pragma once

#include <atomic>
#include <memory>

#include "lease.hpp"
#include "usage.hpp"

namespace memlease {

class Budget {
 public:
  // The lease and the device that the memory is charged to.
  struct Account {
    std::shared_ptr<Lease> lease;
    std::string device;
    Size granule = 1;
    std::atomic<std::int64_t>* live_counter = nullptr;
    Size limit = ~Size{0};  // The most that the process may use while it allocates on credit.
  };

  explicit Budget(Slot slot) : slot_(slot) {}

  // Releases all grants of the previous lease, and switches to `account`. The bytes in use are then
  // on credit until they are charged to the new lease, if there is one.
  void move_to(Account account);

  // Charges `size` bytes, or throws AllocationError. Returns false if some bytes are on credit.
  // `may_retry` means that PyTorch empties its cache and tries again after a first failure.
  bool charge(Size size, bool may_retry);
  void refund(Size size);
  // Releases the bytes that are granted but not in use.
  void trim();
  // Requests a grant for the bytes that were allocated on credit.
  void charge_credit();

  // Records a charged allocation in the profiler's log, or its free if `kind` is `Log::Freed`.
  void log(Log::Kind kind, Address address, Size size) const;
  // Sets how many of the bytes in use are idle in PyTorch's cache.
  void set_idle(Size size);
  // Returns the bytes in use or the bytes granted, whichever is larger.
  Size size() const { return std::max<Size>(used_, granted_); }

  // The number of threads that wait for the daemon while they hold PyTorch's allocator lock.
  static inline std::atomic<int> waiting{0};

 private:
  void request_grants(Size missing, Size block_size, bool will_retry);
  void release_beyond(Size kept);
  void count(std::int64_t used, std::int64_t idle, std::int64_t granted);

  const Slot slot_;
  std::mutex mutex_;  // Held during calls to the daemon, so never lock it while holding the GIL.
  Account account_;
  std::vector<Lease::Grant> grants_;
  bool was_refused_ = false;
  // These change under `heaps_mutex`.
  std::atomic<Size> used_{0}, granted_{0};
  std::int64_t idle_ = 0;
};

// Counts the calling thread in `Budget::waiting` for the lifetime of this object.
struct WaitingScope {
  WaitingScope() { ++Budget::waiting; }
  ~WaitingScope() { --Budget::waiting; }
};

}  // namespace memlease

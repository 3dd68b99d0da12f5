// Makes the Allocate and Release calls over the local socket, for threads that must not run Python.
//
// PyTorch allocates while it holds its allocator's lock, and also from OpenMP threads. Another
// thread may hold the GIL while it waits for that lock or for those threads, so acquiring the GIL
// during the allocation could deadlock.
//
// Python opens the lease, reconnects it when the daemon restarts, and passes each new token to
// `connect`.
#pragma once

#include <unistd.h>

#include <condition_variable>
#include <memory>
#include <mutex>
#include <set>
#include <string>

#include "holds.hpp"

namespace memlease {

// The exception for an allocation that failed or was refused.
struct AllocationError {
  std::string why;
  bool no_daemon = false;  // The daemon could not be reached, so a retry may succeed.
};

class Lease : public Holds {
 public:
  // The fields of AllocateRequest in memory.proto.
  struct Request {
    std::string device;
    Size needed, preferred, block_size;
    bool budget, will_retry = false;
  };
  struct Grant {
    HoldId hold;
    Size size;
    int fd;  // The caller must close it. It is -1 if the grant is only a budget.
  };

  // The number of attempts to reach a daemon that Python still considers connected.
  static constexpr int kMaxAttempts = 200;
  // The pause between attempts, which gives Python time to notice that the daemon has gone.
  static constexpr std::chrono::milliseconds kPause{5};

  // Sets the socket and token for later calls. A call fails if the daemon sends nothing for
  // `timeout` seconds.
  void connect(std::string socket_path, std::string token, double timeout);
  // Interrupts the calls in progress, and waits for them to return. Afterwards, every grant that
  // was received is in the hold table.
  void disconnect();
  // Ends the lease, so that later calls fail. It does nothing in a forked child, where the mutex
  // may be locked forever.
  void end();
  // Waits up to the timeout for Python to reconnect. Returns whether the lease is connected.
  bool wait_for_daemon();

  // Requests memory, and adds the grants to the hold table. Throws AllocationError on failure.
  std::vector<Grant> allocate(const Request& request);
  // Calls `remove`, and reports the release to the daemon. If no daemon is running, the next daemon
  // learns of the release when Python reconnects.
  void release(HoldId id, Size size) noexcept;

 private:
  class Call;

  const pid_t pid_ = getpid();
  std::mutex mutex_;
  std::condition_variable changed_;
  std::string socket_path_, token_;  // The token is empty while the lease is disconnected.
  double timeout_ = 0;
  bool ended_ = false;
  std::set<int> sockets_;  // The sockets of the calls in progress.
  std::int64_t last_request_id_ = std::int64_t{1} << 62;  // Python's request ids start at 1.
};

// Python's reference to a Lease. Threads without the GIL hold separate shared pointers to it.
struct LeaseHandle : std::shared_ptr<Lease> {
  LeaseHandle() : shared_ptr(std::make_shared<Lease>()) {}
};

}  // namespace memlease

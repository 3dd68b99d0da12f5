// Allocate and Release over the local socket, for a thread that must not run Python.
//
// PyTorch asks for memory while it holds its allocator's lock, and from OpenMP's threads. Another
// thread may hold the GIL and wait for either, so to take the GIL there could deadlock.
//
// Python opens the lease, follows it through the daemon's restarts, and passes on each new token.
#pragma once

#include <unistd.h>

#include <condition_variable>
#include <memory>
#include <mutex>
#include <set>
#include <string>

#include "holds.hpp"

namespace memlease {

// Why there is no memory.
struct Refusal {
  std::string why;
  bool no_daemon = false;  // Nobody answered, so it may be worth asking again.
};

class Lease : public Holds {
 public:
  // As in AllocateRequest.
  struct Request {
    std::string device;
    Size needed, preferred, block_size;
    bool budget, will_retry = false;
  };
  struct Grant {
    HoldId hold;
    Size size;
    int fd;  // The caller's to close. A budget has -1.
  };

  // How often to ask a daemon that Python says is there, and that cannot be reached.
  static constexpr int kMaxAttempts = 200;
  static constexpr std::chrono::milliseconds kPause{5};  // For Python to notice an outage.

  // `patience` is the seconds for which the daemon may be silent.
  void connect(std::string socket_path, std::string token, double timeout);
  // Cuts the calls short, and waits for them. Then every grant that was heard is among the holds.
  void disconnect();
  // Does nothing in a forked child, where the mutex may be locked for good.
  void end();
  // Waits for a daemon, for as long as one may be silent.
  bool wait_for_daemon();

  // Throws a Refusal.
  std::vector<Grant> allocate(const Request& request);
  // As `give_up`, and tells the daemon. If there is none, the next one learns of it from Python.
  void release(HoldId id, Size size) noexcept;

 private:
  class Call;

  const pid_t pid_ = getpid();
  std::mutex mutex_;
  std::condition_variable changed_;
  std::string socket_path_, token_;  // There is no token while there is no daemon.
  double timeout_ = 0;
  bool ended_ = false;
  std::set<int> sockets_;  // Of the calls under way.
  std::int64_t last_request_id_ = std::int64_t{1} << 62;  // Python counts from 1.
};

// Python's reference to one. Threads without the GIL have others.
struct LeaseHandle : std::shared_ptr<Lease> {
  LeaseHandle() : shared_ptr(std::make_shared<Lease>()) {}
};

}  // namespace memlease

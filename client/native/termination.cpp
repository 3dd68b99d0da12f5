// Notes an orderly exit in the leases' counter pages when this process's parent sends it SIGTERM.
//
// `multiprocessing` ends a healthy pool in that way. A Python handler would not do, because it
// waits for a call into C to return. This one ends the process at once, as the signal would have
// done.
#include <nanobind/stl/vector.h>
#include <signal.h>
#include <unistd.h>

#include <atomic>
#include <iterator>
#include <vector>

#include "hooks.hpp"

namespace memlease {
namespace {

std::atomic<Address> notes[64];
std::atomic<pid_t> owner{0};   // A forked child must not write its parent's notes.
std::atomic<pid_t> parent{0};  // Under a fork server, this is not `getppid()`.

void handle(int number, siginfo_t* info, void*) {
  if (owner == getpid() && info->si_pid == parent) {
    for (const auto& note : notes) {
      if (const Address address = note) *reinterpret_cast<volatile char*>(address) = 1;
    }
  }
  signal(number, SIG_DFL);
  raise(number);
}

void note_termination_at(const std::vector<Address>& addresses, pid_t sender) {
  for (std::size_t at = 0; at < std::size(notes); ++at) {
    notes[at] = at < addresses.size() ? addresses[at] : 0;
  }
  owner = getpid();
  parent = sender;
  struct sigaction action;
  sigaction(SIGTERM, nullptr, &action);
  if (action.sa_handler != SIG_DFL) return;
  action.sa_sigaction = handle;
  action.sa_flags = SA_SIGINFO;
  sigaction(SIGTERM, &action, nullptr);
}

}  // namespace

void bind_termination(nb::module_& module) {
  module.def("note_termination_at", note_termination_at);
}

}  // namespace memlease

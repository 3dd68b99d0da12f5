// Prints an explanation to stderr when the program touches a registered range of addresses, such as
// a region that is asleep.
//
// The SIGSEGV handler is installed only while a range is registered. It only prints: every signal
// then goes to the previous handler, or ends the process as it would have done anyway.
#include <signal.h>
#include <ucontext.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cerrno>
#include <cstring>
#include <iterator>

#include "hooks.hpp"

namespace memlease {
namespace {

// A registered range and its message. The handler cannot take a lock, so entries are reused and
// never freed. The GIL guards changes.
struct Entry {
  std::atomic<Address> start{0}, end{0};  // An end of 0 marks an unused entry.
  char message[768];
  std::size_t length = 0;
  Entry* next = nullptr;
};

std::atomic<Entry*> entries{nullptr};
std::atomic<Address> last_explained{0};

// Another library may install a handler that chains to ours, and ours may then be installed again
// on top. To avoid a loop, each installation (a level) has a separate function, which chains to the
// handler that this installation replaced.
using Handler = void(int, siginfo_t*, void*);
template <int kLevel>
void handle(int, siginfo_t*, void*);
constexpr Handler* kHandlers[] = {handle<0>, handle<1>, handle<2>, handle<3>,
                                  handle<4>, handle<5>, handle<6>, handle<7>};
constexpr int kLevels = std::size(kHandlers);
struct sigaction previous[kLevels];
int levels = 0;  // The number of levels in use.

bool is_fault(const siginfo_t& info) { return info.si_code > 0; }

// Returns the address that faulted, or zero. Python's faulthandler forwards a fault by raising the
// signal again without an address. The thread's context then still has the address of its last
// fault.
Address faulting_address(const siginfo_t& info, [[maybe_unused]] const ucontext_t* context) {
  if (is_fault(info)) return reinterpret_cast<Address>(info.si_addr);
  if (!context || info.si_pid != getpid()) return 0;
#if defined(__x86_64__)
  return context->uc_mcontext.gregs[REG_CR2];
#elif defined(__aarch64__)
  return context->uc_mcontext.fault_address;
#else
  return 0;
#endif
}

void explain(Address address) {
  for (const Entry* entry = entries; entry; entry = entry->next) {
    if (address >= entry->end || address < entry->start) continue;
    if (last_explained.exchange(address) == address) return;  // Another level has printed it.
    const int saved = errno;
    [[maybe_unused]] const ssize_t written = write(STDERR_FILENO, entry->message, entry->length);
    errno = saved;
    return;
  }
}

template <int kLevel>
void handle(int number, siginfo_t* info, void* context) {
  if (info) explain(faulting_address(*info, static_cast<ucontext_t*>(context)));
  const struct sigaction& next = previous[kLevel];
  const bool faulted = info && is_fault(*info);
  if (next.sa_handler == SIG_DFL || (next.sa_handler == SIG_IGN && faulted)) {
    signal(number, SIG_DFL);
    // A real fault repeats when the handler returns, so a core file shows the faulting instruction.
    if (!faulted) raise(number);
  } else if (next.sa_handler != SIG_IGN) {
    next.sa_flags & SA_SIGINFO ? next.sa_sigaction(number, info, context) : next.sa_handler(number);
  }
}

// Returns the level of the action's handler, or `kLevels` if the handler is not ours.
int level_of(const struct sigaction& action) {
  return std::find(kHandlers, kHandlers + kLevels, action.sa_sigaction) - kHandlers;
}

void install() {
  struct sigaction action;
  sigaction(SIGSEGV, nullptr, &action);
  if (level_of(action) < kLevels) return;
  if (action.sa_handler == SIG_DFL || action.sa_handler == SIG_IGN) levels = 0;
  if (levels == kLevels) return;
  previous[levels] = action;
  // Keep the mask, stack and flags, so that the previous handler runs exactly as it did before.
  action.sa_sigaction = kHandlers[levels++];
  action.sa_flags |= SA_SIGINFO;
  sigaction(SIGSEGV, &action, nullptr);
}

void uninstall() {
  struct sigaction action;
  sigaction(SIGSEGV, nullptr, &action);
  if (level_of(action) == kLevels) return;  // A later handler may still chain to ours.
  levels = level_of(action);
  sigaction(SIGSEGV, &previous[levels], nullptr);
}

void explain_faults(Address start, Size size, nb::bytes message) {
  Entry* entry = entries;
  while (entry && entry->end) entry = entry->next;
  if (!entry) {
    entry = new Entry;
    entry->next = entries;
    entries = entry;
  }
  entry->length = std::min(message.size(), sizeof entry->message);
  std::memcpy(entry->message, message.c_str(), entry->length);
  entry->start = start;
  entry->end = start + size;
  last_explained = 0;
  install();
}

void forget_faults(Address start) {
  bool found = false, others = false;
  for (Entry* entry = entries; entry; entry = entry->next) {
    if (!entry->end) continue;
    (entry->start == start ? found : others) = true;
    if (entry->start == start) entry->end = 0;
  }
  if (found && !others) uninstall();
}

}  // namespace

void bind_faults(nb::module_& module) {
  module.def("explain_faults", explain_faults);
  module.def("forget_faults", forget_faults);
}

}  // namespace memlease

#include "page.hpp"

#include <linux/futex.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cerrno>
#include <climits>
#include <cstring>
#include <ctime>
#include <future>
#include <stdexcept>
#include <system_error>
#include <thread>

namespace memlease {
namespace {

using Word = std::atomic<std::uint32_t>;
using Wide = std::atomic<std::uint64_t>;
static_assert(Wide::is_always_lock_free && std::atomic<double>::is_always_lock_free);

// The seconds between checks for dead holders. With a relay, the relay checks often on behalf of
// all its ranks, and the ranks check rarely, only to detect the death of the relay.
constexpr double kCheckInterval = 0.02;
constexpr double kCheckIntervalOfRelay = 0.04;
constexpr double kCheckIntervalWithRelay = 0.9;

constexpr int kSpins = 200;  // A few microseconds: about what sleeping would cost.
constexpr int kYields = 8;
constexpr double kSlowYield = 500e-6;
// After a slow yield, stop yielding for 20 times its duration.
constexpr double kYieldBackOff = 20;

// From its highest bits down, the state word holds the generation, the broken flag and a count. The
// count is the number of arrivals or, once the group is broken, the index that broke it.
constexpr int kGenerationShift = 18;
constexpr std::uint64_t kBrokenFlag = 1 << 17;
constexpr std::uint64_t kCountMask = kBrokenFlag - 1;
constexpr std::uint64_t kCallMask = (1 << kGenerationShift) - 1;

std::uint64_t generation_of(std::uint64_t state) { return state >> kGenerationShift; }
std::uint64_t state_for(std::uint64_t generation) { return generation << kGenerationShift; }

std::atomic<unsigned> forks{0};
[[maybe_unused]] const int counting_forks = pthread_atfork(nullptr, nullptr, [] { ++forks; });

double now() {
  timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return time.tv_sec + time.tv_nsec * 1e-9;
}

void relax() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

// Returns how often a rank spins before it yields. With more ranks than cores it does not spin,
// because it would take a core from the rank that it is waiting for.
int spins_for(int size, bool relayed) {
  cpu_set_t cores;
  if (relayed || sched_getaffinity(0, sizeof cores, &cores)) return 0;
  return size <= CPU_COUNT(&cores) ? kSpins : 0;
}

void* map(int fd, int size) {
  int flags = fd < 0 ? MAP_PRIVATE | MAP_ANONYMOUS : MAP_SHARED;
  void* memory = mmap(nullptr, Page::span(size), PROT_READ | PROT_WRITE, flags, fd, 0);
  if (memory == MAP_FAILED) throw std::system_error(errno, std::generic_category());
  return memory;
}

}  // namespace

struct Page::Wakeup {
  Word count;
  Word sleepers;

  void notify() {
    ++count;
    if (sleepers) syscall(SYS_futex, &count, FUTEX_WAKE, INT_MAX, nullptr, nullptr, 0);
  }

  // Sleeps until the count differs from `seen`, for at most `seconds`, which must be below one.
  // Returns false if a signal interrupted the sleep.
  bool sleep(std::uint32_t seen, double seconds) {
    timespec limit{0, static_cast<long>(std::max(seconds, 0.0) * 1e9)};
    ++sleepers;
    long result = syscall(SYS_futex, &count, FUTEX_WAIT, seen, &limit, nullptr, 0);
    --sleepers;
    return result == 0 || errno != EINTR;
  }
};

struct alignas(64) Page::Header {
  char label[kLabelBytes];
  Wide state;
  Wide call;  // The first arrival's call in the low bits, and its round number in the high bits.
  Wakeup ranks;
  Wakeup relay;
  Word expected;
};

struct Page::Entry {
  Word holder;  // 0, a thread's id, or FUTEX_OWNER_DIED.
  Word status;
  Wide entered;
  std::atomic<double> since;
};

// A thread that holds an entry's robust futex for the lifetime of this object. It registers its own
// robust list with the kernel instead of using a pthread mutex, because the layout of a mutex
// depends on the C library, and the ranks may be in different containers.
class Page::FutexOwner {
 public:
  explicit FutexOwner(Word& holder) {
    sigset_t all, before;  // Block all signals in the new thread, which cannot handle them.
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    try {
      thread_ = std::thread([this, &holder] { hold(holder); });
    } catch (...) {
      pthread_sigmask(SIG_SETMASK, &before, nullptr);
      throw;
    }
    pthread_sigmask(SIG_SETMASK, &before, nullptr);
  }

  ~FutexOwner() {
    leave_.set_value();
    thread_.join();
  }

  int error() { return error_future_.get(); }

 private:
  void hold(Word& holder) {
    pthread_setname_np(pthread_self(), "memlease-entry");
    head_.list.next = &head_.list;
    head_.futex_offset =
        reinterpret_cast<std::intptr_t>(&holder) - reinterpret_cast<std::intptr_t>(&entry_);
    if (syscall(SYS_set_robust_list, &head_, sizeof head_)) return error_.set_value(errno);
    head_.list_op_pending = &entry_;
    std::uint32_t nobody = 0;
    bool joined = holder.compare_exchange_strong(nobody, syscall(SYS_gettid));
    if (joined) head_.list.next = &entry_;
    std::atomic_signal_fence(std::memory_order_seq_cst);
    head_.list_op_pending = nullptr;
    error_.set_value(joined ? 0 : EBUSY);
    leave_future_.wait();
  }

  robust_list_head head_{};
  robust_list entry_{&head_.list};
  std::promise<int> error_;
  std::promise<void> leave_;
  std::future<int> error_future_ = error_.get_future();
  std::future<void> leave_future_ = leave_.get_future();
  std::thread thread_;
};

std::size_t Page::span(int size) {
  if (size < 1 || static_cast<std::uint64_t>(size) >= kCountMask) {
    throw std::invalid_argument("the number of ranks is out of range");
  }
  return sizeof(Header) + (size + 1) * sizeof(Entry);
}

Page::Page(int fd, int size, bool relayed)
    : size_(size),
      relayed_(relayed),
      forks_(forks),
      spins_(spins_for(size, relayed)),
      header_(static_cast<Header*>(map(fd, size))) {}

Page::Page(std::string_view copy, int size) : Page(-1, size, false) {
  std::memcpy(static_cast<void*>(header_), copy.data(), std::min(copy.size(), span(size)));
}

Page::~Page() {
  leave(false);
  munmap(header_, span(size_));
}

bool Page::join(int index) {
  auto owner = std::make_unique<FutexOwner>(entry(index).holder);
  int error = owner->error();
  if (error == EBUSY) return false;
  if (error) throw std::system_error(error, std::generic_category());
  owner_ = std::move(owner);
  index_ = index;
  return true;
}

void Page::leave(bool vacate) {
  if (inherited()) static_cast<void>(owner_.release());  // The thread exists only in the parent.
  if (owner_ && vacate) {
    entry(index_).status = 0;
    entry(index_).holder = 0;
  }
  owner_.reset();
}

bool Page::inherited() const { return forks_ != forks.load(std::memory_order_relaxed); }

Outcome Page::arrive(std::uint32_t call, double seconds) {
  Header& header = *header_;
  std::uint64_t state = header.state;
  if (state & kBrokenFlag) return kBroken;
  entered_ = generation_of(state) + 1;

  std::uint64_t ours = state_for(entered_) | (call & kCallMask), first = header.call;
  if (generation_of(first) != entered_ && header.call.compare_exchange_strong(first, ours)) {
    first = ours;
  }
  if (first != ours) return kMismatch;

  Entry& own = entry(index_);
  // A second Ctrl-C can stop an interrupted rank from breaking the group. If that rank arrives
  // again in the same round, it must not be counted twice.
  if (own.entered == entered_) return wait(seconds);
  own.since.store(now(), std::memory_order_relaxed);
  own.entered.store(entered_, std::memory_order_release);
  bool last;
  do {
    // The relay may already have seen this rank's entry and completed the round.
    if (state & kBrokenFlag || generation_of(state) == entered_) return outcome();
    last = !relayed_ && (state & kCountMask) + 1 == static_cast<std::uint64_t>(size_);
    if (last && anyone_died()) return kDeath;
  } while (!header.state.compare_exchange_weak(state, last ? state_for(entered_) : state + 1));

  if (last) {
    header.ranks.notify();
    return kReleased;
  }
  if (relayed_ && (state & kCountMask) + 1 >= header.expected) header.relay.notify();
  if (!relayed_) spin_then_yield();
  return wait(seconds);
}

Outcome Page::wait(double seconds) {
  for (double deadline = now() + seconds;; seconds = deadline - now()) {
    std::uint32_t seen = this->wakeup_count();
    if (outcome() != kPending) return outcome();
    bool undisturbed = seconds > 0 && sleep(seen, seconds);
    if (outcome() != kPending) return outcome();
    if (anyone_died()) return kDeath;
    if (!undisturbed) return kPending;
  }
}

// Waits briefly without sleeping, because a sleep and a wake-up cost several times as much as
// spinning or yielding. A yield can lose the core to an unrelated process for a whole time slice,
// so after a slow yield the rank stops yielding for a while.
void Page::spin_then_yield() {
  for (int spin = 0; spin < spins_ && outcome() == kPending; ++spin) relax();
  double before = entry(index_).since.load(std::memory_order_relaxed);
  for (int yield = 0; yield < kYields && before >= yield_from_ && outcome() == kPending; ++yield) {
    sched_yield();
    double after = now();
    if (after - before > kSlowYield) yield_from_ = after + kYieldBackOff * (after - before);
    before = after;
  }
}

void Page::fail(int index, std::optional<std::uint64_t> generation) {
  std::uint64_t state = header_->state;
  do {
    if (state & kBrokenFlag || (generation && *generation != generation_of(state))) return;
  } while (!header_->state.compare_exchange_weak(
      state, state_for(generation_of(state)) | kBrokenFlag | (index & kCountMask)));
  header_->ranks.notify();
  header_->relay.notify();
}

void Page::release() {
  std::uint64_t state = header_->state;
  do {
    if (state & kBrokenFlag) return;
  } while (!header_->state.compare_exchange_weak(state, state_for(generation_of(state) + 1)));
  header_->ranks.notify();
}

void Page::expect(std::uint32_t arrivals) { header_->expected = arrivals; }

std::uint32_t Page::wakeup_count() const { return wakeup().count; }

void Page::pause(std::uint32_t seen, double seconds) {
  for (double deadline = now() + seconds; seconds > 0; seconds = deadline - now()) {
    if (!sleep(seen, seconds) || this->wakeup_count() != seen || anyone_died()) return;
  }
}

void Page::set_status(int index, int status) {
  entry(index).status = status;
  (index_ == size_ ? header_->ranks : header_->relay).notify();
}

std::uint64_t Page::generation() const { return generation_of(header_->state); }

std::uint32_t Page::call() const { return header_->call & kCallMask; }

std::optional<int> Page::broken_by() const {
  std::uint64_t state = header_->state;
  if (state & kBrokenFlag) return state & kCountMask;
  return std::nullopt;
}

int Page::status(int index) const { return entry(index).status; }

std::vector<EntryView> Page::entries() const {
  std::vector<EntryView> taken;
  for (int index = 0; index <= size_; ++index) {
    const Entry& each = entry(index);
    if (std::uint32_t holder = each.holder) {
      // Read before `since`, so that the time is at least as recent as the round.
      std::uint64_t entered = each.entered;
      taken.emplace_back(index, !(holder & FUTEX_OWNER_DIED), each.status, entered, each.since);
    }
  }
  return taken;
}

Page::Entry& Page::entry(int index) const {
  if (index < 0 || index > size_) throw std::out_of_range("no such entry");
  return reinterpret_cast<Entry*>(header_ + 1)[index];
}

Page::Wakeup& Page::wakeup() const { return index_ == size_ ? header_->relay : header_->ranks; }

bool Page::sleep(std::uint32_t seen, double seconds) const {
  double interval = !relayed_         ? kCheckInterval
                    : index_ == size_ ? kCheckIntervalOfRelay
                                      : kCheckIntervalWithRelay;
  return wakeup().sleep(seen, std::min(seconds, interval));
}

bool Page::anyone_died() const {
  for (int index = 0; index <= size_; ++index) {
    if (entry(index).holder.load(std::memory_order_relaxed) & FUTEX_OWNER_DIED) return true;
  }
  return false;
}

// Returns the state of the round that this rank has entered. A completed round stays completed,
// even if a faster rank has closed the group since.
Outcome Page::outcome() const {
  std::uint64_t state = header_->state;
  if (generation_of(state) >= entered_) return kReleased;
  return state & kBrokenFlag ? kBroken : kPending;
}

}  // namespace memlease

#include "torch_memory.hpp"

#include <nanobind/stl/string.h>
#include <pthread.h>
#include <sys/eventfd.h>

#include <thread>

#include "address_map.hpp"
#include "driver.hpp"
#include "hooks.hpp"
#include "routes.hpp"

namespace memlease::torch_memory {
namespace {

struct Charge {
  Slot slot;
  Size size;
  Use use;
};

using Charges = std::map<Address, Charge>;

// A forked child starts a new one, since all of this is its parent's.
struct Accounts {
  Accounts() {
    for (Slot slot = 0; slot < kSlots; ++slot) budgets[slot] = std::make_unique<Budget>(slot);
  }
  std::unique_ptr<Budget> budgets[kSlots];
  std::atomic<int> wake_fd{-1};  // An eventfd. It tells Python that a daemon is needed.

  // These are under `routes_mutex`.
  Charges charges;
  std::map<Address, Address> mapped;  // Handles, by where a pluggable allocator has mapped them.
  std::string refusal;
  std::thread::id refused_thread;
};

Accounts* accounts = new Accounts;  // It outlasts the tensors that are freed as the process exits.
auto& in_regions = *new AddressMap<Held>;  // Under `routes_mutex`.

void wake_python() { eventfd_write(accounts->wake_fd, 1); }

// With `routes_mutex`.
void note_refusal(std::string why) {
  accounts->refusal = std::move(why);
  accounts->refused_thread = std::this_thread::get_id();
}

void note_success() {
  if (accounts->refused_thread == std::this_thread::get_id()) accounts->refusal.clear();
}

Budget& budget_of(Slot slot) { return *accounts->budgets[std::clamp(slot, 0, kSlots - 1)]; }

void give_back(const Charge& charge) {
  budget_of(charge.slot).refund(charge.size);
  if (charge.use == Use::Segment) budget_of(charge.slot).trim();
}

// The daemon may ask this very process for memory, and Python has to answer.
template <class Work>
auto letting_python_run(Work work) {
  if (!has_gil()) return work();
  const Waiting waits;
  return without_gil(work);
}

Address take_from_region(PythonHeap* const& region, Slot slot, Size size) {
  const Waiting waits;
  std::unique_lock lock(routes_mutex);
  for (int attempt = 1;; ++attempt) {
    try {
      PythonHeap* heap = region;
      if (!heap || !heap->is_routed || heap->inherited()) {
        throw Refusal{"the region's client is closed: make a new region"};
      }
      if (heap->slot() != slot) throw Refusal{"this pool's region is on another GPU"};
      Chunk* chunk = allocate_unlocked(*heap, std::clamp<Size>(size, 1, Size{1} << 62), lock);
      in_regions.insert(chunk->address, {heap, chunk});
      note_success();
      return chunk->address;
    } catch (const Refusal& refusal) {
      if (refusal.no_daemon && region && attempt < Lease::kMaxAttempts) {
        const auto lease = region->source.lease;
        lock.unlock();
        wake_python();
        const bool is_back = lease->wait_for_daemon();
        lock.lock();
        if (is_back) continue;
      }
      note_refusal(refusal.why);
      return 0;
    }
  }
}

void move_budget(Slot slot, const LeaseHandle* lease, std::string device, Size granule,
                 Address counter, Size limit) {
  Budget::Account account{lease ? std::shared_ptr<Lease>(*lease) : nullptr, std::move(device),
                          granule, reinterpret_cast<std::atomic<std::int64_t>*>(counter), limit};
  without_gil([&] { budget_of(slot).move_to(account); });
}

}  // namespace

bool charge(Slot slot, Size size, Use use, const std::function<Address()>& allocate) {
  try {
    if (slot >= kSlots) throw Refusal{"only a process's first 64 GPUs are served"};
    const bool may_retry = use == Use::Segment && slot >= kFirstGpu;
    if (!letting_python_run([&] { return budget_of(slot).charge(size, may_retry); })) wake_python();
  } catch (const Refusal& refusal) {
    const std::lock_guard lock(routes_mutex);
    note_refusal(refusal.why);
    return false;
  }
  const Address key = allocate();
  if (!key) {
    give_back({slot, size, Use::Segment});
    return true;
  }
  budget_of(slot).log(Log::Allocated, key, size);
  const std::lock_guard lock(routes_mutex);
  accounts->charges[key] = {slot, size, use};
  note_success();
  return true;
}

void refund(Address key, const std::function<void()>& free) {
  // The key goes first, since another thread may be given it as soon as it is free.
  std::unique_lock lock(routes_mutex);
  const auto charged = accounts->charges.extract(key);
  lock.unlock();
  if (charged) budget_of(charged.mapped().slot).log(Log::Freed, key, charged.mapped().size);
  free();
  if (charged) give_back(charged.mapped());
}

void note_mapping(Address address, Address handle) {
  const std::lock_guard lock(routes_mutex);
  accounts->mapped[address] = handle;
}

void refund_handle(Address handle, const std::function<void()>& release) {
  std::unique_lock lock(routes_mutex);
  for (const auto& [address, mapped] : accounts->mapped) {
    if (auto charged =
            mapped == handle ? accounts->charges.extract(handle) : Charges::node_type()) {
      charged.key() = address;
      accounts->charges.insert(std::move(charged));
    }
  }
  lock.unlock();
  refund(handle, release);
}

void refund_mappings(Address start, Size size) {
  std::unique_lock lock(routes_mutex);
  auto& mapped = accounts->mapped;
  for (auto next = mapped.lower_bound(start); next != mapped.end() && next->first - start < size;
       next = mapped.lower_bound(start)) {
    const Address address = mapped.extract(next).key();
    lock.unlock();
    refund(address, [] {});
    lock.lock();
  }
}

Address allocate_in_region(PythonHeap* const& region, Slot slot, Size size) {
  return letting_python_run([&] { return take_from_region(region, slot, size); });
}

bool free_in_region(Address address) {
  std::unique_lock lock(routes_mutex);
  if (!in_regions.find(address)) return false;
  const Held held = in_regions.extract(address);
  if (held.heap->inherited()) return true;
  lock.unlock();
  driver::synchronize(*held.heap->slot() - kFirstGpu);  // As cudaFree does. PyTorch counts on it.
  lock.lock();
  held.heap->free(held.chunk, kIdle);
  return true;
}

std::string take_refusal() {
  const std::lock_guard lock(routes_mutex);
  return std::exchange(accounts->refusal, {});
}

}  // namespace memlease::torch_memory

void memlease::bind_torch_memory(nb::module_& module) {
  using namespace torch_memory;
  pthread_atfork(nullptr, nullptr, [] {
    accounts = new Accounts;
    Budget::waiting = 0;
  });
  module.def("wake_through", [](int fd) { accounts->wake_fd = fd; });
  module.def("move_budget", move_budget, nb::arg(), nb::arg().none(), nb::arg(), nb::arg(),
             nb::arg(), nb::arg());
  module.def("settle_budget", [](Slot slot) { without_gil([&] { budget_of(slot).settle(); }); });
  module.def("trim_budget", [](Slot slot) { without_gil([&] { budget_of(slot).trim(); }); });
  module.def("budget_size", [](Slot slot) { return budget_of(slot).size(); });
  module.def("set_budget_idle", [](Slot slot, Size size) { budget_of(slot).set_idle(size); });
  module.def("torch_is_waiting", [] { return Budget::waiting > 0; });
  module.def("take_refusal", [] {
    const std::string why = take_refusal();
    return nb::bytes(why.data(), why.size());
  });
  module.def(
      "route_cuda_malloc",
      [](std::uint8_t slot, nb::handle heap, bool graphs_only) {
        regions[std::min<Slot>(slot, kSlots - 1)] = {
            heap.is_none() ? nullptr : keep_for_hooks(heap), graphs_only};
      },
      nb::arg(), nb::arg().none(), nb::arg());
}

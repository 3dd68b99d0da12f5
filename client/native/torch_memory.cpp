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

// The accounting of one process. A forked child creates a new instance, because the inherited
// instance describes its parent's memory.
struct Accounts {
  Accounts() {
    for (Slot slot = 0; slot < kSlots; ++slot) budgets[slot] = std::make_unique<Budget>(slot);
  }
  std::unique_ptr<Budget> budgets[kSlots];
  std::atomic<int> wake_fd{-1};  // An eventfd that signals to Python that a daemon is needed.

  // `routes_mutex` guards the remaining members.
  Charges charges;
  // The handle that a pluggable allocator has mapped at each address.
  std::map<Address, Address> mapped;
  std::string failure;
  std::thread::id failed_thread;
};

Accounts* accounts = new Accounts;  // Never deleted, because tensors are still freed during exit.
auto& in_regions = *new AddressMap<Allocation>;  // Guarded by `routes_mutex`.

void wake_python() { eventfd_write(accounts->wake_fd, 1); }

// Records why this thread's allocation failed. The caller must hold `routes_mutex`.
void note_failure(std::string why) {
  accounts->failure = std::move(why);
  accounts->failed_thread = std::this_thread::get_id();
}

void note_success() {
  if (accounts->failed_thread == std::this_thread::get_id()) accounts->failure.clear();
}

Budget& budget_of(Slot slot) { return *accounts->budgets[std::clamp(slot, 0, kSlots - 1)]; }

void refund_charge(const Charge& charge) {
  budget_of(charge.slot).refund(charge.size);
  if (charge.use == Use::Segment) budget_of(charge.slot).trim();
}

// Runs `work` without the GIL. While `work` waits, the daemon may send a reclaim request to this
// same process, and Python must be able to answer it.
template <class Work>
auto letting_python_run(Work work) {
  if (!has_gil()) return work();
  const WaitingScope scope;
  return without_gil(work);
}

Address take_from_region(PythonHeap* const& region, Slot slot, Size size) {
  const WaitingScope scope;
  std::unique_lock lock(routes_mutex);
  for (int attempt = 1;; ++attempt) {
    try {
      PythonHeap* heap = region;
      if (!heap || !heap->is_routed || heap->inherited()) {
        throw AllocationError{"the region's client is closed: make a new region"};
      }
      if (heap->slot() != slot) throw AllocationError{"this pool's region is on another GPU"};
      Chunk* chunk = allocate_unlocked(*heap, std::clamp<Size>(size, 1, Size{1} << 62), lock);
      in_regions.insert(chunk->address, {heap, chunk});
      note_success();
      return chunk->address;
    } catch (const AllocationError& failure) {
      if (failure.no_daemon && region && attempt < Lease::kMaxAttempts) {
        const auto lease = region->source.lease;
        lock.unlock();
        wake_python();
        const bool is_back = lease->wait_for_daemon();
        lock.lock();
        if (is_back) continue;
      }
      note_failure(failure.why);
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
    if (slot >= kSlots) throw AllocationError{"a process can use at most 64 GPUs"};
    const bool may_retry = use == Use::Segment && slot >= kFirstGpu;
    if (!letting_python_run([&] { return budget_of(slot).charge(size, may_retry); })) wake_python();
  } catch (const AllocationError& failure) {
    const std::lock_guard lock(routes_mutex);
    note_failure(failure.why);
    return false;
  }
  const Address key = allocate();
  if (!key) {
    refund_charge({slot, size, Use::Segment});
    return true;
  }
  budget_of(slot).log(Log::Allocated, key, size);
  const std::lock_guard lock(routes_mutex);
  accounts->charges[key] = {slot, size, use};
  note_success();
  return true;
}

void refund(Address key, const std::function<void()>& free) {
  // Remove the key before freeing, because another thread may then receive the same address.
  std::unique_lock lock(routes_mutex);
  const auto charged = accounts->charges.extract(key);
  lock.unlock();
  if (charged) budget_of(charged.mapped().slot).log(Log::Freed, key, charged.mapped().size);
  free();
  if (charged) refund_charge(charged.mapped());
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
  const Allocation allocation = in_regions.extract(address);
  if (allocation.heap->inherited()) return true;
  lock.unlock();
  // PyTorch relies on cudaFree to synchronise the device, so do the same here.
  driver::synchronize(*allocation.heap->slot() - kFirstGpu);
  lock.lock();
  allocation.heap->free(allocation.chunk, kIdle);
  return true;
}

std::string take_last_failure() {
  const std::lock_guard lock(routes_mutex);
  return std::exchange(accounts->failure, {});
}

}  // namespace memlease::torch_memory

void memlease::bind_torch_memory(nb::module_& module) {
  using namespace torch_memory;
  pthread_atfork(nullptr, nullptr, [] {
    accounts = new Accounts;
    Budget::waiting = 0;
  });
  module.def("set_wake_fd", [](int fd) { accounts->wake_fd = fd; });
  module.def("move_budget", move_budget, nb::arg(), nb::arg().none(), nb::arg(), nb::arg(),
             nb::arg(), nb::arg());
  module.def("charge_credit",
             [](Slot slot) { without_gil([&] { budget_of(slot).charge_credit(); }); });
  module.def("trim_budget", [](Slot slot) { without_gil([&] { budget_of(slot).trim(); }); });
  module.def("budget_size", [](Slot slot) { return budget_of(slot).size(); });
  module.def("set_budget_idle", [](Slot slot, Size size) { budget_of(slot).set_idle(size); });
  module.def("torch_is_waiting", [] { return Budget::waiting > 0; });
  module.def("take_last_failure", [] {
    const std::string why = take_last_failure();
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

#include "budget.hpp"

#include <utility>

namespace memlease {

void Budget::move_to(Account account) {
  const std::lock_guard lock(mutex_);
  release_beyond(0);
  const std::lock_guard usage_lock(heaps_mutex);
  const std::int64_t live = used_ - idle_;
  if (account_.live_counter) *account_.live_counter -= live;
  if (account.live_counter) *account.live_counter += live;
  std::swap(account_, account);
}

bool Budget::charge(Size size, bool may_retry) {
  size = std::min(size, Size{1} << 62);
  const std::lock_guard lock(mutex_);
  const bool will_retry = may_retry && !was_refused_;
  try {
    was_refused_ = false;
    if (used_ + size > granted_) request_grants(used_ + size - granted_, size, will_retry);
  } catch (const AllocationError& failure) {
    const std::lock_guard usage_lock(heaps_mutex);
    const Size of_heaps = usage_by_slot[slot_].backed_bytes.current - granted_;
    was_refused_ = !failure.no_daemon || of_heaps + used_ + size > account_.limit;
    if (!failure.no_daemon) throw;
    if (was_refused_) {
      throw AllocationError{"this process would exceed its quota, or the device's capacity, of " +
                    std::to_string(account_.limit >> 20) + " MiB. No daemon is serving the device"};
    }
  }
  count(size, 0, 0);
  return used_ <= granted_;
}

void Budget::refund(Size size) {
  const std::lock_guard lock(mutex_);
  count(-size, -size, 0);
}

void Budget::trim() {
  const std::lock_guard lock(mutex_);
  release_beyond(round_up(used_, account_.granule));
}

void Budget::charge_credit() {
  const std::lock_guard lock(mutex_);
  try {
    if (used_ > granted_) request_grants(used_ - granted_, 0, true);
  } catch (const AllocationError&) {
    // The next allocation requests the missing bytes together with its own.
  }
}

void Budget::request_grants(Size missing, Size block_size, bool will_retry) {
  if (!account_.lease) throw AllocationError{"there is no lease", true};
  const WaitingScope scope;
  for (const auto& grant : account_.lease->allocate(
           {account_.device, missing, missing, block_size, true, will_retry})) {
    grants_.push_back(grant);
    count(0, 0, grant.size);
  }
}

void Budget::release_beyond(Size kept) {
  while (granted_ > kept) {
    Lease::Grant& last = grants_.back();
    const Size size = std::min<Size>(last.size, granted_ - kept);
    account_.lease->release(last.hold, size);
    if ((last.size -= size) == 0) grants_.pop_back();
    count(0, 0, -size);
  }
}

void Budget::log(Log::Kind kind, Address address, Size size) const {
  const std::lock_guard usage_lock(heaps_mutex);
  if (!allocation_log.open) return;
  allocation_log.add(kind, slot_, address, size, size);
  if (kind == Log::Freed) allocation_log.add(Log::Unbacked, slot_, address, 0, size);
}

void Budget::set_idle(Size size) { count(0, size - idle_, 0); }

// Adds the three differences to this budget's totals and to the process's usage counters. Idle
// bytes may lie in a region's heap, which counts them as live, so `idle` is limited by the live
// bytes of the whole device and not by `used_`.
void Budget::count(std::int64_t used, std::int64_t idle, std::int64_t granted) {
  const std::lock_guard usage_lock(heaps_mutex);
  Usage& usage = usage_by_slot[slot_];
  idle = std::clamp(idle, -idle_, std::max(usage.live_bytes.current + used, -idle_));
  used_ += used;
  idle_ += idle;
  granted_ += granted;
  usage.live_bytes.move(used - idle);
  usage.backed_bytes.move(granted);
  if (account_.live_counter) *account_.live_counter += used - idle;
}

}  // namespace memlease

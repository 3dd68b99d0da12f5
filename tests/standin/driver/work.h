// Queued work. It runs as late as CUDA allows: only when the host waits for it, or for something
// ordered after it. A missing synchronisation therefore always shows.
#pragma once

#include <functional>
#include <vector>

#include "address_space.h"

namespace standin {

// Names a piece of work. Later work has a higher ticket, and ticket 0 is always finished.
using Ticket = uint64_t;

struct Work {
  std::function<void()> action;  // empty for an event or a wait
  std::vector<Range> touches;
  std::vector<Ticket> after;
};

Ticket add_work(const Context& context, Work work);

bool is_finished(Ticket ticket);
bool has_work_on(Range range);

// Runs this work and what it is ordered after, and nothing else.
void finish(std::vector<Ticket> tickets);
void finish_all(const Context& context);

void discard_work(const Context& context);

}  // namespace standin

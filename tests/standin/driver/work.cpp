#include "work.h"

#include <map>
#include <set>

namespace standin {
namespace {

struct QueuedWork {
  const Context* context;
  Work work;
};

auto& queued_work = *new std::map<Ticket, QueuedWork>;
Ticket last_ticket = 0;

std::vector<Ticket> tickets_of(const Context& context) {
  std::vector<Ticket> tickets;
  for (const auto& [ticket, queued] : queued_work) {
    if (queued.context == &context) tickets.push_back(ticket);
  }
  return tickets;
}

}  // namespace

Ticket add_work(const Context& context, Work work) {
  queued_work[++last_ticket] = {&context, std::move(work)};
  return last_ticket;
}

bool is_finished(Ticket ticket) { return queued_work.count(ticket) == 0; }

bool has_work_on(Range range) {
  for (const auto& [ticket, queued] : queued_work) {
    for (Range touched : queued.work.touches) {
      if (touched.overlaps(range)) return true;
    }
  }
  return false;
}

void finish(std::vector<Ticket> tickets) {
  std::set<Ticket> due;
  while (!tickets.empty()) {
    const Ticket ticket = tickets.back();
    tickets.pop_back();
    if (is_finished(ticket) || !due.insert(ticket).second) continue;
    const std::vector<Ticket>& earlier = queued_work.at(ticket).work.after;
    tickets.insert(tickets.end(), earlier.begin(), earlier.end());
  }

  for (Ticket ticket : due) {
    const Work work = std::move(queued_work.extract(ticket).mapped().work);
    if (work.action) work.action();
  }
}

void finish_all(const Context& context) { finish(tickets_of(context)); }

void discard_work(const Context& context) {
  for (Ticket ticket : tickets_of(context)) queued_work.erase(ticket);
}

}  // namespace standin

#include "directory.hpp"

#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <climits>
#include <cmath>
#include <cstring>
#include <ctime>
#include <stdexcept>
#include <tuple>

#include "slab.hpp"

namespace memlease {
namespace {

constexpr std::size_t kHeaderBytes = 64;
constexpr std::size_t kBytesPerBucket = 64;  // Of the whole directory.
constexpr std::size_t kBytesPerName = 112;   // So that at most four buckets in seven are taken.
constexpr std::size_t kMaxProbes = 512;
constexpr int kMaxAttempts = 64;

// From its highest bits down, a bucket's word has 16 bits of the name's hash, four flags, and the
// offset of the record. The offset is 0 while the bucket is empty.
constexpr std::uint64_t kTag = 0xFFFFULL << 48;
constexpr std::uint64_t kFrozen = 1ULL << 47;
constexpr std::uint64_t kGuarded = 1ULL << 46;
constexpr std::uint64_t kDeleted = 1ULL << 45;
constexpr std::uint64_t kSaved = 1ULL << 44;
constexpr std::uint64_t kOffset = kSaved - 1;

// Ids of the table's values start here, far above those that the daemon gives out.
constexpr std::uint64_t kFirstId = 1ULL << 62;
constexpr std::uint64_t kMaxVersion = 1ULL << 62;

// FNV-1a with a final mix. It is part of the stored format, so it must not change.
std::uint64_t hash_of(std::string_view name) {
  std::uint64_t hash = 0xCBF29CE484222325;
  for (const unsigned char byte : name) hash = (hash ^ byte) * 0x100000001B3;
  hash = (hash ^ hash >> 32) * 0x9E3779B97F4A7C15;
  return hash ^ hash >> 29;
}

double unix_time() {
  timespec time;
  clock_gettime(CLOCK_REALTIME, &time);
  return time.tv_sec + time.tv_nsec * 1e-9;
}

std::size_t size_of(const Record& record) {
  return (sizeof(Record) + record.name_size + record.layout_size + 7) / 8 * 8;
}

bool has_value(std::uint64_t word) { return word & kOffset && !(word & kDeleted); }

bool has_slot(std::string_view slots, std::uint32_t slot) {
  return slot / 8 < slots.size() && slots[slot / 8] >> slot % 8 & 1;
}

bool has_slot(const SlotSets& slots, const Record& record) {
  const auto found = slots.find(record.slab);
  return found != slots.end() && has_slot(found->second, record.slot);
}

// Copies and checks the record at the start of `bytes`, and returns its name and layout.
std::optional<std::string_view> parse(std::string_view bytes, Record& record) {
  if (bytes.size() < sizeof(Record)) return std::nullopt;
  std::memcpy(&record, bytes.data(), sizeof(Record));
  // This stops the compiler from reading the shared bytes again after they have been checked.
  asm volatile("" : : "r"(&record) : "memory");
  const bool is_sane = record.name_size && record.name_size <= Directory::kMaxName &&
                       record.layout_size <= Directory::kMaxLayout &&
                       record.size <= Directory::kMaxValue && record.id <= LLONG_MAX &&
                       record.version < kMaxVersion && record.expires >= 0 &&
                       size_of(record) <= bytes.size();
  if (!is_sane) return std::nullopt;
  return bytes.substr(sizeof(Record), record.name_size + record.layout_size);
}

void serialise_to(std::string& bytes, const Record& record, std::string_view text) {
  const std::size_t end = bytes.size() + size_of(record);
  bytes.append(reinterpret_cast<const char*>(&record), sizeof(Record)).append(text).resize(end);
}

Entry entry_of(AtomicWord& bucket, std::uint64_t word, const Record& record,
               std::string_view text) {
  const std::string name(text.substr(0, record.name_size)), layout(text.substr(record.name_size));
  return {record, name, layout, &bucket, word};
}

}  // namespace

bool Entry::is_live() const {
  return has_value(word) && (std::isinf(record.expires) || unix_time() < record.expires);
}

bool Entry::is_open() const { return bucket && !(word & (kFrozen | kGuarded)); }

bool Entry::is_saved() const { return has_value(word) && word & kSaved; }

std::string Entry::serialise() const {
  Record sized = record;
  sized.name_size = name.size();
  sized.layout_size = layout.size();
  std::string bytes;
  serialise_to(bytes, sized, name + layout);
  return bytes;
}

Directory::Directory(int fd, std::size_t size)
    : memory_(fd, size),
      header_(*memory_.at<Header>(0)),
      buckets_(memory_.at<AtomicWord>(kHeaderBytes)),
      bucket_count_(size / kBytesPerBucket),
      first_record_(kHeaderBytes + bucket_count_ * sizeof(AtomicWord)) {
  static_assert(sizeof(Header) <= kHeaderBytes && sizeof(Record) == 64);
  if (size < 4096) throw std::invalid_argument("a directory is at least a page");
}

template <typename Visit>
void Directory::for_each(Visit visit) const {
  constexpr std::size_t kAhead = 64;
  for (std::size_t index = 0; index < bucket_count_; ++index) {
    if (index + kAhead < bucket_count_) {
      const std::size_t soon = buckets_[index + kAhead].load(std::memory_order_relaxed) & kOffset;
      if (soon + sizeof(Record) < memory_.size()) {
        __builtin_prefetch(memory_.at<char>(soon));
        __builtin_prefetch(memory_.at<char>(soon + sizeof(Record)));  // The name.
      }
    }
    if (const std::uint64_t word = buckets_[index]; has_value(word)) {
      Record record;
      const auto text = read(word, record);
      visit(buckets_[index], word, record, text);
    }
  }
}

Entry Directory::find(std::string_view name) const {
  if (name.empty() || name.size() > kMaxName) return {};
  const std::uint64_t hash = hash_of(name);
  std::size_t index = (hash & ~kTag) % bucket_count_;
  for (std::size_t probe = 0; probe < std::min(kMaxProbes, bucket_count_); ++probe) {
    const std::uint64_t word = buckets_[index];
    if (!(word & kOffset)) return {{}, std::string(name), {}, &buckets_[index], word};
    if ((word & kTag) == (hash & kTag)) {
      Record record;
      const auto text = read(word, record);
      if (text && text->substr(0, record.name_size) == name) {
        return {record, std::string(name), std::string(text->substr(record.name_size)),
                &buckets_[index], word};
      }
    }
    if (++index == bucket_count_) index = 0;
  }
  return {};
}

bool Directory::is_current(const Entry& entry) const {
  return entry.bucket && *entry.bucket == entry.word;
}

bool Directory::publish(Entry& entry, Record record, std::string_view layout, bool saved) {
  if (!record.id) record.id = kFirstId | (++header_.last_id & (kFirstId - 1));
  if (!record.version) record.version = next_version(unix_time() * 1e6);
  if (record.lease_mark && !header_.has_lease_marks) header_.has_lease_marks = 1;
  return append(entry, record, layout, (entry.word & (kFrozen | kGuarded)) | (saved ? kSaved : 0));
}

bool Directory::remove(const Entry& entry) {
  std::uint64_t seen = entry.word;
  return entry.bucket && entry.bucket->compare_exchange_strong(seen, seen | kDeleted);
}

void Directory::wait(const Entry& entry, double seconds) const {
  const timespec timeout = {0, static_cast<long>(std::min(seconds, 0.9) * 1e9)};
  header_.waiting = 1;
  if (is_current(entry)) syscall(SYS_futex, &header_.waiting, FUTEX_WAIT, 1, &timeout, nullptr, 0);
}

bool Directory::guard(std::string_view name) {
  for (int attempt = 0; attempt < kMaxAttempts; ++attempt) {
    Entry entry = find(name);
    if (entry.word & kOffset) {
      *entry.bucket |= kGuarded;
      wake();
      return true;
    }
    if (append(entry, {}, {}, kGuarded | kDeleted)) return true;
  }
  return false;
}

void Directory::unguard(std::string_view name) {
  if (const Entry entry = find(name); entry.bucket) *entry.bucket &= ~kGuarded;
}

void Directory::erase(std::string_view name) {
  if (const Entry entry = find(name); has_value(entry.word)) *entry.bucket |= kDeleted;
}

void Directory::freeze() {
  header_.frozen = 1;
  for (std::size_t index = 0; index < bucket_count_; ++index) buckets_[index] |= kFrozen;
  wake();
}

bool Directory::is_frozen() const { return header_.frozen; }

std::vector<std::string> Directory::guarded_names() const {
  std::vector<std::string> names;
  for (std::size_t index = 0; index < bucket_count_; ++index) {
    const std::uint64_t word = buckets_[index];
    Record record;
    if (const auto text = word & kGuarded ? read(word, record) : std::nullopt) {
      names.emplace_back(text->substr(0, record.name_size));
    }
  }
  return names;
}

bool Directory::copy_from(const Directory& old) {
  header_.last_version = old.header_.last_version.load();
  bool fits = true;
  old.for_each([&](AtomicWord&, std::uint64_t word, const Record& record, auto text) {
    if (!text || !fits) return;
    Entry entry = find(text->substr(0, record.name_size));
    if (record.lease_mark) header_.has_lease_marks = 1;
    fits = append(entry, record, text->substr(record.name_size), word & kSaved);
  });
  return fits;
}

std::map<std::uint64_t, std::string> Directory::save(const SlotSets& slots) {
  std::map<std::uint64_t, std::string> records;
  for_each([&](AtomicWord& bucket, std::uint64_t word, const Record& record, auto text) {
    if (!text || !has_slot(slots, record)) return;
    // If a client has just changed the name, the next sweep removes the flag again.
    if ((bucket.fetch_or(kSaved) ^ word) & (kDeleted | kOffset)) return;
    serialise_to(records[record.slab], record, *text);
  });
  return records;
}

bool Directory::restore(std::string_view records, std::string_view slots) {
  for (Record record; !records.empty(); records.remove_prefix(size_of(record))) {
    const auto text = parse(records, record);
    if (!text) return false;
    Entry entry = find(text->substr(0, record.name_size));
    if (!has_slot(slots, record.slot) || record.version <= entry.record.version) continue;
    if (!publish(entry, record, text->substr(record.name_size), true)) return false;
    header_.last_version = std::max(header_.last_version.load(), record.version);
  }
  return true;
}

Census Directory::sweep(const std::map<std::uint64_t, std::pair<std::size_t, std::size_t>>& slabs,
                        const std::set<std::uint64_t>& lease_marks, const SlotSets& saved,
                        const SlotSets& pinned) {
  Census census;
  for (const auto& [id, slots] : slabs) census.referenced[id].resize(slots.second);
  const double now = unix_time();
  std::size_t record_bytes = 0;
  for_each([&](AtomicWord& bucket, std::uint64_t word, const Record& record, auto text) {
    const auto slab = text ? slabs.find(record.slab) : slabs.end();
    const bool damaged = slab == slabs.end() || record.slot >= slab->second.second ||
                         Slab::slot_size_for(record.size) != slab->second.first;
    const bool ended = text && (record.expires <= now ||
                                (record.lease_mark && !lease_marks.count(record.lease_mark)));
    if (damaged || ended) {
      // If this fails, a client has replaced or deleted the record, or the daemon has guarded it.
      census.damaged += bucket.compare_exchange_strong(word, word | kDeleted) && !ended;
    } else {
      const bool is_saved = word & kSaved && has_slot(saved, record);
      if (word & kSaved && !is_saved) bucket &= ~kSaved;
      census.referenced[record.slab][record.slot] = is_saved ? Census::kSaved : Census::kUnsaved;
      if (has_slot(pinned, record)) note_use(word, record);
      ++census.values;
      record_bytes += size_of(record);
    }
  });
  const std::size_t with_buckets = record_bytes + record_bytes / 7 + kHeaderBytes;
  census.needed_size = std::max(census.values * kBytesPerName, with_buckets);
  return census;
}

void Directory::note_use(const Entry& entry) const { note_use(entry.word, entry.record); }

void Directory::note_use(std::uint64_t word, const Record& record) const {
  // The second of publication needs no write, since the version says when that was.
  const std::uint64_t now = time(nullptr), offset = word & kOffset;
  if (now <= std::max(record.used, record.version / 1'000'000) || offset % 8) return;
  memory_.at<AtomicWord>(offset + offsetof(Record, used))->store(now, std::memory_order_relaxed);
}

std::vector<Entry> Directory::page(std::string_view after, std::size_t count) const {
  std::vector<std::tuple<std::string, AtomicWord*, std::uint64_t>> first;
  std::string too_late;  // This name and those after it are not on the page. Empty if unknown.
  const auto trim = [&] {
    if (first.size() <= count) return;
    std::nth_element(first.begin(), first.begin() + count, first.end());
    too_late = std::get<0>(first[count]);
    first.resize(count);
  };
  const double now = unix_time();
  for_each([&](AtomicWord& bucket, std::uint64_t word, const Record& record, auto text) {
    const std::string_view name = text ? text->substr(0, record.name_size) : "";
    if (name <= after || (!too_late.empty() && name >= too_late) || record.expires <= now) return;
    first.emplace_back(name, &bucket, word);
    if (first.size() > 2 * count) trim();
  });
  trim();
  std::sort(first.begin(), first.end());
  std::vector<Entry> entries;
  for (const auto& [name, bucket, word] : first) {
    Record record;
    if (const auto text = read(word, record))
      entries.push_back(entry_of(*bucket, word, record, *text));
  }
  return entries;
}

std::vector<Entry> Directory::deleted_in(
    const std::map<std::uint64_t, std::vector<std::uint32_t>>& slots) const {
  std::map<std::uint64_t, std::vector<bool>> live;
  for (const auto& [id, held] : slots) live[id].resize(Slab::kMaxSlots);
  const double now = unix_time();
  for_each([&](AtomicWord&, std::uint64_t, const Record& record, auto text) {
    const auto slab = text && now < record.expires ? live.find(record.slab) : live.end();
    if (slab != live.end()) slab->second[record.slot % Slab::kMaxSlots] = true;
  });
  std::map<std::pair<std::uint64_t, std::uint32_t>, Entry> deleted;
  for (const auto& [id, held] : slots) {
    for (const std::uint32_t slot : held) {
      if (live[id][slot % Slab::kMaxSlots]) continue;
      Record& record = deleted[{id, slot}].record;
      record.slab = id;
      record.slot = slot;
    }
  }
  const std::size_t end = first_record_ + std::min(appended(), memory_.size() - first_record_);
  Record record;
  for (std::size_t offset = first_record_; offset < end && !deleted.empty();) {
    const auto text = read(offset, record);  // A writer that was killed may have left a gap.
    const auto found = text ? deleted.find({record.slab, record.slot}) : deleted.end();
    if (found != deleted.end())
      found->second = {record, std::string(text->substr(0, record.name_size)), {}};
    offset += text ? size_of(record) : 8;
  }
  std::vector<Entry> entries;
  for (auto& [slot, entry] : deleted) entries.push_back(std::move(entry));
  return entries;
}

std::optional<std::string> Directory::name_of(std::uint64_t id) const {
  std::optional<std::string> name;
  for_each([&](AtomicWord&, std::uint64_t, const Record& record, auto text) {
    if (text && record.id == id) name = text->substr(0, record.name_size);
  });
  return name;
}

std::size_t Directory::count() const {
  return std::count_if(buckets_, buckets_ + bucket_count_,
                       [](const AtomicWord& bucket) { return has_value(bucket); });
}

bool Directory::has_lease_marks() const { return header_.has_lease_marks; }

std::uint64_t Directory::next_version(std::uint64_t least) {
  std::uint64_t last = header_.last_version, next = least;
  for (int attempt = 0; attempt < kMaxAttempts; ++attempt) {
    next = last < kMaxVersion - 1 ? std::max(least, last + 1) : least;
    if (header_.last_version.compare_exchange_strong(last, next)) break;
  }
  return next;
}

void Directory::seed_ids(std::uint64_t random) { header_.last_id = random; }

std::uint64_t Directory::appended() const { return header_.appended; }

std::optional<std::string_view> Directory::read(std::uint64_t word, Record& record) const {
  const std::size_t offset = word & kOffset;
  if (offset < first_record_ || offset > memory_.size()) return std::nullopt;
  return parse({memory_.at<char>(offset), memory_.size() - offset}, record);
}

bool Directory::append(Entry& entry, Record record, std::string_view layout, std::uint64_t flags) {
  if (!entry.bucket || layout.size() > kMaxLayout) return false;
  record.name_size = entry.name.size();
  record.layout_size = layout.size();
  const std::size_t size = size_of(record), room = memory_.size() - first_record_;
  if (!(entry.word & kOffset) && header_.names++ >= memory_.size() / kBytesPerName) return false;
  const std::size_t start = header_.appended.fetch_add(size) / 8 * 8;
  if (start > room || size > room - start) return false;

  const std::size_t offset = first_record_ + start;
  char* target = memory_.at<char>(offset);
  std::memcpy(target, &record, sizeof(Record));
  entry.name.copy(target + sizeof(Record), entry.name.size());
  layout.copy(target + sizeof(Record) + entry.name.size(), layout.size());
  const std::uint64_t word = (hash_of(entry.name) & kTag) | flags | offset;
  if (std::uint64_t seen = entry.word; !entry.bucket->compare_exchange_strong(seen, word)) {
    return false;
  }
  entry.record = record;
  entry.word = word;
  wake();
  return true;
}

void Directory::wake() const {
  if (header_.waiting && header_.waiting.exchange(0)) {
    syscall(SYS_futex, &header_.waiting, FUTEX_WAKE, INT_MAX, nullptr, nullptr, 0);
  }
}

}  // namespace memlease

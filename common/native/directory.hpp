// A directory: a hash table in shared memory that decides every name of one tenant.
//
// Publishing a value appends a record, and then points the name's bucket at it with one
// compare-and-swap. Records are never changed or reused, and a bucket belongs to one name for
// good. A process that stops at any instruction therefore blocks nobody. When the directory is
// full, the daemon freezes it and copies the live records to a new one.
//
// The daemon may save a record to disk. It first flags the record's bucket, and clients then leave
// it to the daemon to delete or replace that value.
//
// Every client of the tenant can write anything here. So each record is copied out before it is
// checked, sizes come from the mapping and not from its contents, and every loop is bounded.
#pragma once

#include <map>
#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "shared_mapping.hpp"

namespace memlease {

// The fixed part of a record. The name and the layout follow it.
struct Record {
  std::uint64_t id;
  std::uint64_t version;
  std::uint64_t slab;        // The id of the buffer that is the slab.
  std::uint64_t lease_mark;  // The lease with which the value ends, or 0.
  double expires;            // In Unix time. It may be infinite.
  std::uint32_t slot;
  std::uint32_t size;
  std::uint16_t layout_size;
  std::uint16_t name_size;
  std::uint32_t creator_pid;
  std::uint64_t used;  // The second of the last use, in Unix time. No other field ever changes.
};

// A name's bucket and its record, as they were at one moment.
struct Entry {
  Record record = {};
  std::string name, layout;
  AtomicWord* bucket = nullptr;  // Null if the directory has no bucket left for the name.
  std::uint64_t word = 0;

  // True if the name has a value that has not expired.
  bool is_live() const;
  // True unless only the daemon may decide the name.
  bool is_open() const;
  // True if the record may be on disk too, so that only the daemon may delete or replace it.
  bool is_saved() const;
  // Returns the record, the name and the layout, as they are stored.
  std::string serialise() const;
};

// For each slab, by id, a bit for each slot. A byte's lowest bit comes first.
using SlotSets = std::map<std::uint64_t, std::string>;

// What a sweep has found.
struct Census {
  enum Reference : char { kNone, kUnsaved, kSaved };
  std::map<std::uint64_t, std::string> referenced;  // For each slab, a `Reference` for each slot.
  std::size_t values = 0;
  std::size_t needed_size = 0;  // The smallest directory that would hold the values.
  std::size_t damaged = 0;      // Records that were deleted because they make no sense.
};

class Directory {
 public:
  static constexpr std::size_t kMaxName = 255;
  static constexpr std::size_t kMaxLayout = 4096;
  static constexpr std::size_t kMaxValue = 1 << 20;

  // `size` is a whole number of pages. Zeros are an empty directory.
  Directory(int fd, std::size_t size);

  Entry find(std::string_view name) const;
  // Returns whether the bucket is unchanged since `find`.
  bool is_current(const Entry& entry) const;
  // Replaces what `find` saw, and updates `entry`. An id or a version of 0 is chosen here. Returns
  // false if the bucket has changed or the directory is full.
  bool publish(Entry& entry, Record record, std::string_view layout, bool saved = false);
  // Deletes what `find` saw. Returns false if the bucket has changed.
  bool remove(const Entry& entry);
  // Records that the value which `find` saw is being read.
  void note_use(const Entry& entry) const;
  // Waits until `entry` may have changed, or for `seconds`.
  void wait(const Entry& entry, double seconds) const;

  // For the daemon.

  // Stops clients from deciding a name. Returns false if the directory is full.
  bool guard(std::string_view name);
  void unguard(std::string_view name);
  // Deletes a name that is guarded or frozen.
  void erase(std::string_view name);
  // Stops clients from deciding any name, for good.
  void freeze();
  bool is_frozen() const;
  std::vector<std::string> guarded_names() const;
  // Copies the live records of a frozen directory. Returns false if they do not fit.
  bool copy_from(const Directory& old);
  // Flags the records of these slots as saved, and returns each slab's records, serialised.
  std::map<std::uint64_t, std::string> save(const SlotSets& slots);
  // Adds the records that `save` returned for a slab, if they are of one of `slots`, and are newer
  // than the name's present record. Returns false if they are damaged or do not fit.
  bool restore(std::string_view records, std::string_view slots);
  // Deletes the records that have expired, whose lease is not in `lease_marks`, or that are not in
  // `slabs`, which gives the slot size and the number of slots of each slab. A record stays flagged
  // as saved only if its slot is in `saved`. The values in `pinned` count as used now.
  Census sweep(const std::map<std::uint64_t, std::pair<std::size_t, std::size_t>>& slabs,
               const std::set<std::uint64_t>& lease_marks, const SlotSets& saved,
               const SlotSets& pinned);
  // Returns the first `count` live entries whose names come after `after`, in order of name.
  std::vector<Entry> page(std::string_view after, std::size_t count) const;
  // Returns an entry for each of these slots that no live value has. It is the last record that
  // was appended for the slot, or has no name if there is none.
  std::vector<Entry> deleted_in(
      const std::map<std::uint64_t, std::vector<std::uint32_t>>& slots) const;
  std::optional<std::string> name_of(std::uint64_t id) const;
  std::size_t count() const;
  bool has_lease_marks() const;
  // Returns a version that is greater than every earlier one, and at least `least`.
  std::uint64_t next_version(std::uint64_t least);
  // Sets where the ids start.
  void seed_ids(std::uint64_t random);
  // Returns how many bytes of records were ever appended.
  std::uint64_t appended() const;

 private:
  struct Header {
    AtomicWord appended;
    AtomicWord names;  // How many buckets are taken.
    AtomicWord last_version;
    AtomicWord last_id;
    AtomicWord has_lease_marks;
    AtomicWord frozen;
    std::atomic<std::uint32_t> waiting;  // A futex. It is 1 if anyone may be waiting on it.
  };

  // Copies a bucket's record, and returns its name and layout, which may still change.
  std::optional<std::string_view> read(std::uint64_t word, Record& record) const;
  bool append(Entry& entry, Record record, std::string_view layout, std::uint64_t flags);
  void note_use(std::uint64_t word, const Record& record) const;
  void wake() const;
  // Calls `visit(bucket, word, record, text)` for each record that is not deleted. `text` is the
  // name and the layout, or nothing if the record is damaged.
  template <typename Visit>
  void for_each(Visit visit) const;

  SharedMapping memory_;
  Header& header_;
  AtomicWord* const buckets_;
  const std::size_t bucket_count_, first_record_;
};

}  // namespace memlease

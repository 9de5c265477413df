#pragma once

#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <map>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "ddp/checkpoint/entry.hpp"
#include "ddp/checkpoint/format/directory.hpp"
#include "ddp/checkpoint/format/row_major_copier.hpp"
#include "ddp/checkpoint/format/safetensors.hpp"
#include "ddp/checkpoint/io/file_operation.hpp"
#include "ddp/checkpoint/state_dict.hpp"
#include "ddp/detail/crc32c.hpp"
#include "ddp/detail/function_ref.hpp"
#include "ddp/detail/posix/directory.hpp"
#include "ddp/detail/posix/file.hpp"
#include "ddp/detail/quoted.hpp"
#include "ddp/detail/text.hpp"
#include "ddp/error.hpp"
#include "ddp/world/supervisor.hpp"
#include "ddp/world/world.hpp"

namespace ddp::detail {

/// What a save will write: each file's table, on which the ranks agree, and this rank's part.
class SavePlan {
 public:
  /// Receives some elements of the tensor that has number `index` in its file's table.
  using ItemSink = FunctionRef<void(const Entry& entry, std::size_t index)>;

  /// Collective. Lists the state and compares it across the ranks. It touches no file.
  SavePlan(const StateDict& state, const FileOperation& operation,
           const PerSection<Metadata>& metadata)
      : rank_{state.world->rank()}, ranks_{state.world->size()} {
    operation.run_on_all_ranks(
        [&] { state.for_each_entry(Traversal::save, [&](const Entry& entry) { list(entry); }); });
    operation.require_same_text(description_);
    for (int root = 0, roots = state.world->max(most_parts_); root < roots; ++root) {
      const std::vector<Crc> theirs = state.world->broadcast(fingerprints_, root);
      operation.run_on_all_ranks([&] { require_equal_fingerprints(theirs, root); });
    }
    for (const Section section : sections) {
      std::string own;
      operation.run_on_all_ranks(
          [&] { own = TensorTable::arrange(std::move(own_[section]), {}).json(); });
      const std::vector<std::string> tables_by_rank = state.world->all_gather(own);
      operation.run_on_all_ranks([&] { arrange(section, tables_by_rank, metadata[section]); });
    }
  }

  [[nodiscard]] const TensorTable& table(Section section) const { return tables_[section]; }

  /// Returns the number of bytes that this rank writes.
  [[nodiscard]] std::size_t bytes() const { return bytes_; }

  /// Visits the state again, and passes the elements that this rank writes to `use`.
  void for_each_item(const StateDict& state, ItemSink use) const {
    auto next = items_.begin();
    const auto require_unchanged = [](bool is_unchanged, const std::string& name) {
      if (!is_unchanged)
        throw_error(Quoted{name}, " changed from one call of visit_state to the next");
    };
    state.for_each_entry(Traversal::save, [&](Entry entry) {
      if (entry.is_copy) return;
      require_unchanged(next != items_.end() && next->name == entry.name &&
                            next->bytes == entry.type.size_of(entry.slice.size),
                        entry.name);
      const Item& item = *next++;
      if (item.size == 0) return;
      entry.slice = {entry.slice.data + entry.type.size_of(item.skipped),
                     entry.slice.start + item.skipped, item.size, entry.slice.space};
      use(entry, tables_[entry.section].find(entry.name).value());
    });
    if (next != items_.end()) require_unchanged(false, next->name);
  }

 private:
  /// This rank skips `skipped` elements of a slice of `bytes` bytes, and writes the next `size`.
  struct Item {
    std::string name;
    std::size_t bytes = 0;
    std::int64_t skipped = 0;
    std::int64_t size = 0;
  };

  void list(const Entry& entry) {
    if (entry.is_copy) return;
    require_all_parts(entry);
    StoredTensor tensor = as_stored(entry);
    if (entry.distribution == Distribution::per_rank) {
      own_[entry.section].push_back(std::move(tensor));
    } else {
      description_ += concat(Quoted{entry.name}, " as ", tensor.describe_form(),
                             entry.partition.describe(), "\n");
      common_[entry.section].push_back(std::move(tensor));
    }
    if (entry.distribution == Distribution::assumed_equal && ranks_ > 1) take_fingerprint(entry);
    bytes_ += entry.type.size_of(items_.emplace_back(assign(entry)).size);
  }

  /// Throws unless the ranks that save are those of the mesh, in which a tensor group's ranks are
  /// neighbours.
  void require_all_parts(const Entry& entry) const {
    const Partition& partition = entry.partition;
    if (ranks_ % partition.ranks == 0 && rank_ % partition.ranks == partition.rank) return;
    throw_error(Quoted{entry.name}, " is split over ", partition.ranks,
                " ranks, so only a trainer on its mesh can write it");
  }

  /// Decides which elements this rank writes. A large tensor that all ranks have is split among
  /// them, and a small one goes to the rank that has least to write so far.
  Item assign(const Entry& entry) {
    Item item{entry.name, entry.type.size_of(entry.slice.size), 0, entry.slice.size};
    // The ranks that hold one stage are consecutive.
    const std::int64_t holders = ranks_ / entry.holder.ranks;
    const std::size_t bytes = entry.type.size_of(entry.shape.size());
    // These ranks have the same part of the tensor, which is all of it unless it is split.
    const std::int64_t ranks = holders / entry.partition.ranks;
    const std::int64_t rank = rank_ % holders / entry.partition.ranks;
    if (entry.distribution == Distribution::per_rank) return item;
    if (entry.distribution == Distribution::sharded ||
        entry.distribution == Distribution::by_machine) {
      const bool is_repeated = !entry.partition.is_split() && rank_ % entry.tensor_ranks != 0;
      if (is_repeated || entry.is_saved_elsewhere) item.size = 0;
    } else if (entry.distribution == Distribution::from_rank_0) {
      if (rank != 0) item.size = 0;
    } else if (entry.partition.is_split() ||
               (entry.order == Order::row_major &&
                static_cast<std::int64_t>(bytes) >= ranks * chunk_bytes)) {
      item.skipped = entry.slice.size * rank / ranks;
      item.size = entry.slice.size * (rank + 1) / ranks - item.skipped;
    } else {
      std::vector<std::size_t>& loads =
          loads_.try_emplace(entry.holder.ranks, static_cast<std::size_t>(ranks_)).first->second;
      const auto first = loads.begin() + entry.holder.rank * holders;
      const auto lightest = std::min_element(first, first + holders);
      *lightest += bytes;
      if (lightest - loads.begin() != rank_) item.size = 0;
    }
    return item;
  }

  void take_fingerprint(const Entry& entry) {
    const std::int64_t bytes = entry.whole_shape().size() * entry.type.bytes;
    Crc& crc = fingerprints_.emplace_back();
    copier_.copy_out(entry, [&](std::int64_t offset, std::span<std::byte> run) {
      crc ^= crc_share(run, bytes - offset - std::ssize(run));
    });
    fingerprinted_.emplace_back(entry.name, entry.partition.rank);
    most_parts_ = std::max(most_parts_, entry.partition.ranks);
  }

  /// Compares the tensors of which `root` is the first rank to have this rank's part.
  void require_equal_fingerprints(std::span<const Crc> theirs, int root) const {
    for (std::size_t i = 0; i < fingerprints_.size(); ++i) {
      const auto& [name, part] = fingerprinted_[i];
      if (part != root || (i < theirs.size() && fingerprints_[i] == theirs[i])) continue;
      throw_error(Quoted{name}, " differs from rank ", root,
                  "'s, but an extra must be alike on all ranks unless it is wrapped in "
                  "ddp::per_rank");
    }
  }

  void arrange(Section section, std::span<const std::string> tables_by_rank,
               const Metadata& metadata) {
    std::vector<StoredTensor> all = std::move(common_[section]);
    for (const std::string& json : tables_by_rank) {
      const TensorTable own = TensorTable::parse(json);
      all.insert(all.end(), own.tensors().begin(), own.tensors().end());
    }
    tables_[section] = TensorTable::arrange(std::move(all), metadata);
  }

  int rank_;
  int ranks_;
  std::vector<Item> items_;  // They are in the order of the visit.
  std::size_t bytes_ = 0;
  PerSection<TensorTable> tables_;

  // Only the constructor uses these.
  // The bytes that each rank has been given, for each `Holder::ranks`. A rank cannot count those of
  // another stage, since it does not know how their tensors are distributed there.
  std::map<int, std::vector<std::size_t>> loads_;
  std::string description_;
  PerSection<std::vector<StoredTensor>> common_;
  PerSection<std::vector<StoredTensor>> own_;
  std::vector<Crc> fingerprints_;
  std::vector<std::pair<std::string, int>> fingerprinted_;  // Names, and which parts these are.
  int most_parts_ = 1;
  RowMajorCopier copier_;
};

/// Collective. Returns a token for temporary file names, which no other save has.
inline std::string make_token(World& world) {
  static std::atomic<int> count = 0;
  return world.broadcast(concat(std::chrono::system_clock::now().time_since_epoch().count(), "-",
                                ::getpid(), "-", ++count));
}

/// One save of a checkpoint, as one rank sees it.
///
/// All ranks write into the same staged files. Each then writes a receipt: a small file with its
/// shares in the checksums. The rank that finds all receipts commits. So `write` makes no
/// collective call and can run beside training, and the checkpoint counts as soon as the disk has
/// it.
class Save {
 public:
  /// Passes the elements that this rank writes to its argument.
  using ItemSource = FunctionRef<void(SavePlan::ItemSink)>;

  /// Collective. Plans the save, and touches no file.
  Save(const StateDict& state, const std::string& directory, bool is_managed)
      : operation_{state, "save", "save to", directory},
        plan_{state, operation_, metadata()},
        folder_{directory},
        token_{make_token(*state.world)},
        is_managed_{is_managed} {
    state.require_equal_replicas();
  }

  [[nodiscard]] const SavePlan& plan() const { return plan_; }

  /// Runs a stage unless an earlier one has failed, and keeps its failure for `confirm`.
  void attempt(FunctionRef<void()> stage) {
    if (failure_.empty()) failure_ = operation_.attempt(stage);
  }

  /// Writes this rank's part, and returns whether this rank has committed the checkpoint. It must
  /// be called once, on any thread.
  bool write(ItemSource items) {
    attempt([&] {
      require_path(folder_.path());
      require_membership();
      make_directories(staging());
      if (rank() == 0) {
        require_membership();  // The lease may have run out during the last call.
        folder_.prepare(token_);
      }
      write_receipt(write_tensors(items));
      if (has_all_receipts()) commit();
    });
    return has_committed_;
  }

  bool write(const StateDict& state) {
    return write([&](SavePlan::ItemSink use) { plan_.for_each_item(state, use); });
  }

  /// Collective, after `write`. Waits until the checkpoint is durable, or throws on every rank.
  /// Returns whether this rank committed it during this call.
  bool confirm() {
    try {
      operation_.agree_on_error(failure_);
      if (operation_.world().max(has_committed_)) return false;
      // A network file system may have hidden the last receipts from the other writers.
      operation_.run_on_all_ranks([&] {
        if (rank() != 0) return;
        if (has_all_receipts()) commit();
        if (!has_committed_)
          throw_error("the ranks must all name one directory, on a file system that they share");
      });
      return has_committed_;
    } catch (const CommonError&) {
      static_cast<void>(operation_.attempt(
          [&] { remove_flat_directory(staging()); }));  // This frees space if the disk is full.
      operation_.agree_on_error({});
      throw;
    }
  }

  /// Returns this rank's error message, which is empty if nothing has failed.
  [[nodiscard]] const std::string& failure() const { return failure_; }

 private:
  static PerSection<Metadata> metadata() {
    PerSection<Metadata> all;
    for (const Section section : sections)
      all[section] = {{"format", "pt"}, {Folder::section_key, std::string{name_of(section)}}};
    return all;
  }

  void require_membership() const { supervisor_of(operation_.world()).require_membership(); }

  [[nodiscard]] int rank() const { return operation_.world().rank(); }
  [[nodiscard]] int ranks() const { return operation_.world().size(); }
  [[nodiscard]] std::string staging() const { return folder_.staging(token_); }
  [[nodiscard]] std::string receipt(int of_rank) const {
    return path_in(staging(), concat("receipt-", of_rank));
  }
  [[nodiscard]] std::string taken_receipt() const { return receipt(0) + ".taken"; }

  /// Returns this rank's shares in the checksums of all tensors, file after file.
  [[nodiscard]] std::vector<Crc> write_tensors(ItemSource items) const {
    std::vector<TensorFileWriter> files;
    files.reserve(sections.size());
    for (const Section section : sections)
      files.emplace_back(folder_.stage(token_, file_name_of(section)), plan_.table(section),
                         rank() == 0);
    RowMajorCopier copier;
    items([&](const Entry& entry, std::size_t index) {
      copier.write(entry, files[static_cast<std::size_t>(entry.section)], index);
    });
    std::vector<Crc> crcs;
    for (const TensorFileWriter& file : files) {
      file.sync();
      crcs.insert(crcs.end(), file.crc_shares().begin(), file.crc_shares().end());
    }
    return crcs;
  }

  void write_receipt(std::span<const Crc> crcs) const {
    const std::string draft = receipt(rank()) + ".draft";
    File::for_writing(draft).write(0, std::as_bytes(crcs));
    rename_path(draft, receipt(rank()));
  }

  [[nodiscard]] bool has_all_receipts() const {
    int found = 0;
    while (found < ranks() && is_still_there(receipt(found))) ++found;
    return found == ranks();
  }

  /// If two ranks find all receipts, the one that renames rank 0's commits. A lock file would not
  /// do: a slow call could create it after the other rank's commit had moved it.
  void commit() {
    if (!claim_file(receipt(0), taken_receipt())) return;
    const Manifest expected = manifest();
    // Read the files back before they replace an older checkpoint.
    for (const Section section : sections) {
      const TensorFile written{path_in(staging(), file_name_of(section))};
      verify_header(written, expected.files[section]);
      verify_tensors(written, expected.files[section], written.crc_shares(0, 1));
    }
    const std::string json = expected.json();
    const File file = folder_.stage(token_, Manifest::file_name);
    file.write(0, std::as_bytes(std::span{json}));
    file.sync();
    require_membership();
    folder_.commit(token_);
    has_committed_ = true;
  }

  [[nodiscard]] Manifest manifest() const {
    std::size_t tensors = 0;
    for (const Section section : sections) tensors += plan_.table(section).tensors().size();
    std::vector<Crc> all(tensors);
    std::vector<Crc> one(tensors);
    for (int writer = 0; writer < ranks(); ++writer) {
      File::for_reading(writer == 0 ? taken_receipt() : receipt(writer))
          .read(0, std::as_writable_bytes(std::span{one}));
      for (std::size_t i = 0; i < tensors; ++i) all[i] ^= one[i];
    }
    Manifest manifest{.ranks = ranks(), .is_managed = is_managed_};
    auto shares = all.begin();
    for (const Section section : sections) {
      manifest.files[section].header = crc32c(plan_.table(section).header());
      for (const StoredTensor& tensor : plan_.table(section).tensors()) {
        manifest.files[section].tensors[tensor.name] = crc_of_shares(*shares++, tensor.bytes);
      }
    }
    return manifest;
  }

  FileOperation operation_;
  SavePlan plan_;
  Folder folder_;
  std::string token_;
  bool is_managed_;
  bool has_committed_ = false;
  std::string failure_;
};

}  // namespace ddp::detail

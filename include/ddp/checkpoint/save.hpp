#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "ddp/checkpoint/catalog.hpp"
#include "ddp/checkpoint/errand.hpp"
#include "ddp/checkpoint/format/folder.hpp"
#include "ddp/checkpoint/format/manifest.hpp"
#include "ddp/checkpoint/format/safetensors.hpp"
#include "ddp/checkpoint/format/section.hpp"
#include "ddp/checkpoint/format/tensor_file.hpp"
#include "ddp/checkpoint/format/verification.hpp"
#include "ddp/checkpoint/state/entry.hpp"
#include "ddp/checkpoint/state/runs.hpp"
#include "ddp/checkpoint/state/state_dict.hpp"
#include "ddp/detail/crc32c.hpp"
#include "ddp/detail/function_ref.hpp"
#include "ddp/detail/posix/directory.hpp"
#include "ddp/detail/posix/file.hpp"
#include "ddp/detail/text.hpp"
#include "ddp/error.hpp"
#include "ddp/world/supervisor.hpp"

namespace ddp::detail {

/// One save of a checkpoint, as one rank sees it.
///
/// All ranks write into the same staged files, and each then leaves a receipt with its shares in
/// the checksums. The rank that finds all the receipts commits. So `write` makes no collective
/// call: it can run beside training, and the checkpoint counts as soon as the disk has it.
class Save {
 public:
  /// Hands over this rank's share of the state.
  using Shares = FunctionRef<void(Catalog::Share)>;

  /// Collective. It touches no file.
  Save(const StateDict& state, const std::string& directory, bool is_managed)
      : errand_{state, "save", "save to", directory},
        catalog_{state, errand_, metadata()},
        folder_{directory},
        token_{make_token(*state.world)},
        is_managed_{is_managed} {
    state.require_equal_replicas();
  }

  [[nodiscard]] const Catalog& catalog() const { return catalog_; }

  /// Runs a stage unless an earlier one has failed, and keeps its failure for `confirm`.
  void attempt(FunctionRef<void()> stage) {
    if (complaint_.empty()) complaint_ = errand_.attempt(stage);
  }

  /// Any thread may call it, once. Returns whether this rank has committed the checkpoint.
  bool write(Shares shares) {
    attempt([&] {
      require_path(folder_.path());
      require_membership();
      make_directories(staging());
      if (rank() == 0) {
        require_membership();  // Again, since the disk may have taken long.
        folder_.prepare(token_);
      }
      leave_receipt(write_tensors(shares));
      if (has_all_receipts()) commit();
    });
    return has_committed_;
  }

  /// Collective, after `write`. Returns when the checkpoint is durable, or throws on every rank.
  /// The result says whether this rank has committed it only now.
  bool confirm() {
    try {
      errand_.settle(complaint_);
      if (errand_.world().max(has_committed_)) return false;
      // A network file system may have hidden the last receipts from each other's writers.
      errand_.together([&] {
        if (rank() != 0) return;
        if (has_all_receipts()) commit();
        if (!has_committed_)
          throw_error("the ranks must all name one directory, on a file system that they share");
      });
      return has_committed_;
    } catch (const CommonError&) {
      static_cast<void>(errand_.attempt(
          [&] { remove_flat_directory(staging()); }));  // A full disk needs the room.
      errand_.settle({});
      throw;
    }
  }

  /// This rank's failure, if any.
  [[nodiscard]] const std::string& complaint() const { return complaint_; }

 private:
  static PerSection<Metadata> metadata() {
    PerSection<Metadata> all;
    for (const Section section : sections)
      all[section] = {{"format", "pt"}, {Folder::section_key, std::string{name_of(section)}}};
    return all;
  }

  void require_membership() const { supervisor_of(errand_.world()).require_membership(); }

  [[nodiscard]] int rank() const { return errand_.world().rank(); }
  [[nodiscard]] int ranks() const { return errand_.world().size(); }
  [[nodiscard]] std::string staging() const { return folder_.staging(token_); }
  [[nodiscard]] std::string receipt(int of_rank) const {
    return path_in(staging(), concat("receipt-", of_rank));
  }
  [[nodiscard]] std::string taken_receipt() const { return receipt(0) + ".taken"; }

  /// Returns this rank's shares in the checksums of all tensors, file after file.
  [[nodiscard]] std::vector<Crc> write_tensors(Shares shares) const {
    std::vector<TensorFileWriter> files;
    files.reserve(sections.size());
    for (const Section section : sections)
      files.emplace_back(folder_.stage(token_, file_name_of(section)), catalog_.table(section),
                         rank() == 0);
    RunMover mover;
    shares([&](const Entry& entry, std::size_t index) {
      TensorFileWriter& file = files[static_cast<std::size_t>(entry.section)];
      mover.take_from(entry, [&](std::int64_t offset, std::span<std::byte> run) {
        file.write(index, offset, run);
      });
    });
    std::vector<Crc> crcs;
    for (const TensorFileWriter& file : files) {
      file.sync();
      crcs.insert(crcs.end(), file.crc_shares().begin(), file.crc_shares().end());
    }
    return crcs;
  }

  void leave_receipt(std::span<const Crc> crcs) const {
    const std::string draft = receipt(rank()) + ".draft";
    File::for_writing(draft).write(0, std::as_bytes(crcs));
    rename_path(draft, receipt(rank()));
  }

  [[nodiscard]] bool has_all_receipts() const {
    int found = 0;
    while (found < ranks() && is_still_there(receipt(found))) ++found;
    return found == ranks();
  }

  /// Two ranks may both find all the receipts. The one that takes rank 0's goes on. Creating a file
  /// would not do: a slow call could still succeed after the other's commit had moved that file up.
  void commit() {
    if (!claim_file(receipt(0), taken_receipt())) return;
    const Manifest expected = manifest();
    // An older checkpoint goes only when the disk is known to hold what the ranks have written.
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
    for (const Section section : sections) tensors += catalog_.table(section).tensors().size();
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
      manifest.files[section].header = crc32c(catalog_.table(section).header());
      for (const StoredTensor& tensor : catalog_.table(section).tensors()) {
        manifest.files[section].tensors[tensor.name] = crc_of_shares(*shares++, tensor.bytes);
      }
    }
    return manifest;
  }

  Errand errand_;
  Catalog catalog_;
  Folder folder_;
  std::string token_;
  bool is_managed_;
  bool has_committed_ = false;
  std::string complaint_;
};

/// Collective.
inline void save_checkpoint(const StateDict& state, const std::string& directory) {
  Save save{state, directory, /*is_managed=*/false};
  save.write([&](Catalog::Share use) { save.catalog().for_each_share(state, use); });
  save.confirm();
}

}  // namespace ddp::detail

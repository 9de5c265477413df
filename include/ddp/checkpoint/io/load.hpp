#pragma once

#include <algorithm>
#include <cerrno>
#include <charconv>
#include <cstddef>
#include <cstdint>
#include <new>
#include <optional>
#include <set>
#include <span>
#include <string>
#include <vector>

#include "ddp/checkpoint/entry.hpp"
#include "ddp/checkpoint/format/directory.hpp"
#include "ddp/checkpoint/format/row_major_copier.hpp"
#include "ddp/checkpoint/format/safetensors.hpp"
#include "ddp/checkpoint/io/file_operation.hpp"
#include "ddp/checkpoint/state_dict.hpp"
#include "ddp/detail/bytes.hpp"
#include "ddp/detail/crc32c.hpp"
#include "ddp/detail/function_ref.hpp"
#include "ddp/detail/posix/directory.hpp"
#include "ddp/detail/posix/file.hpp"
#include "ddp/detail/quoted.hpp"
#include "ddp/detail/text.hpp"
#include "ddp/detail/warn.hpp"
#include "ddp/error.hpp"
#include "ddp/world/control_plane.hpp"
#include "ddp/world/payload.hpp"
#include "ddp/world/supervisor.hpp"
#include "ddp/world/world.hpp"

namespace ddp::detail {

/// Thrown for a checkpoint that is absent, incomplete or corrupt. One that is newer, does not fit,
/// or may not be read is not damaged, since falling back to an older one would lose work.
class DamagedCheckpoint : public CommonError {
 public:
  using CommonError::CommonError;
};

/// One load of a checkpoint. Nothing is written until every byte has passed its checksum and every
/// tensor has been found to fit, so a load that is refused leaves the state as it was.
class Load {
 public:
  /// Collective. Opens the files and verifies their checksums. Each rank reads a part.
  Load(const StateDict& state, const std::string& directory)
      : state_{&state}, operation_{state, "load", "load", directory}, folder_{directory} {
    read_manifest();
    run_reading_stage([&] {
      for (const Section section : sections) open(section);
    });
    for (const Section section : sections) verify(section);
  }

  /// Collective.
  void restore() {
    StateDict state = *state_;
    operation_.run_on_all_ranks([&] {
      state.absent_extras = find_absent_extras();
      state.for_each_entry(Traversal::validate, [&](const Entry& entry) { check(entry); });
      for (const Section section : sections) require_all_used(section);
    });
    for (const std::string& name : state.absent_extras) {
      if (state.world->rank() == 0)
        tell(concat(Quoted{folder_.path()}, " has no extra ", Quoted{name},
                    ", which stays as it is"));
    }
    state.rewrite([&](const Entry& entry) { fill(entry); });
    operation_.agree_on_error({});
  }

 private:
  [[nodiscard]] const TensorFile& file(Section section) const {
    return files_[static_cast<std::size_t>(section)];
  }

  /// Collective. Runs a stage that reads the files. Throws `DamagedCheckpoint` if it fails, unless
  /// the cause is another than damage, such as permissions or lack of memory.
  void run_reading_stage(FunctionRef<void()> stage) const {
    bool is_other_failure = false;
    const std::string failure = operation_.attempt([&] {
      try {
        stage();
      } catch (const FileError& error) {
        is_other_failure = error.code() != ENOENT && error.code() != EIO;
        throw;
      } catch (const std::bad_alloc&) {
        is_other_failure = true;
        throw;
      }
    });
    try {
      operation_.agree_on_error(failure);
    } catch (const CommonError& error) {
      if (state_->world->max(is_other_failure)) throw;
      throw DamagedCheckpoint{error.what()};
    }
  }

  void hint_at_history() const {
    for (const std::string& name : list_directory(folder_.path())) {
      if (name.starts_with("step-"))
        throw_error("it holds checkpoints such as ", Quoted{name},
                    "; name one, or use ddp::Checkpoints::resume()");
    }
  }

  /// All ranks parse rank 0's text, so they throw the same error without further communication.
  void read_manifest() {
    World& world = *state_->world;
    std::string path;
    std::string json;
    run_reading_stage([&] {
      require_path(folder_.path());
      path = folder_.locate(Manifest::file_name);
      if (world.rank() != 0) return;
      if (!path_exists(path)) hint_at_history();
      json = Manifest::read_json(path);
    });
    json = world.broadcast(json);
    try {
      manifest_ = Manifest::parse(json);
    } catch (const NewerFormat& error) {
      throw CommonError{concat("cannot load ", Quoted{path}, ": ", error.what())};
    } catch (const Error& error) {
      throw DamagedCheckpoint{concat("cannot load ", Quoted{path}, ": ", error.what())};
    }
  }

  void open(Section section) {
    const TensorFile& opened = files_.emplace_back(folder_.locate(file_name_of(section)));
    verify_header(opened, manifest_.files[section]);
    is_used_[section].resize(opened.table().tensors().size());
  }

  void verify(Section section) {
    World& world = *state_->world;
    std::vector<Crc> own;
    run_reading_stage([&] { own = file(section).crc_shares(world.rank(), world.size()); });
    const auto join = [](Bytes& total, int /*rank*/, std::span<const std::byte> part) {
      for (std::size_t i = 0; i < total.size(); ++i) total[i] ^= part[i];
    };
    const std::span<const std::byte> bytes = std::as_bytes(std::span{own});
    copy_bytes(control_plane_of(world).combine(call_on<Crc>("load", bytes.size()), bytes, join),
               own.data());
    run_reading_stage([&] { verify_tensors(file(section), manifest_.files[section], own); });
  }

  /// Returns the stored tensor for `entry`, and marks it as used. Throws if none fits.
  const StoredTensor& match(const Entry& entry) {
    const TensorFile& source = file(entry.section);
    if (entry.distribution == Distribution::per_rank && manifest_.ranks != state_->world->size()) {
      throw_error(Quoted{entry.name}, " is kept for each rank, but ", manifest_.ranks, " saved ",
                  Quoted{source.path()}, " and there are ", state_->world->size(), " now");
    }
    const std::optional<std::size_t> index = source.table().find(entry.name);
    if (!index) {
      const bool is_new =
          entry.section == Section::extras && !stored_extras().contains(extra_of(entry.name));
      throw_error(Quoted{source.path()}, " has no tensor ", Quoted{entry.name},
                  is_new ? "; to add an extra to a run, wrap it in ddp::named" : "",
                  entry.section == Section::optimizer
                      ? "; the saved run may have had another optimizer, precision or other policy"
                      : "");
    }
    is_used_[entry.section][*index] = true;

    const StoredTensor& stored = source.table().tensors()[*index];
    StoredTensor wanted = as_stored(entry);
    if (entry.resize && !stored.shape.empty()) wanted.shape.front() = stored.shape.front();
    if (stored.dtype != wanted.dtype || stored.shape != wanted.shape) {
      throw_error(Quoted{entry.name}, " is ", stored.describe_form(), " in ", Quoted{source.path()},
                  ", but ", as_stored(entry).describe_form(), " here");
    }
    return stored;
  }

  void check(const Entry& entry) {
    entry.is_read_early ? fill(entry) : static_cast<void>(match(entry));
  }

  void fill(Entry entry) {
    if (entry.is_optional && !file(entry.section).table().find(entry.name)) return;
    const StoredTensor& stored = match(entry);
    if (entry.resize)
      entry.slice = {(*entry.resize)(static_cast<std::size_t>(stored.shape.front())), 0,
                     stored.shape.front()};
    copier_.copy_in(entry, [&](std::int64_t offset, std::span<std::byte> run) {
      file(entry.section).read(stored, offset, run);
    });
  }

  void require_all_used(Section section) const {
    for (std::size_t i = 0; const StoredTensor& tensor : file(section).table().tensors()) {
      if (is_used_[section][i++] || is_another_ranks(tensor.name) ||
          (section == Section::extras && is_left_out(tensor.name)))
        continue;
      throw_error(Quoted{file(section).path()}, " has the tensor ", Quoted{tensor.name},
                  ", for which there is no place here");
    }
  }

  /// Returns whether the tensor is the `per_rank` state of another rank, which checks it itself.
  [[nodiscard]] bool is_another_ranks(const std::string& name) const {
    const std::size_t mark = name.rfind(rank_suffix);
    if (mark == std::string::npos) return false;
    int owner = -1;
    std::from_chars(name.data() + mark + rank_suffix.size(), name.data() + name.size(), owner);
    return owner >= 0 && owner < state_->world->size() && owner != state_->world->rank();
  }

  static std::string extra_of(const std::string& tensor) {
    return tensor.substr(0, tensor.find_first_of(".@"));
  }

  /// Returns whether the tensor belongs to an extra that this load did not ask for.
  [[nodiscard]] bool is_left_out(const std::string& tensor) const {
    const std::vector<std::string>& wanted = state_->extras;
    return std::find(wanted.begin(), wanted.end(), extra_of(tensor)) == wanted.end();
  }

  [[nodiscard]] std::set<std::string> stored_extras() const {
    std::set<std::string> names;
    for (const StoredTensor& tensor : file(Section::extras).table().tensors())
      names.insert(extra_of(tensor.name));
    return names;
  }

  /// Returns the named extras that the checkpoint lacks. Throws if it also has an extra that the
  /// load did not ask for, since a name has then probably changed.
  [[nodiscard]] std::vector<std::string> find_absent_extras() const {
    std::set<std::string> stored = stored_extras();
    std::vector<std::string> absent;
    for (const std::string& name : state_->extras) {
      if (stored.erase(name) == 0 && !is_unnamed_extra(name)) absent.push_back(name);
    }
    if (absent.empty() || stored.empty()) return absent;
    throw_error("it has no extra ", Quoted{absent.front()}, ", but has ", Quoted{*stored.begin()},
                ", for which there is no place here; an extra keeps its name or its position for a "
                "whole run");
  }

  const StateDict* state_;
  FileOperation operation_;
  Folder folder_;
  Manifest manifest_;
  std::vector<TensorFile> files_;
  PerSection<std::vector<bool>> is_used_;
  RowMajorCopier copier_;
};

}  // namespace ddp::detail

#pragma once

#include <cerrno>
#include <charconv>
#include <cstddef>
#include <cstdint>
#include <map>
#include <new>
#include <optional>
#include <set>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "ddp/checkpoint/errand.hpp"
#include "ddp/checkpoint/format/folder.hpp"
#include "ddp/checkpoint/format/manifest.hpp"
#include "ddp/checkpoint/format/safetensors.hpp"
#include "ddp/checkpoint/format/section.hpp"
#include "ddp/checkpoint/format/tensor_file.hpp"
#include "ddp/checkpoint/format/verification.hpp"
#include "ddp/checkpoint/state/entry.hpp"
#include "ddp/checkpoint/state/extras.hpp"
#include "ddp/checkpoint/state/runs.hpp"
#include "ddp/checkpoint/state/scope.hpp"
#include "ddp/checkpoint/state/state_dict.hpp"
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

/// A checkpoint that is absent, incomplete or corrupt. One that is newer, does not fit, or may not
/// be read is not damaged: falling back to an older one would throw work away.
class DamagedCheckpoint : public CommonError {
 public:
  using CommonError::CommonError;
};

/// One load of a checkpoint. Nothing is written until every byte has passed its checksum and every
/// tensor has been found to fit, so a load that is refused leaves the state as it was.
class Load {
 public:
  /// Collective. Opens the files, and checks all their bytes, of which each rank reads a part.
  Load(const StateDict& state, const std::string& directory)
      : state_{&state}, errand_{state, "load", "load", directory}, folder_{directory} {
    read_manifest();
    examine([&] {
      for (const Section section : sections) open(section);
    });
    for (const Section section : sections) verify(section);
  }

  /// Collective.
  void restore() {
    StateDict state = *state_;
    errand_.together([&] {
      state.absent_extras = find_absent_extras();
      state.walk(Walk::Purpose::check, [&](const Entry& entry) { check(entry); });
      for (const Section section : sections) require_all_used(section);
    });
    for (const std::string& name : state.absent_extras) {
      if (state.world->rank() == 0)
        tell(concat(Quoted{folder_.path()}, " has no extra ", Quoted{name},
                    ", which stays as it is"));
    }
    state.rewrite([&](const Entry& entry) { fill(entry); });
    errand_.settle({});
  }

 private:
  [[nodiscard]] const TensorFile& file(Section section) const {
    return files_[static_cast<std::size_t>(section)];
  }

  /// Collective. Runs a stage that reads the files, and tells damage from other failures.
  void examine(FunctionRef<void()> stage) const {
    bool is_other_failure = false;
    const std::string complaint = errand_.attempt([&] {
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
      errand_.settle(complaint);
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

  /// All ranks parse the same text, and so throw alike.
  void read_manifest() {
    World& world = *state_->world;
    std::string path;
    std::string json;
    examine([&] {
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
    examine([&] { own = file(section).crc_shares(world.rank(), world.size()); });
    const auto join = [](Bytes& total, int /*rank*/, std::span<const std::byte> part) {
      for (std::size_t i = 0; i < total.size(); ++i) total[i] ^= part[i];
    };
    const std::span<const std::byte> bytes = std::as_bytes(std::span{own});
    copy_bytes(control_plane_of(world).combine(call_on<Crc>("load", bytes.size()), bytes, join),
               own.data());
    examine([&] { verify_tensors(file(section), manifest_.files[section], own); });
  }

  /// The stored tensor that fits `entry`.
  const StoredTensor& match(const Entry& entry) {
    const TensorFile& source = file(entry.section);
    if (entry.spread == Spread::per_rank && manifest_.ranks != state_->world->size()) {
      throw_error(Quoted{entry.name}, " is kept for each rank, but ", manifest_.ranks, " saved ",
                  Quoted{source.path()}, " and there are ", state_->world->size(), " now");
    }
    const std::optional<std::size_t> index = source.table().find(entry.name);
    if (!index) {
      const bool is_new =
          entry.section == Section::extras && !stored_extras().contains(extra_of(entry.name));
      throw_error(Quoted{source.path()}, " has no tensor ", Quoted{entry.name},
                  is_new ? "; to add an extra to a run, wrap it in ddp::named" : "");
    }
    is_used_[entry.section][*index] = true;

    const StoredTensor& stored = source.table().tensors()[*index];
    StoredTensor wanted = entry.as_stored();
    if (entry.resize && !stored.shape.empty()) wanted.shape.front() = stored.shape.front();
    if (stored.dtype != wanted.dtype || stored.shape != wanted.shape) {
      throw_error(Quoted{entry.name}, " is ", stored.describe_form(), " in ", Quoted{source.path()},
                  ", but ", entry.as_stored().describe_form(), " here");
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
      entry.piece = {(*entry.resize)(static_cast<std::size_t>(stored.shape.front())), 0,
                     stored.shape.front()};
    mover_.put_into(entry, [&](std::int64_t offset, std::span<std::byte> run) {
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

  /// Whether the name is marked as the `per_rank` state of another rank, which then checks it.
  [[nodiscard]] bool is_another_ranks(const std::string& name) const {
    const std::size_t mark = name.rfind(rank_mark);
    if (mark == std::string::npos) return false;
    int owner = -1;
    std::from_chars(name.data() + mark + rank_mark.size(), name.data() + name.size(), owner);
    return owner >= 0 && owner < state_->world->size() && owner != state_->world->rank();
  }

  static std::string extra_of(const std::string& tensor) {
    return tensor.substr(0, tensor.find_first_of(".@"));
  }

  /// A load may leave out extras that have names, and the last ones of the others.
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

  /// If the checkpoint also has an extra that nothing takes, a name has probably changed.
  [[nodiscard]] std::vector<std::string> find_absent_extras() const {
    std::set<std::string> stored = stored_extras();
    std::vector<std::string> absent;
    for (const std::string& name : state_->extras) {
      if (stored.erase(name) == 0 && !is_position(name)) absent.push_back(name);
    }
    if (absent.empty() || stored.empty()) return absent;
    throw_error("it has no extra ", Quoted{absent.front()}, ", but has ", Quoted{*stored.begin()},
                ", for which there is no place here; an extra keeps its name or its position for a "
                "whole run");
  }

  const StateDict* state_;
  Errand errand_;
  Folder folder_;
  Manifest manifest_;
  std::vector<TensorFile> files_;
  PerSection<std::vector<bool>> is_used_;
  RunMover mover_;
};

}  // namespace ddp::detail

#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <map>
#include <span>
#include <utility>
#include <vector>

#include "ddp/detail/bytes.hpp"
#include "ddp/detail/clock.hpp"
#include "ddp/detail/function_ref.hpp"
#include "ddp/detail/text.hpp"
#include "ddp/world/abort_state.hpp"
#include "ddp/world/cluster/connection.hpp"
#include "ddp/world/connection_pool.hpp"
#include "ddp/world/control_plane.hpp"
#include "ddp/world/elastic/snapshot.hpp"
#include "ddp/world/elastic/snapshot_placement.hpp"
#include "ddp/world/elastic/snapshot_server.hpp"
#include "ddp/world/link.hpp"
#include "ddp/world/supervisor.hpp"
#include "ddp/world/transfer.hpp"
#include "ddp/world/world.hpp"

namespace ddp::detail {

/// Moves snapshots between the ranks of one generation. Only `recover` is collective: the other
/// calls go to a peer's `SnapshotServer`, and need nothing of that peer's program.
class SnapshotExchange {
 public:
  /// `store` and `abort_state` must outlive it.
  SnapshotExchange(const SocketAddress& host, const Credentials& credentials, SnapshotStore& store,
                   AbortState& abort_state)
      : credentials_{credentials}, store_{&store}, server_{host, credentials, store, abort_state} {}

  /// Collective over all members. Chooses the snapshots that the job goes on from, and makes up for
  /// their lost copies. `active` lists the members that will run, in the order of their new ranks.
  /// All later calls use those ranks.
  void recover(World& members, const std::vector<int>& active) {
    addresses_ = members.all_gather(server_.address());
    choose(members.all_gather(store_->ids()));
    supervisor_of(members).guard([&] { replicate(supervisor_of(members), active); });
    disconnect();
    share_pieces(members);

    // Each active rank has its copies now, so no other snapshot is needed any more.
    store_->remove_if([&](const Snapshot& own) {
      const std::vector<int>* holders = holders_of(own.id);
      return holders == nullptr ||
             std::find(holders->begin(), holders->end(), members.rank()) == holders->end();
    });
    renumber(active);
  }

  [[nodiscard]] SnapshotStore& store() const { return *store_; }

  /// Returns the snapshots of all slots that `recover` has chosen.
  [[nodiscard]] std::span<const HeldSnapshot> chosen() const { return chosen_; }

  /// Returns once `rank` has a copy.
  void put(Supervisor& supervisor, int rank, const Snapshot& snapshot) {
    ask(supervisor, rank, {.kind = Kind::put, .id = snapshot.id}, [&](const SnapshotChannel& peer) {
      peer.send_snapshot(snapshot, is_near(supervisor, rank));
    });
  }

  /// Returns a snapshot that this process has or can map, or else null.
  SharedSnapshot find_or_map(Supervisor& supervisor, const HeldSnapshot& held) {
    const int rank = held.holders.front();
    if (SharedSnapshot own = store_->find(held.id); own || !is_near(supervisor, rank)) return own;
    bool is_shared = false;
    ask(supervisor, rank, {.kind = Kind::is_shared, .id = held.id},
        [&](const SnapshotChannel& peer) { is_shared = peer.receive_as<bool>(); });
    return is_shared ? get(supervisor, rank, held.id) : nullptr;
  }

  /// Fills `to` from `offset` on in one of `held.pieces`.
  void read(Supervisor& supervisor, const HeldSnapshot& held, std::size_t piece, std::size_t offset,
            std::span<std::byte> to) {
    ask(supervisor, held.holders.front(), {Kind::read, 0, held.id, piece, offset, to.size()},
        [&](const SnapshotChannel& peer) { peer.receive(to); });
  }

  /// Closes this rank's connections. The next call opens the one that it needs.
  void disconnect() { links_.clear(); }

 private:
  using Kind = SnapshotRequest::Kind;

  static bool is_near(const Supervisor& supervisor, int rank) {
    const Topology& topology = supervisor.topology();
    return topology.machine_of(rank) == topology.machine_of(supervisor.rank());
  }

  [[nodiscard]] const std::vector<int>* holders_of(const SnapshotId& id) const {
    const auto found = std::find_if(chosen_.begin(), chosen_.end(),
                                    [&](const HeldSnapshot& held) { return held.id == id; });
    return found != chosen_.end() ? &found->holders : nullptr;
  }

  void choose(const std::vector<std::vector<SnapshotId>>& by_rank) {
    std::map<std::int64_t, SnapshotInventory> by_slot;
    for (int rank = 0; const std::vector<SnapshotId>& ids : by_rank) {
      for (const SnapshotId& id : ids) by_slot[id.slot].add(id, rank);
      ++rank;
    }
    for (const auto& slot : by_slot) {
      const std::vector<HeldSnapshot> chosen = slot.second.choose();
      const SnapshotId point = chosen.empty() ? SnapshotId{} : chosen.front().id;
      // The run will reach the serials of these again, so they must be gone before any rank does.
      store_->remove_if([&](const Snapshot& own) {
        return own.id.slot == slot.first &&
               (own.id.serial > point.serial || own.id.base > point.base);
      });
      chosen_.insert(chosen_.end(), chosen.begin(), chosen.end());
    }
  }

  /// Fetches the copies that fall to this rank. Afterwards only active ranks count as holders.
  void replicate(Supervisor& supervisor, const std::vector<int>& active) {
    CopyPlacement placement{supervisor.topology().machines, active};
    std::vector<bool> is_active(addresses_.size());
    for (const int rank : active) is_active[static_cast<std::size_t>(rank)] = true;
    for (HeldSnapshot& held : chosen_) {
      const std::vector<int> added = placement.add_holders(held.holders, held.id.copies);
      if (std::find(added.begin(), added.end(), supervisor.rank()) != added.end())
        store_->add(get(supervisor, source_among(held.holders, supervisor), held.id));
      std::erase_if(held.holders,
                    [&](int rank) { return !is_active[static_cast<std::size_t>(rank)]; });
      held.holders.insert(held.holders.end(), added.begin(), added.end());
    }
  }

  /// Prefers a holder on this machine, and spreads the ranks that ask over the holders.
  static int source_among(const std::vector<int>& holders, const Supervisor& supervisor) {
    std::vector<int> near = holders;
    std::erase_if(near, [&](int rank) { return !is_near(supervisor, rank); });
    const std::vector<int>& best = near.empty() ? holders : near;
    return best[static_cast<std::size_t>(supervisor.rank()) % best.size()];
  }

  /// Collective. Gives all ranks the pieces of each snapshot, from its first holder.
  void share_pieces(World& members) {
    Bytes own;
    for (const HeldSnapshot& held : chosen_) {
      if (held.holders.front() != members.rank()) continue;
      const SharedSnapshot snapshot = store_->find(held.id);
      const std::span<const std::byte> pieces = std::as_bytes(std::span{snapshot->pieces});
      copy_bytes(pieces, add_frame(own, pieces.size()));
    }
    const std::vector<Bytes> all = members.all_gather(own);
    std::vector<std::vector<std::span<const std::byte>>> frames;
    frames.reserve(all.size());
    for (const Bytes& part : all) frames.push_back(split_frames(part));
    std::vector<std::size_t> taken(all.size());
    for (HeldSnapshot& held : chosen_) {
      const auto holder = static_cast<std::size_t>(held.holders.front());
      held.pieces = decode<std::vector<SnapshotPiece>>(frames[holder][taken[holder]++]);
    }
  }

  void renumber(const std::vector<int>& active) {
    std::vector<int> new_ranks(addresses_.size());
    std::vector<SocketAddress> addresses;
    for (const int old : active) {
      new_ranks[static_cast<std::size_t>(old)] = static_cast<int>(addresses.size());
      addresses.push_back(addresses_[static_cast<std::size_t>(old)]);
    }
    addresses_ = std::move(addresses);
    for (HeldSnapshot& held : chosen_) {
      for (int& rank : held.holders) rank = new_ranks[static_cast<std::size_t>(rank)];
    }
  }

  SharedSnapshot get(Supervisor& supervisor, int rank, const SnapshotId& id) {
    SharedSnapshot result;
    ask(supervisor, rank, {Kind::get, is_near(supervisor, rank) ? 1U : 0U, id},
        [&](const SnapshotChannel& peer) {
          peer.receive_snapshot(
              id, [](std::size_t bytes) { return SnapshotBuffer::allocate(bytes); },
              [&](SharedSnapshot snapshot) { result = std::move(snapshot); });
        });
    return result;
  }

  void ask(Supervisor& supervisor, int rank, const SnapshotRequest& request,
           FunctionRef<void(const SnapshotChannel&)> rest) {
    supervisor.throw_if_failed();  // An earlier request may have been cut short.
    const Link& link = link_to(supervisor, rank);
    const auto send = [&](std::span<const std::byte> bytes) { send_all(supervisor, link, bytes); };
    const auto receive = [&](std::span<std::byte> bytes) { receive_all(supervisor, link, bytes); };
    send(bytes_of(request));
    rest({send, receive});
  }

  const Link& link_to(Supervisor& supervisor, int rank) {
    Link& link = links_[rank];
    if (link.socket.is_open()) return link;
    const SocketAddress& address = addresses_[static_cast<std::size_t>(rank)];
    Connector connector{{&address, 1}, {}, credentials_};
    link = {rank, await_connection(supervisor, connector)};
    if (!link.socket.is_open()) supervisor.fail_on_lost_link(rank);
    return link;
  }

  Credentials credentials_;
  SnapshotStore* store_;
  SnapshotServer server_;
  std::vector<SocketAddress> addresses_;  // These are of the servers, by rank.
  std::vector<HeldSnapshot> chosen_;
  std::map<int, Link> links_;
};

}  // namespace ddp::detail

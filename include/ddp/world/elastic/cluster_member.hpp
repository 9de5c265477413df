/// An elastic job whose processes something else has started.
#pragma once

#include <cstdint>
#include <cstdlib>
#include <optional>
#include <string>
#include <utility>

#include "ddp/detail/function_ref.hpp"
#include "ddp/detail/posix/socket_address.hpp"
#include "ddp/detail/warn.hpp"
#include "ddp/error.hpp"
#include "ddp/world/cluster/environment.hpp"
#include "ddp/world/cluster/join.hpp"
#include "ddp/world/cluster/venue.hpp"
#include "ddp/world/elastic/enlistment.hpp"
#include "ddp/world/elastic/service.hpp"
#include "ddp/world/membership.hpp"
#include "ddp/world/options.hpp"
#include "ddp/world/rank_function.hpp"
#include "ddp/world/world.hpp"

namespace ddp::detail {

/// A newcomer has none of the launcher's variables, so only the user's name the door. Whoever comes
/// in gets the weights, so without a secret it stays shut.
inline Venue venue_of_door(JobEnvironment job) {
  job.id = concat("door ", job.users_id);
  return {std::move(job), 0};
}

inline Door door_at(const Venue& venue) {
  const auto open = [venue] {
    try {
      return venue.job().admits_newcomers() ? venue.listen() : FileDescriptor{};
    } catch (const Error& error) {
      warn(concat("no rank can join through this machine: ", error.what()));
      return FileDescriptor{};
    }
  };
  return {venue.credentials(), venue.describe(), {}, open};
}

inline Member member_at(const Venue& venue) {
  const Introduction own = venue.introduction();
  return {.host = own.host, .machine = own.machine};
}

inline Service::Result join_running_job(const JobEnvironment& job, const LaunchOptions& options,
                                        FunctionRef<int(World&)> body) {
  const Venue venue = venue_of_door(job);
  Door door = door_at(venue);
  door.addresses = venue.addresses();
  if (door.addresses.empty())
    throw_error("cannot join the job at ", door.description, ": the name does not resolve");
  if (job.address.empty()) keep_nccl_on_loopback();
  std::optional<SocketAddress> chosen;
  if (!job.interface.empty()) chosen = address_of_interface(job.interface);
  return Service{options, {options.min_ranks, options.timeout}, door, body}.join(member_at(venue),
                                                                                 chosen);
}

/// The founders meet as the ranks of any job do, and use that world only to introduce themselves.
inline Service::Result found_job(const JobEnvironment& job, const LaunchOptions& options,
                                 FunctionRef<int(World&)> body) {
  if (job.size < options.min_ranks || job.size > max_members) {
    throw_error("a job with 'min_ranks' ", options.min_ranks, " must start with ",
                options.min_ranks, " to ", max_members, " ranks, not ", job.size);
  }
  const Venue venue = venue_of_door(job);
  Enlistment enlistment;
  {
    LaunchOptions fixed = options;
    fixed.min_ranks = 0;
    Membership member = join_job(job, start_timeout_of(options), next_meeting_number());
    if (job.address.empty()) keep_nccl_on_loopback();
    World world = make_world(std::move(member), fixed);
    Member self = member_at(venue);
    self.id.first_rank = static_cast<std::uint32_t>(world.rank());
    self.address = supervisor_of(world).topology().address;
    enlistment = supervisor_of(world).guard([&] { return Enlistment::of(self); });
    enlistment.known = world.all_gather(enlistment.self);
    enlistment.restarts = world.restarts();
  }
  const Door door = door_at(venue);
  return Service{options, {options.min_ranks, options.timeout}, door, body}.serve(
      std::move(enlistment));
}

/// Empty if the environment describes no job.
inline std::optional<int> serve_in_cluster(const LaunchOptions& options,
                                           FunctionRef<int(World&)> body) {
  Service::Result result;
  try {
    const EnvironmentReader environment;
    if (const std::optional<JobEnvironment> running = environment.read_job_to_join()) {
      result = join_running_job(*running, options, body);
    } else if (const std::optional<JobEnvironment> job = environment.read(options.ranks)) {
      result = found_job(*job, options, body);
    } else {
      return std::nullopt;
    }
  } catch (const Error& error) {
    result = {Ending::failed, EXIT_FAILURE, error.what()};
  }
  return announce_end(result.status, result.reason);
}

}  // namespace ddp::detail

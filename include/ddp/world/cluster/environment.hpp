#pragma once

#include <sys/socket.h>

#include <algorithm>
#include <charconv>
#include <cstdint>
#include <cstdlib>
#include <functional>
#include <limits>
#include <optional>
#include <string>
#include <string_view>
#include <system_error>
#include <utility>

#include "ddp/detail/posix/socket_address.hpp"
#include "ddp/detail/quoted.hpp"
#include "ddp/detail/text.hpp"
#include "ddp/detail/warn.hpp"
#include "ddp/error.hpp"
#include "ddp/world/cluster/key_file.hpp"

namespace ddp::detail {

/// What a launcher has told one of its processes about their job.
struct JobEnvironment {
  static constexpr int max_ranks = 16'384;

  int rank = 0;
  int size = 1;
  /// Rank 0's. Empty if all ranks are on this machine.
  std::string address{};
  /// 0 if the job may choose.
  Port port = 0;
  /// Whether the launcher itself listens on `port`.
  bool is_port_held = false;
  /// Tells this job, and this attempt at it, from others. It may be empty.
  std::string id{};
  int restarts = 0;
  std::string secret{};
  /// Each is empty unless the user has chosen one.
  std::string interface{};
  std::string host{};
  /// The part of `id` that the user has given.
  std::string users_id{};
  /// If `secret` is empty, this says why the key file could not stand in.
  std::string key_file_error{};

  /// Whether the user has said enough for another process to find the job, and to be trusted.
  [[nodiscard]] bool admits_newcomers() const {
    return !secret.empty() && (port != 0 || !users_id.empty());
  }
};

/// The first host of a Slurm host list, such as `gpu-a[07-09,12]x[1-2],cpu3`.
inline std::string first_host_of(std::string_view list) {
  std::string host;
  while (!list.empty() && list.front() != ',') {
    if (list.front() == '[') {
      host += list.substr(1, list.find_first_of(",-]") - 1);
      list.remove_prefix(std::min(list.find(']'), list.size() - 1) + 1);
    } else {
      host += list.front();
      list.remove_prefix(1);
    }
  }
  return host;
}

/// Reads the variables of torchrun, Open MPI, MPICH and srun.
class EnvironmentReader {
 public:
  /// As `getenv`.
  using Lookup = std::function<const char*(const char* name)>;

  explicit EnvironmentReader(Lookup lookup = std::getenv) : lookup_{std::move(lookup)} {}

  /// Empty outside a job. Launchers run inside each other, as torchrun does under srun, and the
  /// innermost is the one that counts. Throws, naming the variable, if one is wrong or missing.
  ///
  /// `ranks` is how many the program would fork. A launcher that has started only one process
  /// leaves that to the program.
  [[nodiscard]] std::optional<JobEnvironment> read(std::int64_t ranks = 1) const {
    if (is_joining()) throw_error("DDP_JOIN is set, but only a job with 'min_ranks' can be joined");
    std::optional<JobEnvironment> job;
    if (has("RANK") && has("WORLD_SIZE")) {
      job = from_torchrun();
    } else if (has("OMPI_COMM_WORLD_RANK")) {
      job = from_open_mpi();
    } else if (has("PMI_RANK") && (has("MPI_LOCALNRANKS") || !is_slurm_step())) {
      job = from_mpich();
    } else if (is_slurm_step()) {
      job = from_srun();
    }
    if (!job) require_no_half_job(ranks);
    if (!job || (job->size == 1 && ranks > 1)) return std::nullopt;
    if (job->rank == 0 && ranks > job->size)
      tell(concat("the launcher has started ", job->size, " processes, so the job has ", job->size,
                  " ranks and not ", ranks));
    add_users_choices(*job);
    return job;
  }

  /// Empty unless this process is to join an elastic job that is running.
  [[nodiscard]] std::optional<JobEnvironment> read_job_to_join() const {
    if (!is_joining()) return std::nullopt;
    JobEnvironment job{.address = text("MASTER_ADDR")};
    add_users_choices(job);
    if (!job.admits_newcomers())
      throw_error(
          "DDP_JOIN needs the job's DDP_SECRET or key file, and its MASTER_PORT or DDP_JOB_ID");
    return job;
  }

 private:
  [[nodiscard]] bool is_joining() const { return has("DDP_JOIN") && number("DDP_JOIN", 0, 1) == 1; }

  [[nodiscard]] std::string text(const char* name) const {
    const char* value = lookup_(name);
    return trimmed(value != nullptr ? value : "");
  }

  [[nodiscard]] bool has(const char* name) const { return !text(name).empty(); }

  [[nodiscard]] int number(const char* name, int lowest, int highest) const {
    const std::string digits = text(name);
    int value = 0;
    const auto [stop, error] = std::from_chars(digits.data(), digits.data() + digits.size(), value);
    if (error != std::errc{} || stop != digits.data() + digits.size() || value < lowest ||
        value > highest) {
      throw_error(name, " must be a number from ", lowest, " to ", highest, ", not ",
                  Quoted{digits});
    }
    return value;
  }

  [[nodiscard]] int count_or_zero(const char* name) const {
    return has(name) ? number(name, 0, std::numeric_limits<int>::max()) : 0;
  }

  /// A script whose variable was empty would otherwise run each process as a job of its own. A
  /// batch script may set WORLD_SIZE for the steps that follow.
  void require_no_half_job(std::int64_t ranks) const {
    if (has("RANK") && (text("RANK") != "0" || lookup_("WORLD_SIZE") != nullptr))
      throw_error("RANK is ", Quoted{text("RANK")},
                  ", but WORLD_SIZE is not set; set both or neither");
    const bool is_meant_for_others = has("SLURM_JOB_ID") || text("WORLD_SIZE") == concat(ranks);
    if (has("WORLD_SIZE") && text("WORLD_SIZE") != "1" &&
        (lookup_("RANK") != nullptr || !is_meant_for_others))
      throw_error("WORLD_SIZE is ", Quoted{text("WORLD_SIZE")},
                  ", but RANK is not set; set both or neither");
  }

  /// `own_address` is where rank 0 is, unless MASTER_ADDR says.
  [[nodiscard]] JobEnvironment place(const char* rank, const char* size, bool is_on_one_machine,
                                     const std::string& own_address) const {
    JobEnvironment job{.size = number(size, 1, JobEnvironment::max_ranks)};
    job.rank = number(rank, 0, job.size - 1);
    if (is_on_one_machine || job.size == 1) return job;
    job.address = has("MASTER_ADDR") ? text("MASTER_ADDR") : own_address;
    if (job.address.empty())
      throw_error("set MASTER_ADDR to the name or address of rank 0's machine, on every rank");
    return job;
  }

  [[nodiscard]] JobEnvironment from_torchrun() const {
    JobEnvironment job =
        place("RANK", "WORLD_SIZE", text("LOCAL_WORLD_SIZE") == text("WORLD_SIZE"), "");
    job.is_port_held = text("TORCHELASTIC_USE_AGENT_STORE") == "True";
    job.restarts = count_or_zero("TORCHELASTIC_RESTART_COUNT");
    // The run's id may be "none", and the launcher outlives a restart. But each machine counts only
    // the restarts that it caused. There, all have ended their old ranks before any starts new
    // ones.
    if (job.is_port_held || has("TORCHELASTIC_RUN_ID"))
      job.id = concat("torchrun ", text("TORCHELASTIC_RUN_ID"), " ",
                      job.address.empty() ? job.restarts : 0);
    return job;
  }

  [[nodiscard]] JobEnvironment from_open_mpi() const {
    JobEnvironment job = place("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE",
                               text("OMPI_COMM_WORLD_LOCAL_SIZE") == text("OMPI_COMM_WORLD_SIZE"),
                               first_host_of(text("SLURM_JOB_NODELIST")));
    job.id = text("PMIX_NAMESPACE") + text("OMPI_MCA_ess_base_jobid") +
             text("OMPI_MCA_orte_precondition_transports");
    return job;
  }

  [[nodiscard]] JobEnvironment from_mpich() const {
    JobEnvironment job = place("PMI_RANK", "PMI_SIZE", text("MPI_LOCALNRANKS") == text("PMI_SIZE"),
                               first_host_of(text("SLURM_JOB_NODELIST")));
    // It gives a job no name. But on one machine, all ranks have a socket to the same process of
    // its.
    ucred proxy{};
    socklen_t length = sizeof proxy;
    if (job.address.empty() && has("PMI_FD") &&
        ::getsockopt(count_or_zero("PMI_FD"), SOL_SOCKET, SO_PEERCRED, &proxy, &length) == 0 &&
        proxy.pid > 0) {
      job.id = concat("mpich ", proxy.pid);
    } else if (is_slurm_step()) {
      job.id = slurm_step_id();
    }
    return job;
  }

  /// A batch script has the job's variables but no step's. A shell from `srun --pty` is a step of
  /// one task, in which people start programs as on any machine.
  [[nodiscard]] bool is_slurm_step() const {
    return has("SLURM_PROCID") && has("SLURM_STEP_NUM_TASKS") &&
           !(has("SLURM_PTY_PORT") && text("SLURM_STEP_NUM_TASKS") == "1");
  }

  [[nodiscard]] std::string slurm_step_id() const {
    return concat("slurm ", text("SLURM_JOB_ID"), ".", text("SLURM_STEP_ID"), " ",
                  text("SLURM_RESTART_COUNT"));
  }

  [[nodiscard]] JobEnvironment from_srun() const {
    JobEnvironment job =
        place("SLURM_PROCID", "SLURM_STEP_NUM_TASKS", text("SLURM_STEP_NUM_NODES") == "1",
              first_host_of(text("SLURM_STEP_NODELIST")));
    job.restarts = count_or_zero("SLURM_RESTART_COUNT");
    job.id = slurm_step_id();
    return job;
  }

  void add_users_choices(JobEnvironment& job) const {
    if (has("MASTER_PORT")) job.port = static_cast<Port>(number("MASTER_PORT", 1, 65'535));
    job.users_id = text("DDP_JOB_ID");
    job.id += job.users_id;
    job.secret = text("DDP_SECRET");
    try {
      if (job.secret.empty()) job.secret = read_key_file(text("HOME"));
    } catch (const Error& error) {
      job.key_file_error = error.what();
    }
    job.interface = text("DDP_SOCKET_IFNAME");
    job.host = text("DDP_HOST_NAME");
    if (job.size > 1 && job.port == 0 && job.id.empty()) {
      throw_error(
          "set MASTER_PORT to a free port, or DDP_JOB_ID to a name that no other job has, on every "
          "rank");
    }
  }

  Lookup lookup_;
};

}  // namespace ddp::detail

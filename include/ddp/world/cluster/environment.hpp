#pragma once

#include <sys/socket.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <charconv>
#include <cstdint>
#include <cstdlib>
#include <functional>
#include <limits>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <system_error>
#include <utility>

#include "ddp/detail/posix/directory.hpp"
#include "ddp/detail/posix/file.hpp"
#include "ddp/detail/posix/machine.hpp"
#include "ddp/detail/posix/socket_address.hpp"
#include "ddp/detail/quoted.hpp"
#include "ddp/detail/text.hpp"
#include "ddp/detail/utf8.hpp"
#include "ddp/detail/warn.hpp"
#include "ddp/error.hpp"

namespace ddp::detail {

inline std::string random_hex() {
  std::string text;
  for (const auto byte : random_digest()) append_hex(text, static_cast<unsigned char>(byte));
  return text;
}

/// Ranks on several machines may call this at once. `link` never replaces a file, so all of them
/// end up with the first rank's key.
inline void create_key_file(const std::string& path) {
  make_directories(parent_of(path));
  const std::string draft = concat(path, "-", random_hex());
  const std::string key = random_hex() + "\n";
  {
    const File file = File::for_writing(draft, S_IRUSR | S_IWUSR);
    file.write(0, std::as_bytes(std::span{key}));
    file.sync();
  }
  const int code = ::link(draft.c_str(), path.c_str()) == 0 ? 0 : errno;
  remove_file(draft);
  if (code != 0 && code != EEXIST) throw_file_error("create", path, code);
}

/// Returns the secret for jobs that have no DDP_SECRET, and creates its file on first use.
inline std::string read_key_file(const std::string& home) {
  constexpr std::int64_t longest = 4096;
  if (home.empty()) throw_error("HOME is not set");
  const std::string path = path_in(home, ".ddp/secret");
  if (!path_exists(path)) create_key_file(path);
  const File file = File::for_reading(path);
  if ((file.status().st_mode & (S_IRWXG | S_IRWXO)) != 0)
    throw_error("other users can open ", Quoted{path}, "; run chmod 600 on it");
  std::string key = file.size() > longest ? "" : trimmed(file.read_text(0, file.size()));
  if (key.empty()) throw_error(Quoted{path}, " must hold a text of 1 to ", longest, " bytes");
  return key;
}

/// What a launcher has told one of its processes about their job.
struct JobEnvironment {
  static constexpr int max_ranks = 16'384;

  int rank = 0;
  int size = 1;
  /// The name or address of rank 0's machine. It is empty if all ranks are on this machine.
  std::string address{};
  /// It is 0 if the job may choose a port.
  Port port = 0;
  /// Whether the launcher itself listens on `port`.
  bool is_port_held = false;
  /// It tells this job, and this attempt at it, from others. It may be empty.
  std::string id{};
  int restarts = 0;
  std::string secret{};
  /// These two are empty unless the user has set DDP_SOCKET_IFNAME or DDP_HOST_NAME.
  std::string interface{};
  std::string host{};
  /// The part of `id` that the user has given.
  std::string users_id{};
  /// If `secret` is empty, this says why the key file could not be used.
  std::string key_file_error{};

  /// Returns whether another process could find the job and prove that it may join.
  [[nodiscard]] bool accepts_joins() const {
    return !secret.empty() && (port != 0 || !users_id.empty());
  }

  /// Returns the address of the interface that the user has chosen, if there is one.
  [[nodiscard]] std::optional<SocketAddress> chosen_address() const {
    return interface.empty() ? std::nullopt : std::optional{address_of_interface(interface)};
  }
};

/// Returns the first host of a Slurm host list, such as `gpu-a[07-09,12]x[1-2],cpu3`.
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
  /// It behaves like `getenv`.
  using Lookup = std::function<const char*(const char* name)>;

  explicit EnvironmentReader(Lookup lookup = std::getenv) : lookup_{std::move(lookup)} {}

  /// Returns nothing outside a job. If launchers are nested, as torchrun is under srun, the
  /// innermost counts. Throws, naming the variable, if one is wrong or missing.
  ///
  /// `ranks` is how many ranks the program would fork. If a launcher has started only one process,
  /// this returns nothing too, so that the program forks them.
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
    if (!job) require_rank_and_size(ranks);
    if (!job || (job->size == 1 && ranks > 1)) return std::nullopt;
    if (job->rank == 0 && ranks > job->size)
      tell(concat("the launcher has started ", job->size, " processes, so the job has ", job->size,
                  " ranks and not ", ranks));
    add_users_choices(*job);
    return job;
  }

  /// Returns nothing unless this process is to join a running elastic job.
  [[nodiscard]] std::optional<JobEnvironment> read_job_to_join() const {
    if (!is_joining()) return std::nullopt;
    JobEnvironment job{.address = text("MASTER_ADDR")};
    add_users_choices(job);
    if (!job.accepts_joins())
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

  /// Throws if only one of RANK and WORLD_SIZE is set, because each process would then run as a job
  /// of its own. A Slurm batch script may still set WORLD_SIZE for the steps that follow.
  void require_rank_and_size(std::int64_t ranks) const {
    if (has("RANK") && (text("RANK") != "0" || lookup_("WORLD_SIZE") != nullptr))
      throw_error("RANK is ", Quoted{text("RANK")},
                  ", but WORLD_SIZE is not set; set both or neither");
    const bool is_meant_for_others = has("SLURM_JOB_ID") || text("WORLD_SIZE") == concat(ranks);
    if (has("WORLD_SIZE") && text("WORLD_SIZE") != "1" &&
        (lookup_("RANK") != nullptr || !is_meant_for_others))
      throw_error("WORLD_SIZE is ", Quoted{text("WORLD_SIZE")},
                  ", but RANK is not set; set both or neither");
  }

  /// Reads the rank and the size. `default_address` is rank 0's, unless MASTER_ADDR is set.
  [[nodiscard]] JobEnvironment read_ranks(const char* rank, const char* size,
                                          bool is_on_one_machine,
                                          const std::string& default_address) const {
    JobEnvironment job{.size = number(size, 1, JobEnvironment::max_ranks)};
    job.rank = number(rank, 0, job.size - 1);
    if (is_on_one_machine || job.size == 1) return job;
    job.address = has("MASTER_ADDR") ? text("MASTER_ADDR") : default_address;
    if (job.address.empty())
      throw_error("set MASTER_ADDR to the name or address of rank 0's machine, on every rank");
    return job;
  }

  [[nodiscard]] JobEnvironment from_torchrun() const {
    JobEnvironment job =
        read_ranks("RANK", "WORLD_SIZE", text("LOCAL_WORLD_SIZE") == text("WORLD_SIZE"), "");
    job.is_port_held = text("TORCHELASTIC_USE_AGENT_STORE") == "True";
    job.restarts = count_or_zero("TORCHELASTIC_RESTART_COUNT");
    // The run's id may be "none" and stays the same after a restart, so the restart count is added.
    // Across machines it is left out, because each counts only the restarts that it caused. That is
    // safe, since all machines end their old ranks before any starts new ones.
    if (job.is_port_held || has("TORCHELASTIC_RUN_ID"))
      job.id = concat("torchrun ", text("TORCHELASTIC_RUN_ID"), " ",
                      job.address.empty() ? job.restarts : 0);
    return job;
  }

  [[nodiscard]] JobEnvironment from_open_mpi() const {
    JobEnvironment job =
        read_ranks("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE",
                   text("OMPI_COMM_WORLD_LOCAL_SIZE") == text("OMPI_COMM_WORLD_SIZE"),
                   first_host_of(text("SLURM_JOB_NODELIST")));
    job.id = text("PMIX_NAMESPACE") + text("OMPI_MCA_ess_base_jobid") +
             text("OMPI_MCA_orte_precondition_transports");
    return job;
  }

  [[nodiscard]] JobEnvironment from_mpich() const {
    JobEnvironment job =
        read_ranks("PMI_RANK", "PMI_SIZE", text("MPI_LOCALNRANKS") == text("PMI_SIZE"),
                   first_host_of(text("SLURM_JOB_NODELIST")));
    // MPICH gives a job no name, but on one machine all ranks have a socket to the same proxy.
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
        read_ranks("SLURM_PROCID", "SLURM_STEP_NUM_TASKS", text("SLURM_STEP_NUM_NODES") == "1",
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

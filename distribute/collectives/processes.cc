// The processes that mpirun started. No call waits inside MPI for another process, bar the first.
#include "distribute/collectives/processes.h"

#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <mutex>

#include "core/device/transfers.h"
#include "core/tensor/message.h"
#include "core/tensor/storage.h"
#include "runtime/exec/limits.h"

#ifdef FRESHET_WITH_MPI
#include <mpi.h>
#endif

namespace freshet::internal {
namespace {

/// How many processes a launcher says that it started.
int launched() {
  // NOLINTBEGIN(concurrency-mt-unsafe): the library sets none
  // PMIx gives no count, and Slurm's alone does not mean that the tasks can use MPI.
  const char* by_pmix = std::getenv("PMIX_RANK") != nullptr ? "SLURM_STEP_NUM_TASKS" : "";
  for (const char* name : {"OMPI_COMM_WORLD_SIZE", "PMI_SIZE", by_pmix}) {
    if (const char* count = std::getenv(name)) return std::atoi(count);
  }
  // NOLINTEND(concurrency-mt-unsafe)
  return 1;
}

}  // namespace

#ifdef FRESHET_WITH_MPI
namespace {

/// MPI is called by one thread at a time.
std::mutex& mpi_mutex() {
  static auto* const mutex = new std::mutex;  // it must outlast every static session
  return *mutex;
}

/// Whether a collective was left unfinished.
std::atomic<bool> has_failed = false;

void check(int status, const char* call) {
  if (status == MPI_SUCCESS) return;
  std::array<char, MPI_MAX_ERROR_STRING> text{};
  int length = 0;
  MPI_Error_string(status, text.data(), &length);
  fail("{} failed: {}", call, std::string_view(text.data(), length));
}

// MPI_Finalize waits for the others. A process that fails must not, so that the launcher ends the
// job.
void finish(int status, void* /*argument*/) {
  const std::scoped_lock lock(mpi_mutex());
  int finished = 0;
  MPI_Finalized(&finished);
  if (status == 0 && finished == 0 && !has_failed) MPI_Finalize();
}

Place find_place() {
  const std::scoped_lock lock(mpi_mutex());
  int started = 0;
  check(MPI_Initialized(&started), "MPI_Initialized");
  if (started == 0 && launched() <= 1) return {};
  int threading = 0;
  if (started == 0) {
    check(MPI_Init_thread(nullptr, nullptr, MPI_THREAD_SERIALIZED, &threading), "MPI_Init_thread");
    on_exit(finish, nullptr);
  }
  check(MPI_Query_thread(&threading), "MPI_Query_thread");
  require(threading >= MPI_THREAD_SERIALIZED,
          "MPI must be started with MPI_THREAD_SERIALIZED or more");
  Place place;
  MPI_Comm host = MPI_COMM_NULL;
  check(MPI_Comm_split_type(MPI_COMM_WORLD, MPI_COMM_TYPE_SHARED, 0, MPI_INFO_NULL, &host),
        "MPI_Comm_split_type");
  check(MPI_Comm_rank(MPI_COMM_WORLD, &place.rank), "MPI_Comm_rank");
  check(MPI_Comm_size(MPI_COMM_WORLD, &place.count), "MPI_Comm_size");
  check(MPI_Comm_rank(host, &place.local_rank), "MPI_Comm_rank");
  check(MPI_Comm_size(host, &place.local_count), "MPI_Comm_size");
  check(MPI_Comm_free(&host), "MPI_Comm_free");
  return place;
}

MPI_Datatype mpi_type(DType dtype) {
  if (is_float(dtype)) return dtype == f32 ? MPI_FLOAT : MPI_DOUBLE;
  if (dtype == u8) return MPI_UINT8_T;
  return dtype == i32 ? MPI_INT32_T : MPI_INT64_T;
}

bool is_done(MPI_Request& request) {
  const std::scoped_lock lock(mpi_mutex());
  int done = 0;
  check(MPI_Test(&request, &done, MPI_STATUS_IGNORE), "MPI_Test");
  return done != 0;
}

void wait(Processes& processes, const std::function<bool()>& done) {
  const auto start = std::chrono::steady_clock::now();
  const RunOptions unlimited;
  Limits(unlimited).wait_until([&] {
    processes.watch(std::chrono::steady_clock::now() - start);
    return done();
  });
}

}  // namespace

struct Processes::Channel {
  MPI_Comm communicator = MPI_COMM_NULL;
  std::atomic<bool> broken = false;
};

class Processes::Sum final : public Storage {
 public:
  explicit Sum(const Tensor& tensor)
      : Storage(0), total(uninitialized(tensor.dtype(), tensor.shape())) {
    std::ranges::copy(tensor.bytes(), raw<std::byte>(total));
  }
  bool has_arrived() override { return is_done(request); }

  Tensor total;
  MPI_Request request = MPI_REQUEST_NULL;

 private:
  // A collective cannot be cancelled, so its buffer must stay for good if it has not finished.
  void dispose() noexcept override {
    if (request == MPI_REQUEST_NULL) return delete this;
    has_failed = true;
  }
};

Processes::Processes(std::chrono::duration<double> timeout) : timeout_(timeout) {
  auto* channel = new Channel;  // MPI may write to it for good, if this times out
  MPI_Request request = MPI_REQUEST_NULL;
  std::unique_lock lock(mpi_mutex());
  check(MPI_Comm_idup(MPI_COMM_WORLD, &channel->communicator, &request), "MPI_Comm_idup");
  lock.unlock();
  wait(*this, [&] { return is_done(request); });
  channel_.reset(channel, [](Channel* closed) {
    const std::scoped_lock closing(mpi_mutex());
    int finished = 0;
    MPI_Finalized(&finished);
    if (finished == 0 && !closed->broken) MPI_Comm_free(&closed->communicator);
    delete closed;
  });
  lock.lock();
  check(MPI_Comm_set_errhandler(channel->communicator, MPI_ERRORS_RETURN),
        "MPI_Comm_set_errhandler");
}

Tensor Processes::start_sum(const Tensor& tensor) {
  require(!channel_->broken,
          "an earlier run failed, so the processes are out of step; restart the job");
  require(tensor.size() <= std::numeric_limits<int>::max(), "MPI cannot add up {} elements at once",
          tensor.size());
  Sum* sum = std::make_unique<Sum>(tensor).release();
  Tensor result = TensorAccess::adopt(sum, raw<void>(sum->total), tensor.dtype(), tensor.shape());
  const std::scoped_lock lock(mpi_mutex());
  check(MPI_Iallreduce(MPI_IN_PLACE, raw<void>(result), static_cast<int>(tensor.size()),
                       mpi_type(tensor.dtype()), MPI_SUM, channel_->communicator, &sum->request),
        "MPI_Iallreduce");
  return result;
}

Tensor Processes::sum(const Tensor& tensor, const Limits* limits) {
  Tensor result = start_sum(tensor);
  wait(*this, [&] {
    if (has_arrived(result)) return true;
    const char* reason = limits != nullptr ? limits->exceeded() : nullptr;
    if (reason != nullptr) fail("{} while it waited for other processes", reason);
    return false;
  });
  return result;
}

void Processes::watch(std::chrono::steady_clock::duration waited) {
  if (waited <= timeout_) return;
  has_failed = true;
  give_up();
  fail(
      "process {} has waited {} seconds for the others: one has stopped, or is not making the same "
      "runs",
      process_place().rank, timeout_.count());
}

void Processes::give_up() {
  if (channel_ != nullptr) channel_->broken = true;
}

#else

namespace {

Place find_place() {
  require(launched() <= 1,
          "this program was started as one of {} processes, but Freshet was built without MPI",
          launched());
  return {};
}

[[noreturn]] void absent() { fail("Freshet was built without MPI"); }

}  // namespace

Processes::Processes(std::chrono::duration<double> timeout) : timeout_(timeout) { absent(); }
Tensor Processes::start_sum(const Tensor& /*tensor*/) { absent(); }
Tensor Processes::sum(const Tensor& /*tensor*/, const Limits* /*limits*/) { absent(); }
void Processes::watch(std::chrono::steady_clock::duration /*waited*/) { absent(); }
void Processes::give_up() { absent(); }

#endif

const Place& process_place() {
  static const Place place = find_place();
  return place;
}

}  // namespace freshet::internal

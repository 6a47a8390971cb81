// The emulated GPUs.
#include "tests/cuda/emulator/machine.h"

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <limits>
#include <utility>

namespace emulator {
namespace {

/// No host address has these bits, so code that forgets whose memory it has crashes at once.
constexpr std::uintptr_t kDeviceAddresses = std::uintptr_t{0x5} << 60U;
constexpr std::size_t kAlignment = 256;
/// NaN as any float, and -1 as any integer.
constexpr std::byte kPoison{0xff};
/// A real queue is bounded too.
constexpr std::int64_t kMostQueued = 1024;
constexpr std::size_t kMostFreedLately = std::size_t{128} << 20U;

bool is_ordered(const Clock& earlier, const CUstream_st& stream) {
  return std::ranges::all_of(earlier, [&](const auto& entry) {
    const auto [other, count] = entry;
    const auto known = stream.clock.find(other);
    return other == &stream || count <= other->seen ||
           (known != stream.clock.end() && count <= known->second);
  });
}

bool is_done(const Clock& clock) {
  return std::ranges::all_of(clock,
                             [](const auto& entry) { return entry.first->done >= entry.second; });
}

void report_at_exit() {
  const std::vector<std::string> violations = take_violations();
  for (const std::string& violation : violations)
    std::fprintf(stderr, "emulator: %s\n", violation.c_str());
  if (bytes_allocated() > 0) std::fputs("emulator: device memory was never freed\n", stderr);
  if (violations.empty() && bytes_allocated() == 0) return;
  std::fflush(nullptr);
  std::_Exit(EXIT_FAILURE);
}

}  // namespace

std::byte* Allocation::contents() {
  if (backing.empty()) backing.assign(bytes + kAlignment, kPoison);
  return backing.data();
}

Machine::Machine() : next_address_(kDeviceAddresses) {
  // NOLINTBEGIN(concurrency-mt-unsafe): this comes before any other use
  const char* seed = std::getenv("FRESHET_EMULATOR_SEED");
  if (std::getenv("FRESHET_EMULATOR_ONE_GPU") != nullptr) settings.devices = 1;
  settings.dry = std::getenv("FRESHET_EMULATOR_DRY") != nullptr;
  setenv("FRESHET_CACHE", FRESHET_KERNEL_CACHE, 0);
  // NOLINTEND(concurrency-mt-unsafe)
  random.seed(seed != nullptr ? std::stoul(seed) : 1);
  std::atexit(report_at_exit);
}

Machine& Machine::get() {
  static auto* const machine = new Machine;  // it must outlast every static that holds a tensor
  return *machine;
}

int& Machine::current_device() {
  thread_local int device = 0;
  return device;
}

CUstream_st* Machine::new_stream() { return &streams_.emplace_back(CUstream_st{current_device()}); }

CUstream_st& Machine::usable(cudaStream_t stream) {
  if (stream == nullptr)
    throw Violation("the default stream is not ordered with non-blocking ones");
  demand(!stream->destroyed, "the stream has been destroyed");
  demand(stream->device == current_device(), "the stream is not of the current device");
  return *stream;
}

void Machine::enqueue(CUstream_st& stream, Operation operation) {
  if (stream.graph != nullptr) return capture(stream, std::move(operation));
  if (operation.kind == Operation::Kind::kernel) {
    unseen_ = &stream;
    ++counts["kernel"];
    if (operation.is_convolution &&
        !is_ordered(std::exchange(last_convolution_, {{&stream, stream.enqueued + 1}}), stream))
      ++counts["overlap"];
    stream.last_kernel = stream.enqueued + 1;
  }
  if (settings.dry) operation.action = nullptr;
  if (stream.queue.empty()) busy_.push_back(&stream);
  stream.queue.push_back(std::move(operation));
  stream.clock[&stream] = ++stream.enqueued;
  if (++queued_ > kMostQueued) advance(kMostQueued / 2);
  if (freed_lately_ > kMostFreedLately) advance(queued_);
}

bool Machine::can_run(const CUstream_st& stream) const {
  const Operation& next = stream.queue.front();
  return is_done(next.waits_for) && (!next.is_ready || next.is_ready()) &&
         (next.kind != Operation::Kind::kernel || !settings.holds_kernels);
}

bool Machine::advance(std::int64_t operations) {
  freed_lately_ = 0;
  while (operations > 0) {
    std::ranges::shuffle(busy_, random);
    const auto chosen =
        std::ranges::find_if(busy_, [this](const CUstream_st* stream) { return can_run(*stream); });
    if (chosen == busy_.end()) return true;
    // Bursts let one stream get far ahead of another.
    CUstream_st& stream = **chosen;
    for (auto burst = 1U << (random() % 6); burst > 0 && !stream.queue.empty() && can_run(stream);
         --burst) {
      try {
        if (stream.queue.front().action) stream.queue.front().action();
      } catch (const Violation& violation) {
        violations.emplace_back(violation.what());
      }
      stream.queue.pop_front();
      ++stream.done;
      --queued_;
      --operations;
    }
    if (stream.queue.empty()) busy_.erase(chosen);
  }
  return false;
}

bool Machine::observe(const Clock& clock) {
  if (!is_done(clock)) return false;
  for (const auto& [stream, count] : clock) stream->seen = std::max(stream->seen, count);
  if (unseen_ != nullptr && unseen_->seen >= unseen_->last_kernel) {
    unseen_ = nullptr;
    ++counts["wait"];
  }
  return true;
}

void Machine::finish(const Clock& clock) {
  while (!observe(clock)) demand(!advance(16) || observe(clock), "it would wait for ever");
}

std::int64_t Machine::copies_left() const {
  std::int64_t copies = 0;
  for (const CUstream_st* stream : busy_)
    copies += std::ranges::count(stream->queue, Operation::Kind::copy, &Operation::kind);
  return copies;
}

void* Machine::allocate(CUstream_st& stream, CUmemPoolHandle_st& pool, std::size_t bytes) {
  const std::uintptr_t address = next_address_;
  next_address_ += (bytes / kAlignment + 2) * kAlignment;
  present_[address] = allocations_[address] =
      std::make_shared<Allocation>(Allocation{&pool, bytes, {{&stream, stream.enqueued + 1}}});
  bytes_on_[pool.device] += bytes;
  peak_bytes = std::max(peak_bytes, bytes_on(-1));
  pool.reserved = std::max(pool.reserved, pool.used += bytes);
  enqueue(stream, {});
  return reinterpret_cast<void*>(address);
}

void Machine::free(CUstream_st& stream, void* address) {
  const Region region = access(stream, address, 0, true);
  demand(region.offset == 0, "that is not the start of an allocation");
  const std::shared_ptr<Allocation>& allocation = region.allocation;
  allocations_.erase(reinterpret_cast<std::uintptr_t>(address));
  bytes_on_[stream.device] -= allocation->bytes;
  allocation->pool->used -= allocation->bytes;
  auto& [last, bytes] = allocation->pool->frees[&stream];
  bytes = (last > stream.seen ? bytes : 0) + allocation->bytes;
  last = stream.enqueued + 1;
  freed_lately_ += allocation->backing.size();
  enqueue(stream, {.action = [this, allocation, address] {
            present_.erase(reinterpret_cast<std::uintptr_t>(address));
            std::vector<std::byte>& backing = allocation->backing;
            const auto guard =
                backing.end() - static_cast<std::ptrdiff_t>(std::min(backing.size(), kAlignment));
            demand(std::count(guard, backing.end(), kPoison) == backing.end() - guard,
                   "a kernel wrote past the end of an allocation");
            if (allocation.use_count() > 1)
              std::ranges::fill(backing, kPoison);  // for whatever still runs
          }});
}

Region Machine::access(CUstream_st& stream, const void* address, std::size_t bytes, bool writes,
                       int device) {
  const auto number = reinterpret_cast<std::uintptr_t>(address);
  demand(number >= kDeviceAddresses && number < next_address_,
         "a host pointer is used as a device pointer");
  auto found = allocations_.upper_bound(number);
  demand(found != allocations_.begin(), "the memory has been freed");
  const auto& [start, allocation] = *--found;
  demand(number < start + allocation->bytes,
         "the memory has been freed, or lies outside any allocation");
  demand(number + bytes <= start + allocation->bytes,
         "the access runs past the end of its allocation");
  demand(allocation->pool->device == (device < 0 ? stream.device : device),
         "the memory is on another device");
  if (stream.graph != nullptr) {
    capture(stream, Access{address, bytes, writes});
    return {allocation, number - start};
  }
  demand(is_ordered(allocation->writes, stream),
         "no event orders this after the memory's allocation or last write");
  demand(!writes || is_ordered(allocation->reads, stream),
         "no event orders this write or free after a read");
  if (writes) {
    allocation->reads.clear();
    allocation->writes.clear();
  }
  (writes ? allocation->writes : allocation->reads)[&stream] = stream.enqueued + 1;
  return {allocation, number - start};
}

std::byte* Machine::contents_at(const void* address) const {
  const auto number = reinterpret_cast<std::uintptr_t>(address);
  auto found = present_.upper_bound(number);
  const std::shared_ptr<Allocation> allocation =
      found != present_.begin() ? (--found)->second.lock() : nullptr;
  demand(allocation != nullptr && number < found->first + allocation->bytes,
         "a kernel has found an address in memory that has been freed");
  return allocation->contents() + (number - found->first);
}

int Machine::device_of(const void* allocation) const {
  const auto found = allocations_.find(reinterpret_cast<std::uintptr_t>(allocation));
  demand(found != allocations_.end(), "that is not the start of an allocation");
  return found->second->pool->device;
}

std::size_t Machine::bytes_on(int device) const {
  std::size_t bytes = 0;
  for (const auto& [each, held] : bytes_on_) bytes += device < 0 || each == device ? held : 0;
  return bytes;
}

bool Machine::should_fail(const char* name, bool may_fail) {
  auto count = counts.find(std::string_view(name));
  if (count == counts.end()) count = counts.emplace(name, 0).first;
  ++count->second;
  if (!may_fail) return false;
  return settings.broken ||
         (fails_in > 0 && (failing.empty() || failing == name) && --fails_in == 0);
}

With::With(const Settings& settings) {
  const std::scoped_lock lock(Machine::get().mutex);
  before_ = std::exchange(Machine::get().settings, settings);
}

With::~With() {
  const std::scoped_lock lock(Machine::get().mutex);
  Machine::get().settings = before_;
}

bool fail_call(std::int64_t number, const std::string& name) {
  const std::scoped_lock lock(Machine::get().mutex);
  Machine::get().failing = name;
  return std::exchange(Machine::get().fails_in, number) == 0;
}

std::int64_t count_of(const std::string& what) {
  const std::scoped_lock lock(Machine::get().mutex);
  return Machine::get().counts[what];
}

std::int64_t copies_left() {
  const std::scoped_lock lock(Machine::get().mutex);
  Machine::get().advance(std::numeric_limits<std::int64_t>::max());
  return Machine::get().copies_left();
}

std::size_t bytes_allocated() {
  const std::scoped_lock lock(Machine::get().mutex);
  return Machine::get().bytes_on(-1);
}

std::size_t take_peak_bytes() {
  const std::scoped_lock lock(Machine::get().mutex);
  return std::exchange(Machine::get().peak_bytes, bytes_allocated());
}

std::vector<std::string> take_violations() {
  const std::scoped_lock lock(Machine::get().mutex);
  Machine::get().advance(std::numeric_limits<std::int64_t>::max());
  return std::exchange(Machine::get().violations, {});
}

}  // namespace emulator

// Runs a plan's tasks as their inputs become ready, with branches and iterations side by side.
//
// One mutex guards all the bookkeeping; it is never held while an instruction runs. No thread
// ever waits for a task: a worker that finds nothing ready returns to the pool, and a frame is
// continued by whichever worker finishes its last task. The oldest ready task goes first, which
// keeps memory close to what program order needs.
//
// A task that awaits a GPU is parked, and workers poll the parked tasks between others. While a
// long task runs, one idle worker goes on polling; once none does, the caller's thread does.
#include <list>
#include <queue>

#include "core/tensor/message.h"
#include "runtime/exec/execution.h"

namespace freshet::internal {
namespace {

using Kind = Instruction::Kind;

class Scheduler {
 public:
  explicit Scheduler(Execution& execution) : execution_(execution) {}

  void run(Activation& root) {
    start(root, true, true);
    execution_.pool().run_and_wait([this] { work(); });
    while (!error_ && !parked_.empty()) {
      execution_.wait_until(first_of(parked_.front()), [this] { return resume(); });
      workers_ = 1;
      execution_.pool().run_and_wait([this] { work(); });
    }
    if (error_) std::rethrow_exception(error_);
    require(root.unfinished == 0, "the run cannot progress: {} tasks wait for inputs",
            root.unfinished);
  }

 private:
  struct Ready {
    /// The root's task, the outermost loop's iteration, and the activation's age.
    std::array<std::int64_t, 3> priority;
    int task;
    Activation* activation;

    bool operator<(const Ready& other) const {
      return std::tie(priority, task) > std::tie(other.priority, other.task);
    }
  };

  static bool& in_instruction() {
    thread_local bool flag = false;
    return flag;
  }

  static const Instruction& first_of(const Ready& ready) {
    const Block& block = *ready.activation->block;
    return block.instructions[block.tasks[ready.task].instructions.front()];
  }

  /// Makes the parked tasks ready whose copies have arrived, and gives whether any task is ready.
  bool resume() {
    std::erase_if(parked_, [this](const Ready& task) {
      if (!execution_.can_run(first_of(task), *task.activation)) return false;
      ready_.push(task);
      return true;
    });
    return !ready_.empty();
  }

  /// Gives whether a task became ready.
  bool poll_while_others_work(std::unique_lock<std::mutex>& lock) {
    const auto is_pointless = [this] { return parked_.empty() || workers_ == 1 || error_; };
    if (polling_ || is_pointless()) return false;
    polling_ = true;
    const Instruction& oldest = first_of(parked_.front());
    lock.unlock();
    execution_.wait_until(oldest, [&] {
      lock.lock();
      if (is_pointless() || resume()) return true;
      lock.unlock();
      return false;
    });
    polling_ = false;
    return !error_ && !ready_.empty();
  }

  void work() {
    const bool nested = std::exchange(in_instruction(), true);
    std::unique_lock lock(mutex_);
    while (!error_) {
      try {
        if (!resume() && !poll_while_others_work(lock)) break;
        const Ready next = ready_.top();
        ready_.pop();
        perform(*next.activation, next.task, lock);
      } catch (...) {
        if (!lock.owns_lock()) lock.lock();
        if (!error_) error_ = std::current_exception();
        execution_.abandon();
      }
    }
    --workers_;
    in_instruction() = nested;
  }

  // A thread that waits for the rest of its kernel's parallel_for may be handed this. Working then
  // would bury that kernel under other tasks, and the thread will be free in a moment anyway.
  void help() {
    if (!in_instruction()) return work();
    const std::scoped_lock lock(mutex_);
    --workers_;
  }

  void perform(Activation& activation, int index, std::unique_lock<std::mutex>& lock) {
    const Block& block = *activation.block;
    const Task& task = block.tasks[index];
    if (!block.serial && is_scheduled(block.instructions[task.instructions.front()])) {
      return begin_frame(activation, index);
    }
    const bool wants_help = task.costly && (!ready_.empty() || (!parked_.empty() && !polling_)) &&
                            workers_ < execution_.pool().threads();
    if (wants_help) ++workers_;
    lock.unlock();
    if (wants_help) execution_.pool().spawn([this] { help(); });
    for (const int i : task.instructions) execution_.run(block.instructions[i], activation);
    lock.lock();
    finish(activation, index);
  }

  void push(Activation& activation, int task) {
    if (!activation.admitted) return activation.held.push_back(task);
    std::array priority = activation.priority;
    if (activation.parent == nullptr) priority[0] = task;
    const Ready ready{priority, task, &activation};
    if (!activation.block->serial && first_of(ready).kind == Kind::await) {
      parked_.push_back(ready);
    } else {
      ready_.push(ready);
    }
  }

  void signal(Activation& activation, int task) {
    if (--activation.pending[task] == 0) push(activation, task);
  }

  void start(Activation& activation, bool is_first, bool admitted) {
    const Block& block = *activation.block;
    activation.admitted = admitted;
    activation.unfinished = static_cast<int>(block.tasks.size());
    activation.pending.resize(block.tasks.size());
    if (const Activation* parent = activation.parent) {
      activation.priority = parent->priority;
      if (parent->parent == nullptr)
        activation.priority = {activation.frame->task, activation.iteration};
      activation.priority[2] = ++started_;
    }
    for (int task = 0; task < activation.unfinished; ++task) {
      // A loop's first tasks are its parameters, which the first iteration has from the start.
      activation.pending[task] =
          is_first && task < block.parameters ? 0 : block.tasks[task].predecessors;
      if (activation.pending[task] == 0) push(activation, task);
    }
  }

  void begin_frame(Activation& parent, int task) {
    if (spare_frames_.empty()) spare_frames_.push_back(&frames_.emplace_back());
    FrameRun& frame = *spare_frames_.back();
    spare_frames_.pop_back();
    const Block& block = *parent.block;
    frame = {.instruction = &block.instructions[block.tasks[task].instructions.front()],
             .parent = &parent,
             .task = task};
    frame.active = {&execution_.begin_frame(frame)};
    start(*frame.active.front(), true, true);
  }

  void finish(Activation& activation, int index) {
    const Block& block = *activation.block;
    const Task& task = block.tasks[index];
    const bool is_gate = block.gate >= 0 && task.instructions.front() == block.gate;
    if (is_gate && activation.is_last) {
      activation.unfinished -= block.body_tasks;
    } else {
      if (is_gate) {
        std::vector<Activation*>& active = activation.frame->active;
        active.push_back(&execution_.next_iteration(activation));
        start(*active.back(), false, std::ssize(active) <= block.parallel_iterations);
      }
      for (const int successor : task.successors) signal(activation, successor);
      for (const int parameter : task.carries) signal(*activation.next, parameter);
    }
    if (--activation.unfinished == 0 && activation.parent != nullptr) retire(*activation.frame);
  }

  /// Ends finished activations, oldest first, which keeps a loop's lists in order.
  void retire(FrameRun& frame) {
    while (frame.active.front()->unfinished == 0) {
      Activation& oldest = *frame.active.front();
      if (frame.instruction->kind == Kind::branch || oldest.is_last) {
        execution_.end_frame(frame, oldest);
        spare_frames_.push_back(&frame);
        return finish(*frame.parent, frame.task);
      }
      Execution::end_iteration(frame, oldest);
      execution_.release(oldest);
      frame.active.erase(frame.active.begin());
      Activation& newest = *frame.active.back();
      newest.admitted = true;
      for (const int task : std::exchange(newest.held, {})) push(newest, task);
    }
  }

  Execution& execution_;
  std::mutex mutex_;
  std::priority_queue<Ready> ready_;
  std::vector<Ready> parked_;
  std::list<FrameRun> frames_;
  std::vector<FrameRun*> spare_frames_;
  std::int64_t started_ = 0;
  int workers_ = 1;
  bool polling_ = false;
  std::exception_ptr error_;
};

}  // namespace

void run_root(Execution& execution, Activation& root) {
  const Block& block = *root.block;
  if (!block.serial) return Scheduler(execution).run(root);
  const auto run_all = [&] {
    for (const int i : block.tasks.front().instructions) execution.run(block.instructions[i], root);
  };
  // Entering the arena once saves each parallel kernel from doing so, but costs more than a tiny
  // run.
  if (!block.tasks.front().costly || execution.pool().threads() == 1) return run_all();
  execution.pool().run_and_wait(run_all);
}

}  // namespace freshet::internal

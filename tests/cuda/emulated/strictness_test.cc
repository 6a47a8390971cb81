// The emulator itself: it must object to each misuse, or the tests that pass on it show nothing.
#include <cuda_runtime_api.h>

#include <algorithm>
#include <set>

#include "tests/cuda/emulator/emulator.h"
#include "tests/support.h"

namespace {

class Emulator : public testing::Test {
 protected:
  void SetUp() override {
    cudaSetDevice(0);
    cudaMemPoolProps properties{};
    properties.allocType = cudaMemAllocationTypePinned;
    properties.location = {cudaMemLocationTypeDevice, 0};
    cudaMemPoolCreate(&pool, &properties);
    for (cudaStream_t* stream : {&a, &b}) cudaStreamCreateWithFlags(stream, cudaStreamNonBlocking);
    cudaEventCreateWithFlags(&event, cudaEventDisableTiming);
    cudaMallocFromPoolAsync(&memory, 64, pool, a);
    cudaHostAlloc(reinterpret_cast<void**>(&pinned), 64, 0);
  }
  void TearDown() override {
    cudaSetDevice(0);
    cudaDeviceSynchronize();
    cudaFree(memory);
    cudaFreeHost(pinned);
    cudaEventDestroy(event);
    cudaMemPoolDestroy(pool);
  }

  static bool objects(const std::string& text) {
    const std::vector<std::string> violations = emulator::take_violations();
    return violations.size() == 1 && violations[0].find(text) != std::string::npos;
  }

  cudaMemPool_t pool = nullptr;
  cudaStream_t a = nullptr;
  cudaStream_t b = nullptr;
  cudaEvent_t event = nullptr;
  void* memory = nullptr;
  unsigned char* pinned = nullptr;
};

TEST_F(Emulator, WantsAnEventBetweenUsesOnTwoStreams) {
  cudaMemsetAsync(memory, 0, 64, b);
  EXPECT_TRUE(objects("no event orders this after"));
  cudaStreamWaitEvent(b, event);
  EXPECT_TRUE(objects("has not been recorded"));
  cudaEventRecord(event, a);
  cudaStreamWaitEvent(b, event);
  EXPECT_EQ(cudaMemcpyAsync(pinned, memory, 64, cudaMemcpyDeviceToHost, b), cudaSuccess);
  cudaFreeAsync(memory, a);
  EXPECT_TRUE(objects("after a read"));
}

TEST_F(Emulator, RefusesTheWrongMemoryOrDevice) {
  cudaMemsetAsync(pinned, 0, 64, a);
  EXPECT_TRUE(objects("host pointer"));
  cudaMemsetAsync(memory, 0, 65, a);
  EXPECT_TRUE(objects("past the end"));
  const std::array<char, 64> pageable{};
  cudaMemcpyAsync(memory, pageable.data(), 64, cudaMemcpyHostToDevice, a);
  EXPECT_TRUE(objects("pageable"));
  void* freed = nullptr;
  cudaMallocFromPoolAsync(&freed, 64, pool, a);
  cudaFreeAsync(freed, a);
  cudaMemsetAsync(freed, 0, 64, a);
  EXPECT_TRUE(objects("freed"));
  cudaSetDevice(1);
  cudaMemsetAsync(memory, 0, 64, a);
  EXPECT_TRUE(objects("current device"));
}

TEST_F(Emulator, RunsLateAndPoisonsFreshMemory) {
  std::fill_n(pinned, 64, 1);
  cudaMemcpyAsync(memory, pinned, 32, cudaMemcpyHostToDevice, a);
  pinned[0] = 2;
  EXPECT_TRUE(objects("changed before its copy was done"));
  cudaMemsetAsync(memory, 7, 32, a);
  cudaMemcpyAsync(pinned, memory, 64, cudaMemcpyDeviceToHost, a);
  EXPECT_NE(pinned[0], 7);
  cudaStreamSynchronize(a);
  EXPECT_EQ(pinned[31], 7);
  EXPECT_EQ(pinned[32], 0xff);
}

class EmulatedCapture : public Emulator {
 protected:
  void begin() { cudaStreamBeginCapture(a, cudaStreamCaptureModeThreadLocal); }
  void fork() {
    cudaEventRecord(event, a);
    cudaStreamWaitEvent(b, event);
  }
  void join() {
    cudaEventRecord(event, b);
    cudaStreamWaitEvent(a, event);
  }
  /// Null if it fails.
  std::shared_ptr<CUgraphExec_st> end() {
    cudaGraph_t graph = nullptr;
    cudaGraphExec_t made = nullptr;
    if (cudaStreamEndCapture(a, &graph) != cudaSuccess) return nullptr;
    cudaGraphInstantiate(&made, graph, 0);
    cudaGraphDestroy(graph);
    return {made, &cudaGraphExecDestroy};
  }
  int first_byte() {
    cudaMemcpyAsync(pinned, memory, 1, cudaMemcpyDeviceToHost, a);
    cudaStreamSynchronize(a);
    return pinned[0];
  }
};

TEST_F(EmulatedCapture, RunsNothingAndFreezesTheArguments) {
  begin();
  cudaMemsetAsync(memory, 7, 64, a);
  const auto graph = end();
  EXPECT_EQ(first_byte(), 0xff);
  for (int i = 0; i < 2; ++i) {
    cudaMemsetAsync(memory, i, 64, a);
    cudaGraphLaunch(graph.get(), a);
    EXPECT_EQ(first_byte(), 7);
  }
  cudaFreeAsync(memory, a);
  cudaMallocFromPoolAsync(&memory, 64, pool, a);
  cudaGraphLaunch(graph.get(), a);
  EXPECT_TRUE(objects("freed"));
}

TEST_F(EmulatedCapture, IsInvalidatedByAnIllegalCall) {
  void* more = nullptr;
  for (const std::function<void()>& call : std::vector<std::function<void()>>{
           [&] { cudaStreamSynchronize(a); }, [&] { cudaEventQuery(event); },
           [&] { cudaHostAlloc(&more, 8, 0); },
           [&] { cudaMallocFromPoolAsync(&more, 8, pool, a); }}) {
    begin();
    call();
    EXPECT_TRUE(objects("not allowed during a capture"));
    EXPECT_EQ(end(), nullptr);
  }
  cudaEventRecord(event, b);
  begin();
  cudaStreamWaitEvent(a, event);
  EXPECT_TRUE(objects("outside this capture"));
  end();
}

TEST_F(EmulatedCapture, WantsStreamsJoinedAndUsesOfMemoryOrdered) {
  begin();
  fork();
  cudaMemsetAsync(memory, 0, 64, b);
  EXPECT_EQ(end(), nullptr);
  EXPECT_TRUE(objects("not been joined"));
  for (const std::size_t bytes : {32, 33}) {
    begin();
    fork();
    cudaMemsetAsync(memory, 0, bytes, b);
    cudaMemsetAsync(static_cast<char*>(memory) + 32, 0, 32, a);
    join();
    EXPECT_EQ(end() != nullptr, bytes == 32);
  }
  EXPECT_TRUE(objects("no edge orders"));
}

}  // namespace

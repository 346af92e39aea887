// The CUDA runtime's entry points. Those not defined here reach the real libcudart, which finds no usable driver.
#include <cstdio>
#include <cstring>
#include <string>
#include <utility>

#include "device.h"

using namespace standin;

struct CUevent_st {
  uint64_t position = 0;
};

struct CUstream_st {
  int priority;
};

namespace {

thread_local Error last_error = cudaSuccess;
bool is_capturing = false;

template <class Body>
Error call(const char* name, Error (*start)(), Body body) {
  static const bool is_traced = setting("STANDIN_TRACE", 0);
  std::lock_guard lock(standin::mutex);
  ++counters.calls;
  Error error = start();
  if (!error) error = body();
  if (error) last_error = error;
  if (is_traced) std::fprintf(stderr, "standin: %s -> %d\n", name, error);
  return error;
}

// The arguments are a comma expression: some effects, and then the status.
#define WITH_DRIVER(...) return call(__func__, start_driver, [&]() -> Error { return __VA_ARGS__; })
#define WITH_CONTEXT(...) return call(__func__, start_context, [&]() -> Error { return __VA_ARGS__; })

constexpr Error kOk = cudaSuccess;

bool exists(int device) { return device >= 0 && device < int(visible().size()); }

Error describe(cudaDeviceProp& device) {
  device = {};
  std::strcpy(device.name, "Stand-in GPU");
  device.totalGlobalMem = capacity();
  device.major = setting("STANDIN_MAJOR", 8), device.minor = 0, device.multiProcessorCount = 1;
  device.warpSize = 32, device.maxThreadsPerBlock = device.maxThreadsPerMultiProcessor = 1024;
  device.unifiedAddressing = device.canMapHostMemory = device.canUseHostPointerForRegisteredMem = 1;
  return kOk;
}

Error enqueue(const std::function<void()>& work) {
  if (Error error = begin_launch()) return error;
  if (!is_doomed()) work();
  return end_launch();
}

// A download into pinned memory lands late, and one into pageable memory waits. An upload reads at once.
Error copy(void* to, const void* from, size_t size) {
  const bool to_device = backing(to) != to, from_device = backing(from) != from;
  if (from_device != to_device) (to_device ? counters.bytes_to_device : counters.bytes_to_host) += size;
  const bool is_late = from_device && find(to).type == cudaMemoryTypeHost;
  const Error error = enqueue([&] {
    if (!is_late) return void(std::memmove(backing(to), backing(from), size));
    on_completion([to, bytes = std::string(static_cast<char*>(backing(from)), size)] {
      bytes.copy(static_cast<char*>(to), bytes.size());
    });
  });
  return error || to_device || is_late ? error : wait(position());
}

Error then_wait(Error error) { return error ? error : wait(position()); }

Error wait_then_release(void* pointer) {
  const Error error = pointer ? wait(position()) : kOk;
  return error ? error : release(pointer);
}

Error attributes_of(const void* pointer, cudaPointerAttributes& attributes) {
  const Block block = find(pointer);
  attributes = {};
  attributes.type = block.type, attributes.device = block.device;
  return status();
}

Error refuse_kernel() {
  std::fputs("standin: a compiled CUDA kernel was launched, and the stand-in cannot run those\n", stderr);
  return cudaErrorNotSupported;
}

}  // namespace

extern "C" {

Error cudaPeekAtLastError() { return last_error; }
Error cudaGetLastError() { return std::exchange(last_error, kOk); }
Error cudaDriverGetVersion(int* version) { return *version = CUDART_VERSION, kOk; }
Error cudaRuntimeGetVersion(int* version) { return *version = CUDART_VERSION, kOk; }
Error cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode*) { return kOk; }

// Devices
Error cudaGetDeviceCount(int* count) { WITH_DRIVER(*count = visible().size(), kOk); }
Error cudaGetDevice(int* device) { WITH_DRIVER(*device = current_device(), kOk); }
Error cudaSetDevice(int device) {
  WITH_DRIVER(exists(device) ? (current_device() = device, has_context(device) ? kOk : start_context())
                             : cudaErrorInvalidDevice);
}
Error cudaGetDeviceProperties(cudaDeviceProp* properties, int device) {
  WITH_DRIVER(exists(device) ? describe(*properties) : cudaErrorInvalidDevice);
}
Error cudaDeviceGetAttribute(int* value, cudaDeviceAttr, int) { WITH_DRIVER(*value = 0, kOk); }
Error cudaDeviceCanAccessPeer(int* can, int, int) { WITH_DRIVER(*can = 0, kOk); }
Error cudaDeviceSynchronize() { WITH_CONTEXT(wait(position())); }

// Memory
Error cudaMemGetInfo(size_t* free, size_t* total) {
  WITH_CONTEXT(*free = free_bytes(visible()[current_device()]), *total = capacity(), kOk);
}
Error cudaMalloc(void** pointer, size_t size) { WITH_CONTEXT(allocate_device(pointer, size)); }
Error cudaFree(void* pointer) { WITH_CONTEXT(wait_then_release(pointer)); }
Error cudaHostAlloc(void** pointer, size_t size, unsigned) { WITH_CONTEXT(allocate_pinned(pointer, size)); }
Error cudaFreeHost(void* pointer) { WITH_CONTEXT(wait_then_release(pointer)); }
Error cudaHostRegister(void* pointer, size_t size, unsigned) { WITH_CONTEXT(pin(pointer, size), kOk); }
Error cudaHostUnregister(void* pointer) { WITH_CONTEXT(wait(position()) ?: unpin(pointer)); }
Error cudaPointerGetAttributes(cudaPointerAttributes* attributes, const void* pointer) {
  WITH_DRIVER(attributes_of(pointer, *attributes));
}
Error cudaMemcpy(void* to, const void* from, size_t size, cudaMemcpyKind) {
  WITH_CONTEXT(then_wait(copy(to, from, size)));
}
Error cudaMemcpyAsync(void* to, const void* from, size_t size, cudaMemcpyKind, cudaStream_t) {
  WITH_CONTEXT(copy(to, from, size));
}
Error cudaMemsetAsync(void* to, int value, size_t size, cudaStream_t) {
  WITH_CONTEXT(enqueue([&] { std::memset(backing(to), value, size); }));
}
Error cudaMemset(void* to, int value, size_t size) { return cudaMemsetAsync(to, value, size, nullptr); }

// Streams are labels on the one queue.
Error cudaDeviceGetStreamPriorityRange(int* least, int* greatest) { WITH_CONTEXT(*least = 0, *greatest = -3, kOk); }
Error cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned, int priority) {
  WITH_CONTEXT(*stream = new CUstream_st{priority}, kOk);
}
Error cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned flags) {
  return cudaStreamCreateWithPriority(stream, flags, 0);
}
Error cudaStreamCreate(cudaStream_t* stream) { return cudaStreamCreateWithFlags(stream, 0); }
Error cudaStreamDestroy(cudaStream_t stream) { WITH_CONTEXT(delete stream, kOk); }
Error cudaStreamGetPriority(cudaStream_t stream, int* priority) {
  WITH_CONTEXT(*priority = stream ? stream->priority : 0, kOk);
}
Error cudaStreamQuery(cudaStream_t) { WITH_CONTEXT(poll(position())); }
Error cudaStreamSynchronize(cudaStream_t) { WITH_CONTEXT(wait(position())); }
Error cudaStreamWaitEvent(cudaStream_t, cudaEvent_t, unsigned) { WITH_CONTEXT(kOk); }
Error cudaStreamIsCapturing(cudaStream_t, cudaStreamCaptureStatus* capture) {
  WITH_CONTEXT(*capture = is_capturing ? cudaStreamCaptureStatusActive : cudaStreamCaptureStatusNone, kOk);
}
Error cudaStreamGetCaptureInfo(cudaStream_t stream, cudaStreamCaptureStatus* capture, unsigned long long*, cudaGraph_t*,
                               const cudaGraphNode_t**, const cudaGraphEdgeData**, size_t*) {
  return cudaStreamIsCapturing(stream, capture);
}

void standin_set_capturing(int on) { is_capturing = on; }

// Events
Error cudaEventCreateWithFlags(cudaEvent_t* event, unsigned) {
  WITH_CONTEXT(*event = new CUevent_st, ++counters.events, kOk);
}
Error cudaEventCreate(cudaEvent_t* event) { return cudaEventCreateWithFlags(event, 0); }
Error cudaEventDestroy(cudaEvent_t event) { WITH_CONTEXT(delete event, --counters.events, kOk); }
Error cudaEventRecord(cudaEvent_t event, cudaStream_t) { WITH_CONTEXT(event->position = position(), kOk); }
Error cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned) {
  return cudaEventRecord(event, stream);
}
Error cudaEventQuery(cudaEvent_t event) { WITH_CONTEXT(poll(event->position)); }
Error cudaEventSynchronize(cudaEvent_t event) { WITH_CONTEXT(wait(event->position)); }
Error cudaEventElapsedTime(float* milliseconds, cudaEvent_t start, cudaEvent_t end) {
  WITH_CONTEXT(*milliseconds = 0.01f * int64_t(end->position - start->position), poll(end->position));
}

// Compiled kernels
Error cudaLaunchKernel(const void*, dim3, dim3, void**, size_t, cudaStream_t) { WITH_CONTEXT(refuse_kernel()); }
Error cudaLaunchKernelExC(const cudaLaunchConfig_t*, const void*, void**) { WITH_CONTEXT(refuse_kernel()); }
Error __cudaLaunchKernel(cudaKernel_t, dim3, dim3, void**, size_t, cudaStream_t) { WITH_CONTEXT(refuse_kernel()); }
Error __cudaGetKernel(cudaKernel_t* kernel, const void*) { return *kernel = nullptr, kOk; }
unsigned __cudaPushCallConfiguration(dim3, dim3, size_t, CUstream_st*) { return 0; }
Error __cudaPopCallConfiguration(dim3*, dim3*, size_t*, void*) { return kOk; }

}  // extern "C"

// A CUDA runtime, driver, cuBLAS and NCCL that accept every call and run no kernel.
//
// This file holds the entry points whose answers matter. null_cuda.py generates the rest, which return success.
// Device memory is host address space that nothing touches, so an 80 GB device costs almost no RAM.

#include <cuda.h>
#include <cuda_runtime_api.h>
#include <dlfcn.h>
#include <sys/mman.h>
#include <unistd.h>

#include <atomic>
#include <cstring>
#include <map>
#include <mutex>

// The same fields as `Gpu` in null_cuda.py.
struct Gpu {
  char name[64];
  int major;
  int minor;
  int multiprocessors;
  int shared_bytes_per_block;
  long memory_mib;
};

namespace {

constexpr int kCudaVersion = 13000;
constexpr int kNcclVersion = 22809;
constexpr int kDevices = 8;
constexpr int kMaxThreadsPerBlock = 1024;
constexpr int kMaxGridX = 2147483647;
constexpr int kMaxGridYZ = 65535;
constexpr int kRegistersPerBlock = 65536;
constexpr int kRegistersPerThread = 32;
constexpr int kStaticSharedBytes = 48 << 10;
constexpr int kL2Bytes = 50 << 20;
constexpr size_t kContextBytes = 600 << 20;
// Small copies are carried out, so that the host reads back what it sent. Large ones would touch the pages.
constexpr size_t kLargestCopyBytes = 1 << 20;

// Address ranges, with their total size.
class Allocations {
 public:
  void add(void* start, size_t size) {
    std::lock_guard lock(mutex_);
    sizes_[static_cast<char*>(start)] = size;
    total_ += size;
  }

  size_t remove(void* start) {
    std::lock_guard lock(mutex_);
    auto entry = sizes_.extract(static_cast<char*>(start));
    size_t size = entry ? entry.mapped() : 0;
    total_ -= size;
    return size;
  }

  bool contains(const void* pointer) {
    std::lock_guard lock(mutex_);
    char* address = static_cast<char*>(const_cast<void*>(pointer));
    auto after = sizes_.upper_bound(address);
    return after != sizes_.begin() && address < std::prev(after)->first + std::prev(after)->second;
  }

  size_t total() const { return total_; }

 private:
  std::mutex mutex_;
  std::map<char*, size_t> sizes_;
  std::atomic<size_t> total_ = 0;
};

struct LaunchConfiguration {
  dim3 grid;
  dim3 block;
  size_t shared_bytes;
  void* stream;
};

Gpu gpu;
// Never destroyed, since torch frees memory while the process exits.
Allocations& device_memory = *new Allocations;
Allocations& pinned_memory = *new Allocations;
std::atomic<long> launches, host_syncs, communicator_splits, handles;
std::atomic<pid_t> initializing_process;
std::atomic<cudaStream_t> capturing_stream;
std::atomic<long> captures;
thread_local int current_device;
thread_local cudaError_t last_error;
thread_local LaunchConfiguration pending_launch;

template <typename Handle>
Handle new_handle() {
  return reinterpret_cast<Handle>(64 * ++handles);
}

// Like the real driver, this one cannot be used in a child that was forked after its first use.
cudaError_t initialize() {
  pid_t nobody = 0;
  initializing_process.compare_exchange_strong(nobody, getpid());
  return initializing_process == getpid() ? cudaSuccess : cudaErrorInitializationError;
}

size_t total_bytes() { return static_cast<size_t>(gpu.memory_mib) << 20; }
size_t free_bytes() { return total_bytes() - kContextBytes - device_memory.total(); }

void* untouched_pages(size_t size) {
  void* start = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  return start == MAP_FAILED ? nullptr : start;
}

bool fits_device(dim3 grid, dim3 block, size_t shared_bytes) {
  unsigned threads = block.x * block.y * block.z;
  bool grid_fits = grid.x && grid.y && grid.z && grid.y <= kMaxGridYZ && grid.z <= kMaxGridYZ;
  return grid_fits && threads && threads <= kMaxThreadsPerBlock && shared_bytes <= size_t(gpu.shared_bytes_per_block);
}

int device_attribute(int attribute) {
  switch (attribute) {
    case cudaDevAttrMaxThreadsPerBlock:
    case cudaDevAttrMaxBlockDimX:
    case cudaDevAttrMaxBlockDimY: return kMaxThreadsPerBlock;
    case cudaDevAttrMaxGridDimX: return kMaxGridX;
    case cudaDevAttrMaxGridDimY:
    case cudaDevAttrMaxGridDimZ: return kMaxGridYZ;
    case cudaDevAttrWarpSize: return 32;
    case cudaDevAttrMaxRegistersPerBlock:
    case cudaDevAttrMaxRegistersPerMultiprocessor: return kRegistersPerBlock;
    case cudaDevAttrMultiProcessorCount: return gpu.multiprocessors;
    case cudaDevAttrMaxThreadsPerMultiProcessor: return 2048;
    case cudaDevAttrMaxBlocksPerMultiprocessor: return 32;
    case cudaDevAttrComputeCapabilityMajor: return gpu.major;
    case cudaDevAttrComputeCapabilityMinor: return gpu.minor;
    case cudaDevAttrMaxSharedMemoryPerBlock: return kStaticSharedBytes;
    case cudaDevAttrMaxSharedMemoryPerBlockOptin: return gpu.shared_bytes_per_block;
    case cudaDevAttrMaxSharedMemoryPerMultiprocessor: return gpu.shared_bytes_per_block + 1024;
    case cudaDevAttrL2CacheSize: return kL2Bytes;
    // An H100's on every device. Nothing that the dry run checks depends on them.
    case cudaDevAttrClockRate: return 1980000;
    case cudaDevAttrMemoryClockRate: return 2619000;
    case cudaDevAttrGlobalMemoryBusWidth: return 5120;
    default: return 0;
  }
}

cudaError_t wait_for_device() {
  ++host_syncs;
  return capturing_stream ? last_error = cudaErrorStreamCaptureUnsupported : cudaSuccess;
}

int succeed() { return 0; }

}  // namespace

extern "C" {

// Called by null_cuda.py and the generated entry points.

void null_cuda_pose_as(const Gpu* chosen) { gpu = *chosen; }
void null_cuda_count_launch() { ++launches; }
long null_cuda_launches() { return launches; }
long null_cuda_host_syncs() { return host_syncs; }
long null_cuda_communicator_splits() { return communicator_splits; }

// Runtime: errors and devices.

cudaError_t cudaPeekAtLastError() { return last_error; }

cudaError_t cudaGetLastError() {
  cudaError_t error = last_error;
  last_error = cudaSuccess;
  return error;
}

const char* cudaGetErrorString(cudaError_t error) {
  switch (error) {
    case cudaErrorMemoryAllocation: return "out of memory";
    case cudaErrorInitializationError: return "initialization error";
    case cudaErrorInvalidConfiguration: return "invalid configuration argument";
    case cudaErrorStreamCaptureUnsupported: return "operation not permitted when stream is capturing";
    default: return "unknown error";
  }
}

const char* cudaGetErrorName(cudaError_t error) { return cudaGetErrorString(error); }
cudaError_t cudaDriverGetVersion(int* version) { *version = kCudaVersion; return cudaSuccess; }
cudaError_t cudaRuntimeGetVersion(int* version) { *version = kCudaVersion; return cudaSuccess; }
cudaError_t cudaGetDeviceCount(int* count) { *count = kDevices; return initialize(); }
cudaError_t cudaGetDevice(int* device) { *device = current_device; return initialize(); }
cudaError_t cudaSetDevice(int device) { current_device = device; return initialize(); }

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int) {
  *value = device_attribute(attribute);
  return cudaSuccess;
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int device) {
  cudaDeviceProp& p = *properties = {};
  std::strcpy(p.name, gpu.name);
  p.uuid.bytes[0] = 1 + device;
  p.major = gpu.major;
  p.minor = gpu.minor;
  p.multiProcessorCount = gpu.multiprocessors;
  p.totalGlobalMem = total_bytes();
  p.sharedMemPerBlock = kStaticSharedBytes;
  p.sharedMemPerBlockOptin = gpu.shared_bytes_per_block;
  p.sharedMemPerMultiprocessor = device_attribute(cudaDevAttrMaxSharedMemoryPerMultiprocessor);
  p.regsPerBlock = p.regsPerMultiprocessor = kRegistersPerBlock;
  p.warpSize = device_attribute(cudaDevAttrWarpSize);
  p.maxThreadsPerBlock = p.maxThreadsDim[0] = p.maxThreadsDim[1] = kMaxThreadsPerBlock;
  p.maxThreadsDim[2] = 64;
  p.maxGridSize[0] = kMaxGridX;
  p.maxGridSize[1] = p.maxGridSize[2] = kMaxGridYZ;
  p.maxThreadsPerMultiProcessor = device_attribute(cudaDevAttrMaxThreadsPerMultiProcessor);
  p.maxBlocksPerMultiProcessor = device_attribute(cudaDevAttrMaxBlocksPerMultiprocessor);
  p.memoryBusWidth = device_attribute(cudaDevAttrGlobalMemoryBusWidth);
  p.l2CacheSize = kL2Bytes;
  p.unifiedAddressing = 1;
  return cudaSuccess;
}

cudaError_t cudaGetDriverEntryPointByVersion(
    const char* name, void** function, unsigned, unsigned long long, cudaDriverEntryPointQueryResult* result) {
  void* found = dlsym(RTLD_DEFAULT, name);
  *function = found ? found : reinterpret_cast<void*>(succeed);
  if (result) *result = cudaDriverEntryPointSuccess;
  return cudaSuccess;
}

// Runtime: memory.

cudaError_t cudaMemGetInfo(size_t* free, size_t* total) {
  *free = free_bytes();
  *total = total_bytes();
  return cudaSuccess;
}

cudaError_t cudaMalloc(void** start, size_t size) {
  *start = size <= free_bytes() ? untouched_pages(size) : nullptr;
  if (!*start) return last_error = cudaErrorMemoryAllocation;
  device_memory.add(*start, size);
  return cudaSuccess;
}

cudaError_t cudaFree(void* start) {
  if (start) munmap(start, device_memory.remove(start));
  return cudaSuccess;
}

cudaError_t cudaHostRegister(void* start, size_t size, unsigned) { pinned_memory.add(start, size); return cudaSuccess; }
cudaError_t cudaHostUnregister(void* start) { pinned_memory.remove(start); return cudaSuccess; }

cudaError_t cudaHostAlloc(void** start, size_t size, unsigned flags) {
  *start = untouched_pages(size);
  return cudaHostRegister(*start, size, flags);
}

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* attributes, const void* pointer) {
  *attributes = {};
  attributes->device = current_device;
  attributes->devicePointer = attributes->hostPointer = const_cast<void*>(pointer);
  if (device_memory.contains(pointer)) attributes->type = cudaMemoryTypeDevice;
  else if (pinned_memory.contains(pointer)) attributes->type = cudaMemoryTypeHost;
  return cudaSuccess;
}

cudaError_t cudaMemcpyAsync(void* target, const void* source, size_t size, cudaMemcpyKind kind, cudaStream_t stream) {
  // A graph would read the host's memory at each replay, long after it was freed.
  bool is_captured = stream && stream == capturing_stream;
  if (is_captured && kind == cudaMemcpyHostToDevice) return last_error = cudaErrorStreamCaptureUnsupported;
  if (kind == cudaMemcpyDeviceToDevice) ++launches;
  if (size <= kLargestCopyBytes) std::memmove(target, source, size);
  return cudaSuccess;
}

cudaError_t cudaMemcpy(void* target, const void* source, size_t size, cudaMemcpyKind kind) {
  ++host_syncs;
  return cudaMemcpyAsync(target, source, size, kind, nullptr);
}

cudaError_t cudaMemsetAsync(void* target, int value, size_t size, cudaStream_t) {
  ++launches;
  if (size <= kLargestCopyBytes) std::memset(target, value, size);
  return cudaSuccess;
}

// Runtime: streams and events.

cudaError_t cudaStreamSynchronize(cudaStream_t) { return wait_for_device(); }
cudaError_t cudaEventSynchronize(cudaEvent_t) { return wait_for_device(); }
cudaError_t cudaDeviceSynchronize() { return wait_for_device(); }

cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned) {
  *stream = new_handle<cudaStream_t>();
  return cudaSuccess;
}

cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned flags, int) {
  return cudaStreamCreateWithFlags(stream, flags);
}

cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  *least = 0;
  *greatest = -5;
  return cudaSuccess;
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned) {
  *event = new_handle<cudaEvent_t>();
  return cudaSuccess;
}

// A long time, so that an autotuner repeats each candidate only a few times.
cudaError_t cudaEventElapsedTime(float* milliseconds, cudaEvent_t, cudaEvent_t) {
  *milliseconds = 20;
  return cudaSuccess;
}

// Runtime: graphs. A capture records nothing, but torch applies its rules and its memory pools to it.

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode) {
  capturing_stream = stream;
  ++captures;
  return cudaSuccess;
}

cudaError_t cudaStreamEndCapture(cudaStream_t, cudaGraph_t* graph) {
  capturing_stream = nullptr;
  *graph = new_handle<cudaGraph_t>();
  return cudaSuccess;
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus* status) {
  *status = stream && stream == capturing_stream ? cudaStreamCaptureStatusActive : cudaStreamCaptureStatusNone;
  return cudaSuccess;
}

cudaError_t cudaStreamGetCaptureInfo(
    cudaStream_t stream, cudaStreamCaptureStatus* status, unsigned long long* id, cudaGraph_t*,
    const cudaGraphNode_t**, const cudaGraphEdgeData**, size_t*) {
  if (id) *id = captures;
  return cudaStreamIsCapturing(stream, status);
}

cudaError_t cudaGraphGetNodes(cudaGraph_t, cudaGraphNode_t*, size_t* count) { *count = 1; return cudaSuccess; }

// Runtime: kernels. The names with two underscores are those that nvcc's `<<<...>>>` calls.

void** __cudaRegisterFatBinary(void*) { return new_handle<void**>(); }
cudaError_t __cudaGetKernel(const void** kernel, const void* function) { *kernel = function; return cudaSuccess; }

unsigned __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared_bytes, void* stream) {
  pending_launch = {grid, block, shared_bytes, stream};
  return 0;
}

cudaError_t __cudaPopCallConfiguration(dim3* grid, dim3* block, size_t* shared_bytes, void** stream) {
  *grid = pending_launch.grid;
  *block = pending_launch.block;
  *shared_bytes = pending_launch.shared_bytes;
  *stream = pending_launch.stream;
  return cudaSuccess;
}

cudaError_t cudaLaunchKernel(const void*, dim3 grid, dim3 block, void**, size_t shared_bytes, cudaStream_t) {
  ++launches;
  return fits_device(grid, block, shared_bytes) ? cudaSuccess : last_error = cudaErrorInvalidConfiguration;
}

cudaError_t __cudaLaunchKernel(
    const void* kernel, dim3 grid, dim3 block, void** arguments, size_t shared_bytes, cudaStream_t stream) {
  return cudaLaunchKernel(kernel, grid, block, arguments, shared_bytes, stream);
}

cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t* launch, const void* kernel, void** arguments) {
  return cudaLaunchKernel(kernel, launch->gridDim, launch->blockDim, arguments, launch->dynamicSmemBytes, nullptr);
}

cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* attributes, const void*) {
  *attributes = {};
  attributes->maxThreadsPerBlock = kMaxThreadsPerBlock;
  attributes->numRegs = kRegistersPerThread;
  attributes->maxDynamicSharedSizeBytes = gpu.shared_bytes_per_block;
  // On Ada (8.9), torch's wheels run their code for 8.6.
  attributes->ptxVersion = attributes->binaryVersion = 10 * gpu.major + (gpu.minor == 9 ? 6 : gpu.minor);
  return cudaSuccess;
}

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessor(int* blocks, const void*, int, size_t) {
  *blocks = 2;
  return cudaSuccess;
}

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(
    int* blocks, const void* kernel, int threads, size_t shared_bytes, unsigned) {
  return cudaOccupancyMaxActiveBlocksPerMultiprocessor(blocks, kernel, threads, shared_bytes);
}

// The driver, through which Triton loads and launches kernels.

CUresult cuInit(unsigned) { return initialize() == cudaSuccess ? CUDA_SUCCESS : CUDA_ERROR_NOT_INITIALIZED; }
CUresult cuDriverGetVersion(int* version) { *version = kCudaVersion; return CUDA_SUCCESS; }
CUresult cuGetErrorString(CUresult, const char** text) { *text = "invalid argument"; return CUDA_SUCCESS; }
CUresult cuDeviceGet(CUdevice* device, int index) { *device = index; return CUDA_SUCCESS; }
CUresult cuCtxGetDevice(CUdevice* device) { *device = current_device; return CUDA_SUCCESS; }
CUresult cuCtxGetCurrent(CUcontext* context) { *context = reinterpret_cast<CUcontext>(&gpu); return CUDA_SUCCESS; }
CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice) { return cuCtxGetCurrent(context); }
CUresult cuModuleLoad(CUmodule* module, const char*) { *module = new_handle<CUmodule>(); return CUDA_SUCCESS; }
CUresult cuModuleLoadData(CUmodule* module, const void*) { return cuModuleLoad(module, ""); }

CUresult cuModuleGetFunction(CUfunction* function, CUmodule, const char*) {
  *function = new_handle<CUfunction>();
  return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxGetState(CUdevice device, unsigned* flags, int* active) {
  *flags = 0;
  *active = device == current_device;
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice) {
  *value = device_attribute(attribute);  // the driver and the runtime number their attributes alike
  return CUDA_SUCCESS;
}

CUresult cuFuncGetAttribute(int* value, CUfunction_attribute attribute, CUfunction) {
  switch (attribute) {
    case CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK: *value = kMaxThreadsPerBlock; break;
    case CU_FUNC_ATTRIBUTE_NUM_REGS: *value = kRegistersPerThread; break;
    default: *value = 0;
  }
  return CUDA_SUCCESS;
}

// Triton asks this of each argument, and so refuses a tensor that is on the host.
CUresult cuPointerGetAttribute(void* device_pointer, CUpointer_attribute, CUdeviceptr address) {
  *static_cast<CUdeviceptr*>(device_pointer) = address;
  void* pointer = reinterpret_cast<void*>(address);
  return device_memory.contains(pointer) || pinned_memory.contains(pointer) ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuLaunchKernel(
    CUfunction, unsigned grid_x, unsigned grid_y, unsigned grid_z, unsigned block_x, unsigned block_y, unsigned block_z,
    unsigned shared_bytes, CUstream, void**, void**) {
  ++launches;
  bool fits = fits_device({grid_x, grid_y, grid_z}, {block_x, block_y, block_z}, shared_bytes);
  return fits ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuLaunchKernelEx(const CUlaunchConfig* launch, CUfunction function, void** arguments, void** extra) {
  return cuLaunchKernel(
      function, launch->gridDimX, launch->gridDimY, launch->gridDimZ, launch->blockDimX, launch->blockDimY,
      launch->blockDimZ, launch->sharedMemBytes, launch->hStream, arguments, extra);
}

// cuBLAS and NCCL. Their handles are opaque here, and 0 means success.

int cublasCreate_v2(void** handle) { *handle = new_handle<void*>(); return 0; }
int cublasLtCreate(void** handle) { *handle = new_handle<void*>(); return 0; }

int cublasLtMatmulAlgoGetHeuristic(void*, void*, void*, void*, void*, void*, void*, int, void*, int* algorithms) {
  *algorithms = 1;
  return 0;
}

int ncclGetVersion(int* version) { *version = kNcclVersion; return 0; }
int ncclCommGetAsyncError(void*, int* error) { *error = 0; return 0; }
int ncclCommInitRank(void** communicator) { *communicator = new_handle<void*>(); return 0; }
int ncclCommInitRankConfig(void** communicator) { return ncclCommInitRank(communicator); }

int ncclCommSplit(void*, int color, int, void** communicator) {
  ++communicator_splits;
  *communicator = color < 0 ? nullptr : new_handle<void*>();
  return 0;
}

}  // extern "C"

// A card that computes nothing, behind the calls of NVIDIA's driver, runtime and cuBLAS.
//
// It keeps the accounts of memory, and refuses what a real card would refuse before running a kernel.
// NVIDIA's headers are included so that the compiler checks each signature and lays out each struct.

#include <cuda.h>
#include <cuda_runtime_api.h>
#include <library_types.h>
#include <sys/mman.h>

#include <algorithm>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <map>
#include <mutex>
#include <string>

namespace {

constexpr size_t kDefaultSharedBytes = 48 << 10;
constexpr unsigned kMostThreads = 1024, kMostBlocksInYOrZ = 65535;
constexpr int kCudaVersion = 13000;
// Larger copies are weights or activations, which nothing here reads.
constexpr size_t kLargestCopy = 1 << 20;
// No process can map an address with this bit, so host code that reads the card's memory crashes.
constexpr uintptr_t kOnCard = uintptr_t{1} << 54;

long setting(const char* name) {
  const char* value = getenv(name);
  if (!value) {
    fprintf(stderr, "the dry run needs %s\n", name);
    abort();
  }
  return atol(value);
}

struct Kernel {
  std::string name;
  const char* fatbin = nullptr;
  size_t shared_bytes = kDefaultSharedBytes;
};

struct Card {
  const int capability = setting("DRY_RUN_CAPABILITY");
  const size_t memory = setting("DRY_RUN_MEMORY_BYTES");
  std::mutex lock;
  std::map<const void*, Kernel> kernels;
  std::map<const void*, size_t> allocations;
  std::map<std::string, long> launches;
  std::string refusals;
  size_t used = 0, peak = 0;

  // The most that a block may opt in to, from the CUDA programming guide's table.
  size_t shared_bytes() const {
    const bool is_large = capability == 90 || capability / 10 == 10;
    return (is_large ? 227 : capability == 80 ? 163 : capability == 75 ? 64 : capability == 70 ? 96 : 99) << 10;
  }
};

// Never destroyed, as the provider still calls in while the process exits.
Card& card() {
  static Card* only = new Card;
  return *only;
}

struct Launch {
  dim3 grid, block;
  size_t shared_bytes;
  cudaStream_t stream;
};

thread_local Launch pending;
thread_local cudaError_t last_error = cudaSuccess;
thread_local bool is_capturing = false;

cudaError_t refuse(cudaError_t error, const std::string& what) {
  static std::mutex writing;
  std::lock_guard held(writing);
  card().refusals += what + "\n";
  return last_error = error;
}

bool is_on_card(const void* address) { return reinterpret_cast<uintptr_t>(address) & kOnCard; }

void* backing(const void* address) {
  return reinterpret_cast<void*>(reinterpret_cast<uintptr_t>(address) & ~kOnCard);
}

template <typename T>
T field(const char* start, size_t offset) {
  T value;
  memcpy(&value, start + offset, sizeof value);
  return value;
}

// Machine code runs on later cards of its own generation, and PTX on any later card.
bool has_code_for_card(const char* fatbin) {
  const int own = card().capability;
  const char* entry = fatbin + field<uint16_t>(fatbin, 6);
  for (const char* end = entry + field<uint64_t>(fatbin, 8); entry < end;) {
    const int built_for = field<uint32_t>(entry, 28);
    const bool is_ptx = field<uint16_t>(entry, 0) == 1, is_specific = field<uint64_t>(entry, 40) >> 20 & 1;
    if (is_specific ? built_for == own : built_for <= own && (is_ptx || built_for / 10 == own / 10)) return true;
    entry += field<uint32_t>(entry, 4) + field<uint64_t>(entry, 8);
  }
  return false;
}

cudaError_t launch(const void* function, dim3 grid, dim3 block, size_t shared_bytes) {
  std::lock_guard held(card().lock);
  const Kernel& kernel = card().kernels[function];
  const size_t threads = size_t{block.x} * block.y * block.z;
  if (kernel.fatbin && !has_code_for_card(kernel.fatbin))
    return refuse(cudaErrorNoKernelImageForDevice, "no code for this card: " + kernel.name);
  if (!threads || threads > kMostThreads || !std::min({grid.x, grid.y, grid.z}) ||
      std::max(grid.y, grid.z) > kMostBlocksInYOrZ)
    return refuse(cudaErrorInvalidConfiguration, "a grid or block out of range: " + kernel.name);
  if (shared_bytes > kernel.shared_bytes)
    return refuse(cudaErrorInvalidValue, "too much shared memory: " + kernel.name);
  ++card().launches[kernel.name];
  return cudaSuccess;
}

cudaError_t copy(void* to, const void* from, size_t bytes) {
  if (bytes <= kLargestCopy) memmove(backing(to), backing(from), bytes);
  return cudaSuccess;
}

cudaError_t unless_capturing(const char* call) {
  if (!is_capturing) return cudaSuccess;
  return refuse(cudaErrorStreamCaptureUnsupported, std::string(call) + " while a CUDA graph is recorded");
}

template <typename Handle>
cudaError_t make(Handle* handle) {
  *handle = reinterpret_cast<Handle>(new char);
  return cudaSuccess;
}

CUresult as_driver(cudaError_t error) { return static_cast<CUresult>(error); }

}  // namespace

extern "C" {

// What the tests ask.

size_t dry_run_peak_bytes() {
  std::lock_guard held(card().lock);
  const size_t peak = card().peak;
  card().peak = card().used;
  return peak;
}

// Each of these two gives a line for each since it was last called.
const char* dry_run_launches() {
  static std::string names;
  std::lock_guard held(card().lock);
  names.clear();
  for (const auto& [name, count] : card().launches) names += name + "\n";
  card().launches.clear();
  return names.c_str();
}

const char* dry_run_refusals() {
  static std::string told;
  told.clear();
  told.swap(card().refusals);
  return told.c_str();
}

int dry_run_unsupported(const char* call) {
  return refuse(cudaErrorNotSupported, std::string("the dry run has no ") + call);
}

// Kernels: what nvcc's generated host code calls.

void** __cudaRegisterFatBinary(const char* wrapper) { return field<void**>(wrapper, 8); }

void __cudaRegisterFunction(const char* fatbin, const void* function, char*, const char* name) {
  std::lock_guard held(card().lock);
  card().kernels[function] = {name, fatbin};
}

cudaError_t __cudaGetKernel(const void** kernel, const void* function) {
  *kernel = function;
  return cudaSuccess;
}

unsigned __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared_bytes, cudaStream_t stream) {
  pending = {grid, block, shared_bytes, stream};
  return 0;
}

cudaError_t __cudaPopCallConfiguration(dim3* grid, dim3* block, size_t* shared_bytes, cudaStream_t* stream) {
  *grid = pending.grid, *block = pending.block, *shared_bytes = pending.shared_bytes, *stream = pending.stream;
  return cudaSuccess;
}

cudaError_t __cudaLaunchKernel(const void* kernel, dim3 grid, dim3 block, void**, size_t shared, cudaStream_t) {
  return launch(kernel, grid, block, shared);
}

cudaError_t cudaLaunchKernel(const void* kernel, dim3 grid, dim3 block, void**, size_t shared, cudaStream_t) {
  return launch(kernel, grid, block, shared);
}

cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t* config, const void* kernel, void**) {
  return launch(kernel, config->gridDim, config->blockDim, config->dynamicSmemBytes);
}

cudaError_t cudaFuncSetAttribute(const void* function, cudaFuncAttribute attribute, int value) {
  if (attribute != cudaFuncAttributeMaxDynamicSharedMemorySize) return cudaSuccess;
  std::lock_guard held(card().lock);
  Kernel& kernel = card().kernels[function];
  if (static_cast<size_t>(value) > card().shared_bytes())
    return refuse(cudaErrorInvalidValue, "more shared memory than the card has: " + kernel.name);
  kernel.shared_bytes = value;
  return cudaSuccess;
}

cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* attributes, const void*) {
  *attributes = {};
  attributes->maxThreadsPerBlock = kMostThreads;
  attributes->binaryVersion = attributes->ptxVersion = card().capability;
  return cudaSuccess;
}

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int* blocks, const void*, int, size_t, unsigned) {
  *blocks = 1;
  return cudaSuccess;
}

// Memory.

cudaError_t cudaMalloc(void** address, size_t bytes) {
  std::lock_guard held(card().lock);
  if (card().used + bytes > card().memory) return last_error = cudaErrorMemoryAllocation;
  // Pages that are never written cost nothing, so the card may be larger than this machine.
  void* pages = mmap(nullptr, bytes + 1, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (pages == MAP_FAILED) return refuse(cudaErrorMemoryAllocation, "the host could not map the card's memory");
  *address = reinterpret_cast<void*>(reinterpret_cast<uintptr_t>(pages) | kOnCard);
  card().allocations[*address] = bytes;
  card().peak = std::max(card().peak, card().used += bytes);
  return cudaSuccess;
}

cudaError_t cudaFree(void* address) {
  if (!address) return cudaSuccess;
  std::lock_guard held(card().lock);
  const auto allocation = card().allocations.extract(address);
  if (!allocation) return refuse(cudaErrorInvalidValue, "a free of what was not allocated");
  munmap(backing(address), allocation.mapped() + 1);
  card().used -= allocation.mapped();
  return cudaSuccess;
}

cudaError_t cudaMallocHost(void** address, size_t bytes) {
  return posix_memalign(address, 4096, bytes) ? cudaErrorMemoryAllocation : cudaSuccess;
}

cudaError_t cudaHostAlloc(void** address, size_t bytes, unsigned) { return cudaMallocHost(address, bytes); }

cudaError_t cudaFreeHost(void* address) {
  free(address);
  return cudaSuccess;
}

cudaError_t cudaMemGetInfo(size_t* free_bytes, size_t* total) {
  *total = card().memory, *free_bytes = card().memory - card().used;
  return cudaSuccess;
}

cudaError_t cudaMemcpy(void* to, const void* from, size_t bytes, cudaMemcpyKind) {
  return is_capturing ? unless_capturing("cudaMemcpy") : copy(to, from, bytes);
}

cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind, cudaStream_t) {
  return copy(to, from, bytes);
}

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* attributes, const void* address) {
  *attributes = {};
  attributes->type = is_on_card(address) ? cudaMemoryTypeDevice : cudaMemoryTypeUnregistered;
  return cudaSuccess;
}

// The card's description.

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int) {
  cudaDeviceProp& p = *properties = {};
  p.major = card().capability / 10, p.minor = card().capability % 10;
  snprintf(p.name, sizeof p.name, "Dry-run card");
  p.totalGlobalMem = card().memory;
  p.sharedMemPerBlock = kDefaultSharedBytes;
  p.sharedMemPerBlockOptin = card().shared_bytes();
  p.sharedMemPerMultiprocessor = card().shared_bytes() + (p.major >= 8 ? 1024 : 0);
  p.maxThreadsPerBlock = p.maxThreadsPerMultiProcessor = p.maxThreadsDim[0] = p.maxThreadsDim[1] = kMostThreads;
  p.maxThreadsDim[2] = 64;
  p.maxGridSize[0] = INT32_MAX, p.maxGridSize[1] = p.maxGridSize[2] = kMostBlocksInYOrZ;
  p.regsPerBlock = p.regsPerMultiprocessor = 1 << 16;
  p.multiProcessorCount = 80, p.warpSize = 32, p.l2CacheSize = 6 << 20, p.unifiedAddressing = 1;
  return cudaSuccess;
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int) {
  cudaDeviceProp p;
  cudaGetDeviceProperties(&p, 0);
  switch (attribute) {
    case cudaDevAttrComputeCapabilityMajor: *value = p.major; break;
    case cudaDevAttrComputeCapabilityMinor: *value = p.minor; break;
    case cudaDevAttrMultiProcessorCount: *value = p.multiProcessorCount; break;
    case cudaDevAttrMaxSharedMemoryPerBlock: *value = p.sharedMemPerBlock; break;
    case cudaDevAttrMaxSharedMemoryPerBlockOptin: *value = p.sharedMemPerBlockOptin; break;
    case cudaDevAttrMaxSharedMemoryPerMultiprocessor: *value = p.sharedMemPerMultiprocessor; break;
    case cudaDevAttrMaxThreadsPerBlock: *value = p.maxThreadsPerBlock; break;
    case cudaDevAttrMaxGridDimX: *value = p.maxGridSize[0]; break;
    case cudaDevAttrWarpSize: *value = p.warpSize; break;
    default: return refuse(cudaErrorInvalidValue, "the dry run has no attribute " + std::to_string(attribute));
  }
  return cudaSuccess;
}

cudaError_t cudaGetDeviceCount(int* count) { return *count = 1, cudaSuccess; }
cudaError_t cudaGetDevice(int* device) { return *device = 0, cudaSuccess; }
cudaError_t cudaDriverGetVersion(int* version) { return *version = kCudaVersion, cudaSuccess; }
cudaError_t cudaRuntimeGetVersion(int* version) { return *version = kCudaVersion, cudaSuccess; }

// Errors.

cudaError_t cudaPeekAtLastError() { return last_error; }

cudaError_t cudaGetLastError() {
  const cudaError_t error = last_error;
  last_error = cudaSuccess;
  return error;
}

const char* cudaGetErrorString(cudaError_t error) {
  return error == cudaErrorMemoryAllocation ? "out of memory" : "refused by the dry run";
}

const char* cudaGetErrorName(cudaError_t error) { return cudaGetErrorString(error); }

// Streams, events and CUDA graphs. All work is over as soon as it is queued.

cudaError_t cudaStreamCreate(cudaStream_t* stream) { return make(stream); }
cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned) { return make(stream); }
cudaError_t cudaEventCreate(cudaEvent_t* event) { return make(event); }
cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned) { return make(event); }
cudaError_t cudaStreamSynchronize(cudaStream_t) { return unless_capturing("cudaStreamSynchronize"); }
cudaError_t cudaDeviceSynchronize() { return unless_capturing("cudaDeviceSynchronize"); }
cudaError_t cudaLaunchHostFunc(cudaStream_t, cudaHostFn_t call, void* data) { return call(data), cudaSuccess; }
cudaError_t cudaStreamBeginCapture(cudaStream_t, cudaStreamCaptureMode) { return is_capturing = true, cudaSuccess; }
cudaError_t cudaStreamEndCapture(cudaStream_t, cudaGraph_t* graph) { return is_capturing = false, make(graph); }
cudaError_t cudaGraphInstantiate(cudaGraphExec_t* ready, cudaGraph_t, unsigned long long) { return make(ready); }

cudaError_t cudaStreamIsCapturing(cudaStream_t, cudaStreamCaptureStatus* status) {
  *status = is_capturing ? cudaStreamCaptureStatusActive : cudaStreamCaptureStatusNone;
  return cudaSuccess;
}

// The driver.

CUresult cuDeviceGet(CUdevice* device, int) { return as_driver(cudaGetDevice(device)); }
CUresult cuDriverGetVersion(int* version) { return as_driver(cudaDriverGetVersion(version)); }
CUresult cuDeviceTotalMem(size_t* bytes, CUdevice) { return *bytes = card().memory, CUDA_SUCCESS; }
CUresult cuMemGetInfo(size_t* free_bytes, size_t* total) { return as_driver(cudaMemGetInfo(free_bytes, total)); }
CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice) { return as_driver(make(context)); }
CUresult cuMemFree(CUdeviceptr address) { return as_driver(cudaFree(reinterpret_cast<void*>(address))); }

CUresult cuMemAlloc(CUdeviceptr* address, size_t bytes) {
  return as_driver(cudaMalloc(reinterpret_cast<void**>(address), bytes));
}

CUresult cuMemcpyHtoD(CUdeviceptr to, const void* from, size_t bytes) {
  return as_driver(copy(reinterpret_cast<void*>(to), from, bytes));
}

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice) {
  return as_driver(cudaDeviceGetAttribute(value, static_cast<cudaDeviceAttr>(attribute), 0));
}

CUresult cuDeviceGetName(char* name, int length, CUdevice) {
  cudaDeviceProp properties;
  cudaGetDeviceProperties(&properties, 0);
  snprintf(name, length, "%s", properties.name);
  return CUDA_SUCCESS;
}

// cuBLAS.

int cublasCreate_v2(void** handle) { return make(handle); }
int cublasLtCreate(void** handle) { return make(handle); }
int cublasGetMathMode(void*, int* mode) { return *mode = 0; }

int cublasGetProperty(libraryPropertyType part, int* value) {
  *value = part == MAJOR_VERSION ? 13 : part == MINOR_VERSION ? 1 : 2;
  return 0;
}

}  // extern "C"

// The CUDA runtime's devices and launches. Its memory is in memory.c, and its streams in queue.c.
#include <cuda_runtime_api.h>
#include <dlfcn.h>

#include "stand_in.h"

static cudaError_t start(void) {
  if (driver_is_old()) return cudaErrorInsufficientDriver;
  if (!start_cuda()) return cudaErrorInitializationError;
  return visible_cards() ? cudaSuccess : cudaErrorNoDevice;
}

const char* cudaGetErrorString(cudaError_t error) {
  switch (error) {
    case cudaErrorInsufficientDriver:
      return "CUDA driver version is insufficient for CUDA runtime version";
    case cudaErrorInitializationError: return "initialization error";
    case cudaErrorNoDevice: return "no CUDA-capable device is detected";
    case cudaErrorInvalidDevice: return "invalid device ordinal";
    case cudaErrorMemoryAllocation: return "out of memory";
    case cudaErrorNotReady: return "device not ready";
    default: return "unknown error";
  }
}

const char* cudaGetErrorName(cudaError_t error) { return cudaGetErrorString(error); }

cudaError_t cudaDriverGetVersion(int* version) {
  *version = driver_is_old() ? OLD_CUDA_RELEASE : CUDA_RELEASE;
  return cudaSuccess;
}

cudaError_t cudaRuntimeGetVersion(int* version) {
  *version = CUDA_RELEASE;
  return cudaSuccess;
}

cudaError_t cudaGetDeviceCount(int* count) {
  cudaError_t error = start();
  *count = error ? 0 : visible_cards();
  return error;
}

cudaError_t cudaGetDevice(int* device) {
  *device = current_device;
  return start();
}

cudaError_t cudaSetDevice(int device) {
  cudaError_t error = start();
  if (error) return error;
  if (device < 0 || device >= visible_cards()) return cudaErrorInvalidDevice;
  current_device = device;
  open_context();
  return cudaSuccess;
}

cudaError_t cudaDeviceGetAttribute(int* value, enum cudaDeviceAttr attribute, int device) {
  *value = device_attribute(attribute);
  return cudaSuccess;
}

#define OF(attribute) device_attribute(cudaDevAttr##attribute)

cudaError_t cudaGetDeviceProperties(struct cudaDeviceProp* properties, int device) {
  *properties = (struct cudaDeviceProp){
      .name = "NVIDIA H100 80GB HBM3",
      .totalGlobalMem = CARD_BYTES,
      .major = OF(ComputeCapabilityMajor),
      .minor = OF(ComputeCapabilityMinor),
      .multiProcessorCount = OF(MultiProcessorCount),
      .warpSize = OF(WarpSize),
      .maxThreadsPerBlock = OF(MaxThreadsPerBlock),
      .maxThreadsPerMultiProcessor = OF(MaxThreadsPerMultiProcessor),
      .maxBlocksPerMultiProcessor = OF(MaxBlocksPerMultiprocessor),
      .maxThreadsDim = {OF(MaxBlockDimX), OF(MaxBlockDimY), OF(MaxBlockDimZ)},
      .maxGridSize = {OF(MaxGridDimX), OF(MaxGridDimY), OF(MaxGridDimZ)},
      .sharedMemPerBlock = OF(MaxSharedMemoryPerBlock),
      .sharedMemPerBlockOptin = OF(MaxSharedMemoryPerBlockOptin),
      .sharedMemPerMultiprocessor = OF(MaxSharedMemoryPerMultiprocessor),
      .regsPerBlock = OF(MaxRegistersPerBlock),
      .regsPerMultiprocessor = OF(MaxRegistersPerMultiprocessor),
      .l2CacheSize = OF(L2CacheSize),
      .memoryBusWidth = OF(GlobalMemoryBusWidth),
      .pciBusID = card_of(device),
      .uuid = {{card_of(device) + 1}},
  };
  return cudaSuccess;
}

cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t* config, const void* kernel, void** args) {
  count_launch();
  return cudaSuccess;
}

cudaError_t cudaLaunchKernel(const void* kernel, dim3 grid, dim3 block, void** args, size_t shared,
                             cudaStream_t stream) {
  return cudaLaunchKernelExC(NULL, kernel, args);
}

// What nvcc makes of `kernel<<<...>>>(...)`.
int __cudaPushCallConfiguration(void) { return cudaSuccess; }
int __cudaPopCallConfiguration(void) { return cudaSuccess; }
int __cudaLaunchKernel(const void* kernel) { return cudaLaunchKernelExC(NULL, kernel, NULL); }

int __cudaGetKernel(const void** kernel, const void* function) {
  *kernel = function;
  return cudaSuccess;
}

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessor(int* blocks, const void* kernel,
                                                          int threads, size_t shared) {
  *blocks = 2;
  return cudaSuccess;
}

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int* blocks, const void* kernel,
                                                                   int threads, size_t shared,
                                                                   unsigned flags) {
  return cudaOccupancyMaxActiveBlocksPerMultiprocessor(blocks, kernel, threads, shared);
}

cudaError_t cudaFuncGetAttributes(struct cudaFuncAttributes* attributes, const void* kernel) {
  int version = 10 * OF(ComputeCapabilityMajor) + OF(ComputeCapabilityMinor);
  *attributes = (struct cudaFuncAttributes){.maxThreadsPerBlock = OF(MaxThreadsPerBlock),
                                            .numRegs = KERNEL_REGISTERS,
                                            .ptxVersion = version,
                                            .binaryVersion = version};
  return cudaSuccess;
}

static int succeed(void) { return cudaSuccess; }

// This library is preloaded, so its own definition is the first to be found.
cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** function, unsigned version,
                                             unsigned long long flags,
                                             enum cudaDriverEntryPointQueryResult* result) {
  *function = dlsym(RTLD_DEFAULT, name) ?: (void*)succeed;
  if (result) *result = cudaDriverEntryPointSuccess;
  return cudaSuccess;
}

cudaError_t cudaGetDriverEntryPoint(const char* name, void** function, unsigned long long flags,
                                    enum cudaDriverEntryPointQueryResult* result) {
  return cudaGetDriverEntryPointByVersion(name, function, CUDA_RELEASE, flags, result);
}

// Stands in for libcuda (with -DDRIVER) or libcudart. The host cannot touch "GPU" memory, and kernels are logged, not run.
#define _GNU_SOURCE
#include <cuda.h>
#include <dlfcn.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#ifdef DRIVER
char fake_log[1 << 16];
int fake_argument_count;  // how many of a kernel's arguments to log, by their first four bytes
int fake_load_status, fake_init_status, fake_allocation_status, fake_version = 13000;

static int note(const char* format, ...) {
  va_list values;
  va_start(values, format);
  size_t used = strlen(fake_log);
  vsnprintf(fake_log + used, sizeof fake_log - used, format, values);
  va_end(values);
  return 0;
}

CUresult cuInit(unsigned flags) { return fake_init_status; }
CUresult cuDriverGetVersion(int* version) { return *version = fake_version, 0; }
CUresult cuDeviceGet(CUdevice* device, int number) { return *device = number, 0; }

// A context is a number: 100 times its SMs, plus its device. A green one has 16 SMs.
static __thread size_t contexts[8];
static __thread int depth;
CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice device) { return *context = (void*)13200L + device, 0; }
CUresult cuCtxSetCurrent(CUcontext context) { return contexts[depth] = (size_t)context, 0; }
CUresult cuCtxGetCurrent(CUcontext* context) { return *context = (void*)contexts[depth], 0; }
CUresult cuCtxPushCurrent(CUcontext context) { return contexts[++depth] = (size_t)context, 0; }
CUresult cuCtxPopCurrent(CUcontext* context) { return *context = (void*)contexts[depth--], 0; }
CUresult cuCtxGetDevice(CUdevice* device) {
  return *device = contexts[depth] % 100, contexts[depth] ? 0 : CUDA_ERROR_INVALID_CONTEXT;
}
CUresult cuCtxGetDevResource(CUcontext context, CUdevResource* resource, CUdevResourceType type) {
  return resource->sm.smCount = (size_t)context / 100, 0;
}
size_t fake_launch_context;

CUresult cuDeviceGetName(char* name, int size, CUdevice device) { return strcpy(name, "fake"), 0; }
CUresult cuGetErrorName(CUresult error, const char** name) {
  return *name = error == CUDA_ERROR_NO_BINARY_FOR_GPU ? "CUDA_ERROR_NO_BINARY_FOR_GPU" : "CUDA_ERROR_UNKNOWN", 0;
}
CUresult cuGetErrorString(CUresult error, const char** text) { return cuGetErrorName(error, text); }
CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute which, CUdevice device) {
  return *value = which == CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT ? 132 : 232448, 0;
}
CUresult cuModuleLoadData(CUmodule* module, const void* image) {
  *module = (void*)8;
  return memcmp(image, "\177ELF", 4) && memcmp(image, ".version", 8) ? CUDA_ERROR_INVALID_IMAGE : fake_load_status;
}
CUresult cuModuleUnload(CUmodule module) { return note("unload\n"); }
static struct Function { char name[100]; unsigned most_shared; } functions[200];
CUresult cuModuleGetFunction(CUfunction* function, CUmodule module, const char* name) {
  int at = 0;
  while (functions[at].name[0] && strcmp(functions[at].name, name)) ++at;
  return *function = (void*)strcpy(functions[at].name, name), 0;
}
CUresult cuFuncSetAttribute(CUfunction function, CUfunction_attribute which, int value) {
  return ((struct Function*)function)->most_shared = value, 0;
}
CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode* mode) { return 0; }
CUresult cuMemPoolCreate(CUmemoryPool* pool, const CUmemPoolProps* where) { return *pool = (void*)8, 0; }
CUresult cuMemPoolSetAttribute(CUmemoryPool pool, CUmemPool_attribute which, void* value) { return 0; }
static int live_blocks;
CUresult cuMemAllocFromPoolAsync(CUdeviceptr* address, size_t size, CUmemoryPool pool, CUstream stream) {
  if (fake_allocation_status) return fake_allocation_status;
  return *address = 0x7f0000001000 + 0x1000000L * live_blocks++, note("allocate %zu stream=%zu\n", size, (size_t)stream);
}
CUresult cuMemFreeAsync(CUdeviceptr address, CUstream stream) {
  return --live_blocks, note("free %llx stream=%zu\n", address, (size_t)stream);
}

int fake_capture;  // the id of the graph that every stream is recording, if any
CUresult cuStreamGetCaptureInfo(CUstream stream, CUstreamCaptureStatus* status, cuuint64_t* id, CUgraph* graph,
                                const CUgraphNode** nodes, const CUgraphEdgeData** edges, size_t* count) {
  if (count) *count = 0;
  return *status = fake_capture != 0, *id = fake_capture, 0;
}
CUresult cuStreamIsCapturing(CUstream stream, CUstreamCaptureStatus* status) { return *status = fake_capture != 0, 0; }
CUresult cuStreamGetId(CUstream stream, unsigned long long* id) { return *id = (size_t)stream, 0; }
CUresult cuMemAlloc(CUdeviceptr* address, size_t size) { return *address = 0x7e0000000000, 0; }
CUresult cuStreamCreate(CUstream* stream, unsigned flags) { return *stream = (void*)5, 0; }
CUresult cuMemsetD8Async(CUdeviceptr address, unsigned char value, size_t size, CUstream stream) {
  return note("memset stream=%zu\n", (size_t)stream);
}
CUresult cuStreamSynchronize(CUstream stream) { return 0; }
CUresult cuStreamDestroy(CUstream stream) { return 0; }

// Seven GPCs of 18 SMs and one of 6.
CUresult cuOccupancyMaxActiveClusters(int* clusters, CUfunction function, const CUlaunchConfig* config) {
  unsigned size = config->attrs[0].value.clusterDim.x;
  if (config->attrs[0].id != CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION || config->sharedMemBytes <= 232448 / 2) return 1;
  return *clusters = 7 * (18 / size) + 6 / size, note("occupancy %u\n", size);
}

CUresult cuTensorMapEncodeTiled(CUtensorMap* map, CUtensorMapDataType type, cuuint32_t rank, void* data,
                                const cuuint64_t* sizes, const cuuint64_t* strides, const cuuint32_t* box,
                                const cuuint32_t* steps, CUtensorMapInterleave interleave, CUtensorMapSwizzle swizzle,
                                CUtensorMapL2promotion promotion, CUtensorMapFloatOOBfill fill) {
  *(int*)map = 1000 + sizes[rank - 1];
  note("map type=%d data=%p enums=%d,%d,%d,%d", type, data, interleave, swizzle, promotion, fill);
  for (int at = 0; at < rank; ++at) note(" %lu/%lu/%u/%u", sizes[at], at ? strides[at - 1] : 0, box[at], steps[at]);
  return note("\n");
}

CUresult cuLaunchKernelEx(const CUlaunchConfig* config, CUfunction function, void** arguments, void** extra) {
  if (config->gridDimY > 65535 || config->gridDimZ > 65535) return CUDA_ERROR_INVALID_VALUE;
  unsigned bytes = config->sharedMemBytes;
  if (bytes > 48 << 10 && bytes > ((struct Function*)function)->most_shared) return CUDA_ERROR_INVALID_VALUE;
  fake_launch_context = contexts[depth];
  unsigned cluster = 1, overlaps = 0;
  for (int at = 0; at < config->numAttrs; ++at) {
    if (config->attrs[at].id == CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION) cluster = config->attrs[at].value.clusterDim.x;
    if (config->attrs[at].id == CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION) {
      overlaps = config->attrs[at].value.programmaticStreamSerializationAllowed;
    }
  }
  note("launch %s grid=%u block=%u cluster=%u shared=%u stream=%zu", (char*)function, config->gridDimX,
       config->blockDimX, cluster, config->sharedMemBytes, (size_t)config->hStream);
  if (overlaps) note(" overlaps");
  for (int at = 0; at < fake_argument_count; ++at) note(" %x", *(unsigned*)arguments[at]);
  return note("\n");
}

CUresult cuGetProcAddress(const char* name, void** address, int version, cuuint64_t flags,
                          CUdriverProcAddressQueryResult* found) {
  char revised[100];
  *address = dlsym(RTLD_DEFAULT, name);
  for (int revision = 2; revision <= 3 && !*address; ++revision) {
    snprintf(revised, sizeof revised, "%s_v%d", name, revision);
    *address = dlsym(RTLD_DEFAULT, revised);
  }
  return 0;
}
#else
int cudaGetDeviceCount(int* count) { return *count = 2, 0; }
int cudaSetDevice(int device) { return cuCtxSetCurrent((void*)13200L + device); }
int cudaGetDevice(int* device) { return cuCtxGetDevice(device), 0; }
int cudaDeviceGetAttribute(int* value, int which, int device) { return cuDeviceGetAttribute(value, which, device); }
int cudaMalloc(void** address, size_t size) {
  return *address = mmap(NULL, size + 1, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0), 0;
}
int cudaFree(void* address) { return 0; }
#define IDLE(name) int cuda##name() { return 0; }
IDLE(EventCreate) IDLE(EventDestroy) IDLE(EventElapsedTime) IDLE(EventRecord) IDLE(EventSynchronize) IDLE(FreeHost)
IDLE(GetDeviceProperties) IDLE(GetErrorName) IDLE(GetErrorString) IDLE(GetLastError) IDLE(GraphDestroy)
IDLE(GraphExecDestroy) IDLE(GraphInstantiate) IDLE(GraphLaunch) IDLE(MallocHost) IDLE(MemGetInfo) IDLE(MemcpyAsync)
IDLE(MemcpyPeerAsync) IDLE(PeekAtLastError) IDLE(StreamBeginCapture) IDLE(StreamCreate) IDLE(StreamCreateWithFlags)
IDLE(StreamDestroy) IDLE(StreamEndCapture) IDLE(StreamSynchronize) IDLE(StreamWaitEvent)
#endif

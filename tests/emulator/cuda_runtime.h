// Enough of CUDA to run csrc/ on a CPU, in place of the real header and of ptx.cuh.
// Threads are coroutines, and blocks run one after another. This checks indexing, layouts, barriers and
// arithmetic. It says nothing about the inline PTX, memory ordering or speed: those need a GPU.
#pragma once
#define EXQ_PTX_CUH

#include <math.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#include <algorithm>
#include <functional>

#define __host__
#define __device__
#define __global__
#define __grid_constant__
#define __forceinline__ inline
#define __noinline__
#define __launch_bounds__(...)
#define __shared__ static
#define __align__(bytes) __attribute__((aligned(bytes)))
#define CUDART_VERSION 13000

using std::max;
using std::min;

struct dim3 {
  unsigned x, y, z;
  dim3(unsigned x = 1, unsigned y = 1, unsigned z = 1) : x(x), y(y), z(z) {}
};
struct alignas(8) uint2 {
  uint32_t x, y;
};
struct alignas(16) uint4 {
  uint32_t x, y, z, w;
};
struct alignas(8) float2 {
  float x, y;
};
struct alignas(16) float4 {
  float x, y, z, w;
};

extern dim3 threadIdx, blockIdx, blockDim, gridDim;

// The runtime.
enum cudaError_t { cudaSuccess, cudaErrorInvalidValue };
enum {
  cudaDevAttrMaxSharedMemoryPerBlockOptin,
  cudaFuncAttributeMaxDynamicSharedMemorySize,
  cudaFuncAttributePreferredSharedMemoryCarveout,
  cudaLaunchAttributeProgrammaticStreamSerialization,
  cudaGraphKernelNodePortProgrammatic,
  cudaGraphDependencyTypeProgrammatic,
};
using cudaStream_t = void*;
using cudaGraphNode_t = void*;
using cudaGraph_t = struct EmulatedGraph*;
using cudaGraphExec_t = cudaGraph_t;
struct cudaFuncAttributes {
  int sharedSizeBytes = 0;
};
struct cudaGraphEdgeData {
  int from_port, type;
};
struct cudaLaunchAttribute {
  int id;
  struct {
    int programmaticStreamSerializationAllowed;
  } val;
};
struct cudaLaunchConfig_t {
  dim3 gridDim, blockDim;
  int dynamicSmemBytes;
  cudaStream_t stream;
  cudaLaunchAttribute* attrs;
  int numAttrs;
};
struct cudaKernelNodeParams {
  void* func;
  dim3 gridDim, blockDim;
  int sharedMemBytes;
  void** kernelParams;
};

inline cudaError_t cudaGetDevice(int* device) { return *device = 0, cudaSuccess; }
inline cudaError_t cudaDeviceGetAttribute(int* value, int, int) { return *value = 0, cudaSuccess; }
inline cudaError_t cudaFuncGetAttributes(cudaFuncAttributes*, const void*) { return cudaSuccess; }
inline cudaError_t cudaFuncSetAttribute(const void*, int, int) { return cudaSuccess; }
inline cudaError_t cudaDriverGetVersion(int* version) {
  const char* chosen = getenv("EMULATED_DRIVER");
  return *version = chosen ? atoi(chosen) : CUDART_VERSION, cudaSuccess;
}
inline cudaError_t cudaGraphAddDependencies(cudaGraph_t, const void*, const void*, const void*, int) {
  int driver;
  return cudaDriverGetVersion(&driver), driver < 12030 ? cudaErrorInvalidValue : cudaSuccess;
}
inline cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t* out, cudaGraph_t graph, int) {
  return *out = graph, cudaSuccess;
}
inline void cudaGraphExecDestroy(cudaGraphExec_t) {}
inline const char* cudaGetErrorString(cudaError_t) { return "invalid argument"; }
cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t*, const void* kernel, void** arguments);
cudaError_t cudaGraphCreate(cudaGraph_t*, int);
cudaError_t cudaGraphAddKernelNode(cudaGraphNode_t*, cudaGraph_t, const void*, int, const cudaKernelNodeParams*);
cudaError_t cudaGraphLaunch(cudaGraphExec_t, cudaStream_t);
void cudaGraphDestroy(cudaGraph_t);

enum { cudaMemcpyHostToDevice };
inline cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, int, cudaStream_t) {
  return memcpy(to, from, bytes), cudaSuccess;
}

enum { cudaHostAllocMapped };
inline cudaError_t cudaHostAlloc(void** address, size_t bytes, int) {
  return cudaError_t(posix_memalign(address, 4096, bytes) != 0);
}
inline cudaError_t cudaFreeHost(void* address) { return free(address), cudaSuccess; }

// Intrinsics.
int __syncthreads_count(int predicate);
inline void __syncthreads() { __syncthreads_count(0); }
void __syncwarp();
inline void __threadfence() {}

// Each lane passes up to 32 bytes, and gets those of all lanes, 32 bytes apart.
const char* share_with_warp(const void* mine, int bytes);

template <class V>
V __shfl_sync(unsigned, V value, int lane) {
  memcpy(&value, share_with_warp(&value, sizeof value) + 32 * lane, sizeof value);
  return value;
}
template <class V>
V __shfl_xor_sync(unsigned mask, V value, int distance) {
  return __shfl_sync(mask, value, threadIdx.x % 32 ^ distance);
}

inline unsigned __ballot_sync(unsigned, bool mine) {
  const char* slots = share_with_warp(&mine, 1);
  unsigned lanes = 0;
  for (int lane = 0; lane < 32; ++lane) lanes |= unsigned(slots[32 * lane]) << lane;
  return lanes;
}
inline bool __any_sync(unsigned mask, bool mine) { return __ballot_sync(mask, mine); }

template <class V>
V __ldcg(const V* pointer) {
  return *pointer;
}
inline float __uint_as_float(uint32_t bits) { return __builtin_bit_cast(float, bits); }
inline uint32_t __float_as_uint(float value) { return __builtin_bit_cast(uint32_t, value); }
inline int __clz(int value) { return __builtin_clz(value); }
inline int __popc(uint32_t value) { return __builtin_popcount(value); }
inline int __ffs(uint32_t value) { return __builtin_ffs(value); }
inline int __ffsll(uint64_t value) { return __builtin_ffsll(value); }
inline float __fdividef(float a, float b) { return a / b; }
#define __expf expf
inline float rsqrtf(float value) { return 1 / sqrtf(value); }
inline int atomicAdd(int* at, int value) { return (*at += value) - value; }
inline unsigned atomicInc(unsigned* at, unsigned last) {
  const unsigned old = *at;
  *at = old >= last ? 0 : old + 1;
  return old;
}
inline uint32_t __dp4a(uint32_t a, uint32_t b, uint32_t sum) {
  for (int shift = 0; shift < 32; shift += 8) sum += (a >> shift & 255) * (b >> shift & 255);
  return sum;
}
inline uint32_t __byte_perm(uint32_t low, uint32_t high, uint32_t selector) {
  uint32_t out = 0;
  for (int i = 0; i < 4; ++i)
    out |= uint32_t((uint64_t(high) << 32 | low) >> 8 * (selector >> 4 * i & 7) & 255) << 8 * i;
  return out;
}

// ptx.cuh.
namespace exq {

constexpr int kArchitecture = 90;

// A launch sees only untyped pointers, so the kernel's type leaves a way to copy exactly its argument.
using BindArgument = std::function<std::function<void()>(const void*)>;
const void* remember_kernel(const void* kernel, BindArgument bind);

template <class Arguments>
const void* entry_point(void (*kernel)(Arguments)) {
  return remember_kernel(reinterpret_cast<const void*>(kernel), [kernel](const void* from) {
    return [kernel, arguments = *static_cast<const Arguments*>(from)] { kernel(arguments); };
  });
}

char* dynamic_shared();
void copy_async(void* to, const void* from, bool present = true);
void commit_copies();
void wait_for_copies(int pending);
void emulate_mma(float2 (*widen)(uint32_t), float (&sum)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1);
template <bool Transposed>
void load_matrices(uint32_t (&out)[4], const void* row) {
  const uint4 mine = *static_cast<const uint4*>(row);
  const auto rows = reinterpret_cast<const uint16_t (*)[16]>(share_with_warp(&mine, sizeof mine));
  const int q = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
  for (int m = 0; m < 4; ++m) {
    auto at = [&](int i) -> uint32_t { return Transposed ? rows[8 * m + i][q] : rows[8 * m + q][i]; };
    out[m] = at(2 * t) | at(2 * t + 1) << 16;
  }
}
inline uint32_t twice(uint32_t pair, bool second) { return (second ? pair >> 16 : pair & 0xffff) * 0x10001; }
inline void let_next_kernel_start() {}
inline void wait_for_previous_kernel() {}
inline void read_once(uint32_t (&words)[4], const void* from) {
  const uint4 read = *static_cast<const uint4*>(from);
  memcpy(words, &read, 16);
}
inline void read_once(uint2& words, const void* from) { words = *static_cast<const uint2*>(from); }
inline float read_early(const float* from) { return *from; }
inline void prefetch_to_l2(const void*) {}
inline void prefetch_and_pause(const void* first, int bytes, int) {
  for (int at : {0, bytes - 16}) static_cast<const volatile uint4*>(first)[at / 16].x;
}

template <bool Brain>
struct Half {
  uint16_t bits;

  static float read(uint16_t bits) {
    return Brain ? __uint_as_float(uint32_t(bits) << 16) : float(__builtin_bit_cast(_Float16, bits));
  }
  static uint32_t write(float value) {
    if (!Brain) return __builtin_bit_cast(uint16_t, _Float16(value));
    const uint32_t bits = __float_as_uint(value);
    return value != value ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  }
  static float2 widen(uint32_t pair) { return {read(pair), read(pair >> 16)}; }
  static uint32_t narrow(float first, float second) { return write(first) | write(second) << 16; }
  static uint32_t fma(uint32_t a, uint32_t b, uint32_t c) {
    return narrow(read(a) * read(b) + read(c), read(a >> 16) * read(b >> 16) + read(c >> 16));
  }
  static void mma(float (&sum)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
    emulate_mma(widen, sum, a, b0, b1);
  }
};
using F16 = Half<false>;
using BF16 = Half<true>;

}  // namespace exq

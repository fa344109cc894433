// Wrappers for the instructions that only sm_90a has: transaction barriers, bulk copies (TMA) and wgmma. tests/emulator
// defines this file's guard and supplies CPU versions instead.
#ifndef EXQ_HOPPER_CUH
#define EXQ_HOPPER_CUH

#include <cuda.h>

#include <type_traits>

#include "common/ptx.cuh"

namespace exq {

// Returns dynamic shared memory, aligned as swizzled TMA tiles need. The shuffle keeps the compiler from computing the
// address again at each use.
__device__ inline char* swizzle_aligned_shared() {
  extern __shared__ __align__(1024) char aligned_shared[];
  return static_cast<char*>(__cvta_shared_to_generic(__shfl_sync(~0u, shared_address(aligned_shared), 0)));
}

// An mbarrier in shared memory. A phase ends when all threads have arrived and the bytes they announced have landed.
class Barrier {
 public:
  // A __syncthreads() must follow.
  __device__ void reset(int arrivals) {
    asm volatile(
        "mbarrier.init.shared::cta.b64 [%0], %1; fence.mbarrier_init.release.cluster;" ::"r"(shared_address(this)),
        "r"(arrivals)
        : "memory");
  }
  __device__ void arrive() {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(this)) : "memory");
  }
  __device__ void arrive_and_announce(int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(this)), "r"(bytes)
                 : "memory");
  }
  // The phase before the first counts as ended.
  __device__ void wait(int phase_parity) {
    asm volatile(
        "{.reg .pred done; again: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1; @!done bra again;}" ::"r"(
            shared_address(this)),
        "r"(phase_parity)
        : "memory");
  }

 private:
  uint64_t state_;
};

// Starts a copy to shared memory. `bytes` is a multiple of 16.
__device__ inline void copy_bytes(void* to, const void* from, int bytes, Barrier& barrier) {
  asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::"r"(
                   shared_address(to)),
               "l"(from), "r"(bytes), "r"(shared_address(&barrier))
               : "memory");
}

// A TMA tile is 64 columns of some rows of a 16-bit matrix, with zeros past its edges. In shared memory a row takes 128
// bytes, and its 16-byte pieces are swizzled.
constexpr int kTmaColumns = 64;
using TmaMatrix = CUtensorMap;

inline cudaError_t describe_tma_tiles(TmaMatrix& matrix, const void* first, int64_t rows, int columns, int64_t stride,
                                      int tma_rows) {
  static const auto encode = [] {
    void* function = nullptr;
#if CUDART_VERSION >= 12050
    cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function, 12000, cudaEnableDefault);
#else
    cudaGetDriverEntryPoint("cuTensorMapEncodeTiled", &function, cudaEnableDefault);
#endif
    return reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(function);
  }();
  if (!encode) return cudaErrorInsufficientDriver;
  int device;
  if (cudaError_t error = cudaGetDevice(&device)) return error;
  if (cudaError_t error = cudaSetDevice(device)) return error;  // A new thread lacks the driver's context.
  const cuuint64_t sizes[] = {cuuint64_t(columns), cuuint64_t(rows)}, row_bytes = 2 * stride;
  const cuuint32_t tma_tile[] = {kTmaColumns, cuuint32_t(tma_rows)}, steps[] = {1, 1};
  return cudaError_t(encode(&matrix, CU_TENSOR_MAP_DATA_TYPE_UINT16, 2, const_cast<void*>(first), sizes, &row_bytes,
                            tma_tile, steps, CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
                            CU_TENSOR_MAP_L2_PROMOTION_L2_256B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE));
}

__device__ inline void prefetch_description(const TmaMatrix& matrix) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&matrix) : "memory");
}

__device__ inline void copy_tma_tile(void* to, const TmaMatrix& matrix, int row, int column, Barrier& barrier) {
  asm volatile(
      "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%2, %3}], [%4];" ::"r"(
          shared_address(to)),
      "l"(&matrix), "r"(column), "r"(row), "r"(shared_address(&barrier))
      : "memory");
}

// A warpgroup is four warps that run wgmma together.
constexpr int kWarpgroupThreads = 128;

__device__ inline void meet_warpgroup(int warpgroup) {
  asm volatile("bar.sync %0, %1;" ::"r"(warpgroup + 1), "n"(kWarpgroupThreads) : "memory");
}

// A whole warpgroup calls these two. Registers that one warpgroup gives up, the others may take.
template <int Count>
__device__ void keep_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(Count));
}

template <int Count>
__device__ void take_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(Count));
}

// Returns (word & mask) | bits in one instruction. The compiler takes two if both are constants.
__device__ inline uint32_t mask_and_set(uint32_t word, uint32_t mask, uint32_t bits) {
  asm("lop3.b32 %0, %0, %1, %2, 0xea;" : "+r"(word) : "r"(mask), "r"(bits));
  return word;
}

// This is __byte_perm without the mask that it applies to a selector that is not constant.
__device__ inline uint32_t permute_bytes(uint32_t low, uint32_t high, uint32_t selector) {
  asm("prmt.b32 %0, %0, %1, %2;" : "+r"(low) : "r"(high), "r"(selector));
  return low;
}

// This is exp2f without the instructions that keep subnormal results.
__device__ inline float quick_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// Keeps the compiler from moving a register's reads and writes across the wgmma calls below.
__device__ inline void pin(uint32_t& value) { asm volatile("" : "+r"(value)::"memory"); }
__device__ inline void pin(float& value) { asm volatile("" : "+f"(value)::"memory"); }

// wgmma products run asynchronously, in batches, and own their registers until they have been waited for.
__device__ inline void begin_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
__device__ inline void commit_products() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int Pending>
__device__ void wait_for_products() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(Pending) : "memory");
}

// This part of a descriptor selects the 128-byte swizzle, with 1024 bytes from one group of 8 rows to the next.
constexpr uint64_t kSwizzledTile = uint64_t(1) << 62 | uint64_t(1024 / 16) << 32;

// Sixteen columns of a TMA tile.
class TmaColumns {
 public:
  __device__ explicit TmaColumns(const void* tma_tile) : address_(shared_address(tma_tile) / 16) {}
  __device__ TmaColumns operator+(int bytes) const {
    TmaColumns moved = *this;
    moved.address_ += bytes / 16;
    return moved;
  }
  __device__ uint64_t descriptor() const { return kSwizzledTile | address_; }

 private:
  uint32_t address_;
};

// Sixteen rows of TMA tiles that lie side by side in the matrix, and `tma_bytes` apart in shared memory.
class TmaRows {
 public:
  __device__ TmaRows(const void* tma_tile, int tma_bytes)
      : word_(shared_address(tma_tile) / 16 | tma_bytes / 16 << 16) {}
  __device__ TmaRows operator+(int bytes) const {
    TmaRows moved = *this;
    moved.word_ += bytes / 16;
    return moved;
  }
  __device__ uint64_t descriptor() const { return kSwizzledTile | word_; }

 private:
  uint32_t word_;
};

#define EXQ_SUMS_8(use, i)                                                                                           \
  use(sum[i]), use(sum[i + 1]), use(sum[i + 2]), use(sum[i + 3]), use(sum[i + 4]), use(sum[i + 5]), use(sum[i + 6]), \
      use(sum[i + 7])
#define EXQ_SUMS_16(use, i) EXQ_SUMS_8(use, i), EXQ_SUMS_8(use, i + 8)
#define EXQ_SUMS_32(use, i) EXQ_SUMS_16(use, i), EXQ_SUMS_16(use, i + 16)
#define EXQ_SUMS_48(use, i) EXQ_SUMS_32(use, i), EXQ_SUMS_16(use, i + 32)
#define EXQ_SUMS_64(use, i) EXQ_SUMS_32(use, i), EXQ_SUMS_32(use, i + 32)
#define EXQ_NAMES_8 "%0, %1, %2, %3, %4, %5, %6, %7"
#define EXQ_NAMES_16 EXQ_NAMES_8 ", %8, %9, %10, %11, %12, %13, %14, %15"
#define EXQ_NAMES_32 EXQ_NAMES_16 ", %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define EXQ_NAMES_48 EXQ_NAMES_32 ", %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47"
#define EXQ_NAMES_64 EXQ_NAMES_48 ", %48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define EXQ_WGMMA_OF(type, rows, sums, use, operands, ...)                                                             \
  asm volatile("wgmma.mma_async.sync.aligned.m64n" #rows "k16.f32." type "." type " {" EXQ_NAMES_##sums "}, " operands \
               : EXQ_SUMS_##sums(use, 0)                                                                               \
               : __VA_ARGS__)
#define EXQ_WGMMA(rows, sums, ...)                                                                    \
  if constexpr (Sums == sums && std::is_same_v<T, F16>) EXQ_WGMMA_OF("f16", rows, sums, __VA_ARGS__); \
  if constexpr (Sums == sums && std::is_same_v<T, BF16>) EXQ_WGMMA_OF("bf16", rows, sums, __VA_ARGS__)
#define EXQ_FROM_REGISTERS \
  "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b.descriptor()), "n"(int(std::is_same_v<Operand, TmaRows>))

// A whole warpgroup calls this. Each warp gets T::mma of its own `a`, 4 sums each: with every 8 rows of `TmaColumns`,
// or with every 8 columns of `TmaRows`.
template <class T, int Sums, class Operand>
__device__ void add_product(float (&sum)[Sums], const uint32_t (&a)[4], Operand b) {
  EXQ_WGMMA(32, 16, "+f", "{%16, %17, %18, %19}, %20, 1, 1, 1, %21;", EXQ_FROM_REGISTERS);
  EXQ_WGMMA(64, 32, "+f", "{%32, %33, %34, %35}, %36, 1, 1, 1, %37;", EXQ_FROM_REGISTERS);
  EXQ_WGMMA(96, 48, "+f", "{%48, %49, %50, %51}, %52, 1, 1, 1, %53;", EXQ_FROM_REGISTERS);
  EXQ_WGMMA(128, 64, "+f", "{%64, %65, %66, %67}, %68, 1, 1, 1, %69;", EXQ_FROM_REGISTERS);
}

// Here `a` is 64 rows in shared memory, 16 for each warp. A first product replaces the sums.
template <class T, int Sums>
__device__ void add_product(float (&sum)[Sums], TmaColumns a, TmaColumns b, bool is_first) {
  if (is_first) {
    EXQ_WGMMA(64, 32, "=f", "%32, %33, 0, 1, 1, 0, 0;", "l"(a.descriptor()), "l"(b.descriptor()));
    EXQ_WGMMA(128, 64, "=f", "%64, %65, 0, 1, 1, 0, 0;", "l"(a.descriptor()), "l"(b.descriptor()));
  } else {
    EXQ_WGMMA(64, 32, "+f", "%32, %33, 1, 1, 1, 0, 0;", "l"(a.descriptor()), "l"(b.descriptor()));
    EXQ_WGMMA(128, 64, "+f", "%64, %65, 1, 1, 1, 0, 0;", "l"(a.descriptor()), "l"(b.descriptor()));
  }
}

}  // namespace exq

#endif

// Emulates wgmma. A product reads shared memory only when it is waited for, and its sums are NaNs until no product owns
// them. It copies A at once, because the variable may be gone by then, whereas a GPU's compiler keeps the registers.
#include <immintrin.h>

#include <memory>

#include "block.h"
#include "hopper.h"

namespace emulator {
namespace {

constexpr uint32_t kSpoilt = ~0u;

// A warp's 16 outputs for each row of the TMA tile, while products own them.
struct Sums {
  explicit Sums(int rows) : rows(rows) {}

  void take(int lane, float* registers) {
    of_lane[lane] = registers;
    for (int i = 0; i < rows / 2; ++i) value(lane, i) = registers[i], registers[i] = __uint_as_float(kSpoilt);
  }

  void give_back() {
    for (int lane = 0; lane < 32; ++lane) {
      for (int i = 0; i < rows / 2; ++i) {
        if (__float_as_uint(of_lane[lane][i]) != kSpoilt) fail("sums were written while a product owned them");
        of_lane[lane][i] = value(lane, i);
      }
    }
  }

  float& value(int lane, int i) { return values[i / 4 * 8 + 2 * (lane % 4) + i % 2][lane / 4 + 8 * (i / 2 % 2)]; }

  const int rows;
  float* of_lane[32] = {};
  alignas(32) float values[256][16];
};

struct Product {
  bool brain;
  int tma_offset, tma_bytes, batch;
  std::shared_ptr<Sums> sums;
  uint16_t a[16][16];  // [column][output]
};

struct WarpProducts {
  struct {
    int started, batches;
    bool fenced;
  } lanes[32];
  int finished;
  uint64_t history;  // a hash of what must be the same in four warps
  std::vector<Product> running;
};

WarpProducts of_warp[kMostThreads / 32];

WarpProducts& my_products() { return of_warp[threadIdx.x / 32]; }
auto& my_lane() { return my_products().lanes[threadIdx.x % 32]; }

__m256 widen_eight(bool brain, const void* from) {
  const __m128i halves = _mm_loadu_si128(static_cast<const __m128i*>(from));
  return brain ? _mm256_castsi256_ps(_mm256_slli_epi32(_mm256_cvtepu16_epi32(halves), 16)) : _mm256_cvtph_ps(halves);
}

// Returns the 8 values from `k` on that the product multiplies for one row of its sums.
__m256 read_operand(const Product& product, int row, int k) {
  if (!product.tma_bytes)
    return widen_eight(product.brain, block.shared + swizzled(product.tma_offset + 128 * row + 2 * k));
  const int column = product.tma_offset + row / 64 * product.tma_bytes + 2 * (row % 64);
  uint16_t values[8];
  for (int i = 0; i < 8; ++i) memcpy(&values[i], block.shared + swizzled(column + 128 * (k + i)), 2);
  return widen_eight(product.brain, values);
}

void multiply(const Product& product) {
  constexpr int kRowsAtOnce = 4;
  __m256 a[16][2];
  for (int i = 0; i < 32; ++i) a[i / 2][i % 2] = widen_eight(product.brain, &product.a[i / 2][i % 2 * 8]);
  for (int first = 0; first < product.sums->rows; first += kRowsAtOnce) {
    alignas(32) float b[kRowsAtOnce][16];
    for (int i = 0; i < 2 * kRowsAtOnce; ++i)
      _mm256_store_ps(&b[i / 2][i % 2 * 8], read_operand(product, first + i / 2, i % 2 * 8));
    __m256 added[2 * kRowsAtOnce] = {};
#pragma GCC unroll 1
    for (int k = 0; k < 16; ++k)
      for (int i = 0; i < 2 * kRowsAtOnce; ++i) added[i] += a[k][i % 2] * b[i / 2][k];
    __m256* const sums = reinterpret_cast<__m256*>(product.sums->values[first]);
    for (int i = 0; i < 2 * kRowsAtOnce; ++i) sums[i] += added[i];
  }
}

}  // namespace

void read_fragment(uint32_t (&a)[4], int tma_offset) {
  const int lane = threadIdx.x % 32, row = threadIdx.x / 32 % 4 * 16 + lane / 4;
  for (int r = 0; r < 4; ++r)
    memcpy(&a[r], block.shared + swizzled(tma_offset + 128 * (row + r % 2 * 8) + r / 2 * 16 + lane % 4 * 4), 4);
}

// The first lane to come describes the product, and each adds its registers.
void start_product(bool brain, float* sums, int rows, const uint32_t (&a)[4], int tma_offset, int tma_bytes) {
  WarpProducts& warp = my_products();
  const int lane = threadIdx.x % 32, index = my_lane().started++ - warp.finished;
  if (!my_lane().fenced) fail("a batch of products began without a fence");
  if (index == int(warp.running.size())) {
    // With no base offset in the descriptor, the columns must start in the first row of the swizzle's pattern.
    if (tma_offset % 32 || tma_offset % 1024 >= 128) fail("misaligned descriptor");
    shared_offset(block.shared + tma_offset / 128 * 128, tma_bytes ? (rows - 1) / 64 * tma_bytes + 2048 : 128 * rows,
                  1024);
    const auto owner = std::find_if(warp.running.begin(), warp.running.end(),
                                    [&](const Product& other) { return other.sums->of_lane[lane] == sums; });
    warp.running.push_back({brain, tma_offset, tma_bytes, my_lane().batches,
                            owner == warp.running.end() ? std::make_shared<Sums>(rows) : owner->sums});
    warp.history = (warp.history + tma_offset) * 1000003 + rows;
  }

  Product& product = warp.running[index];
  if (!product.sums->of_lane[lane]) product.sums->take(lane, sums);
  if (product.tma_offset != tma_offset || product.sums->of_lane[lane] != sums || product.sums->rows != rows)
    fail("the lanes of a warp started different products");
  for (int r = 0; r < 4; ++r) {
    const int column = 2 * (lane % 4) + 8 * (r / 2), output = lane / 4 + 8 * (r % 2);
    product.a[column][output] = a[r], product.a[column + 1][output] = a[r] >> 16;
  }
}

// The first lane to pass the wait does the whole warp's work.
void finish_products(int pending) {
  __syncwarp();
  WarpProducts& warp = my_products();
  auto product = warp.running.begin();
  for (; product != warp.running.end() && product->batch < my_lane().batches - pending; ++product) {
    for (const auto& lane : warp.lanes) {
      if (lane.started <= warp.finished) fail("a lane left out a product");
    }
    multiply(*product), ++warp.finished;
    if (product->sums.use_count() == 1) product->sums->give_back();
    product->sums.reset();
  }
  warp.running.erase(warp.running.begin(), product);
}

void end_products() {
  const unsigned count = blockDim.x / 32;
  for (unsigned i = 0; i < count; ++i) {
    if (!of_warp[i].running.empty()) fail("a block ended with products running");
    if (of_warp[i].history != of_warp[i ^ 1].history || of_warp[i].history != of_warp[i ^ 2].history)
      fail("a product needs the same call from four warps");
  }
  std::fill_n(of_warp, count, WarpProducts{});
}

}  // namespace emulator

void exq::begin_products() { emulator::my_lane().fenced = true; }
void exq::commit_products() { emulator::my_lane().fenced = false, ++emulator::my_lane().batches; }

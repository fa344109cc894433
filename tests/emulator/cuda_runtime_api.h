// What a kernel needs to work with a thread of the host, which is a real thread here too.
#pragma once

#include <atomic>
#include <thread>

constexpr cudaError_t cudaErrorMemoryAllocation = cudaErrorInvalidValue;
inline cudaError_t cudaDeviceSynchronize() { return cudaSuccess; }
inline void __threadfence_system() { std::atomic_thread_fence(std::memory_order_seq_cst); }
inline void __nanosleep(unsigned) { std::this_thread::yield(); }

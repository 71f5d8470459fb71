#ifdef __x86_64__
#include <immintrin.h>

#ifdef __clang__
#pragma clang attribute push(__attribute__((target("avx512f,avx512dq,fma"))), apply_to = function)
#else
#pragma GCC target("avx512f,avx512dq,fma")
#endif

#define PASSES avx512_passes
#define LANES 16
#define TILE_ROWS 8
#define MINIMUM _mm512_min_ps
#define MAXIMUM _mm512_max_ps
#define FIRST(count) ((__mmask16)((1u << (count)) - 1))
#define LOAD_FIRST(from, count) _mm512_maskz_loadu_ps(FIRST(count), from)
#define STORE_FIRST(to, count, value) _mm512_mask_storeu_ps(to, FIRST(count), value)
#if __GNUC__ >= 11 && !defined(__clang__)
// Only on AMD's processors has it been seen to beat two multiply-adds of floats.
#define HAS_PAIRS (__builtin_cpu_supports("avx512bf16") && __builtin_cpu_is("amd"))
#define ADD_PAIRED_PRODUCTS(sums, a, b) __asm__("vdpbf16ps %2, %1, %0" : "+v"(sums) : "v"(a), "v"(b))
#endif
#include "passes.h"

#ifdef __clang__
#pragma clang attribute pop
#endif
#endif

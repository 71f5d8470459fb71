// Multiply-adds that wait for nothing: no memory, and enough sums to fill the pipelines.
#define SUMS 12

// Returns the flops that it has done.
#define PEAK(name, lanes, features)                                        \
  __attribute__((target(features))) double name(long rounds) {             \
    typedef float Vector __attribute__((vector_size(4 * lanes)));          \
    Vector sums[SUMS], factor = {0};                                       \
    for (int lane = 0; lane < lanes; lane++) factor[lane] = 1e-3f * lane;  \
    _Pragma("GCC unroll 12") for (int i = 0; i < SUMS; i++) sums[i] = factor + (float)i; \
    for (long round = 0; round < rounds; round++) {                        \
      _Pragma("GCC unroll 12") for (int i = 0; i < SUMS; i++) {            \
        __asm__ volatile("vfmadd231ps %1, %1, %0" : "+v"(sums[i]) : "v"(factor)); \
      }                                                                    \
    }                                                                      \
    return 2.0 * lanes * SUMS * rounds;                                    \
  }

PEAK(avx2, 8, "avx2,fma")
PEAK(avx512, 16, "avx512f,fma")

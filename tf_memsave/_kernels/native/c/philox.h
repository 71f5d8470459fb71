// The numbers of `tf.random.stateless_uniform`, from Philox-4x32-10 (Salmon et al. 2011, "Parallel
// Random Numbers: As Easy as 1, 2, 3"). Each lane has a counter of its own.
#pragma once
#include <string.h>

#include "vectors.h"

typedef uint64_t Wide __attribute__((vector_size(4 * LANES)));

typedef struct {
  Bits a, b, c, d;
} Words;

typedef struct {
  uint32_t key[2], stream[2];
} Generator;

INLINE Bits each(uint32_t word) { return word + (Bits){0}; }

INLINE Bits high_product(Bits x, uint64_t factor) {
  Wide even = ((Wide)x & UINT32_MAX) * factor, odd = ((Wide)x >> 32) * factor;
  return (Bits)(even >> 32 | odd >> 32 << 32);
}

INLINE Words philox(Words w, uint32_t left, uint32_t right) {
  const uint32_t first = 0xD2511F53, second = 0xCD9E8D57;
  for (int round = 0; round < 10; round++, left += 0x9E3779B9, right += 0xBB67AE85) {
    w = (Words){high_product(w.c, second) ^ w.b ^ left, w.c * second,
                high_product(w.a, first) ^ w.d ^ right, w.a * first};
  }
  return w;
}

// `seed` has the bits of two int32. TensorFlow widens them, and scrambles them under a fixed key.
static Generator generator_of(const float *seed) {
  int32_t s[2];
  memcpy(s, seed, sizeof s);
  Words w = {each(s[0]), each(-(s[0] < 0)), each(s[1]), each(-(s[1] < 0))};
  w = philox(w, 0x3ec8f720, 0x02461e29);
  return (Generator){{w.a[0], w.b[0]}, {w.c[0], w.d[0]}};
}

// The `count` numbers from number `first` on. Each counter gives four in a row.
static void draw_uniform(float *to, const Generator *g, Index first, Index count) {
  Bits lanes;
  for (int i = 0; i < LANES; i++) lanes[i] = i;
  for (Index taken; count > 0; to += taken, first += taken, count -= taken) {
    Bits low = lanes + (uint32_t)(first / 4), high = (uint32_t)(first / 4 >> 32) - (Bits)(low < lanes);
    Words w = philox((Words){low, high, each(g->stream[0]), each(g->stream[1])}, g->key[0], g->key[1]);
    Bits ac[] = {SHUFFLE(w.a, w.c, LOW_HALVES), SHUFFLE(w.a, w.c, HIGH_HALVES)};
    Bits bd[] = {SHUFFLE(w.b, w.d, LOW_HALVES), SHUFFLE(w.b, w.d, HIGH_HALVES)};
    float numbers[4 * LANES];
    for (int i = 0; i < 4; i++) {
      Bits words = i % 2 ? SHUFFLE(ac[i / 2], bd[i / 2], HIGH_HALVES)
                         : SHUFFLE(ac[i / 2], bd[i / 2], LOW_HALVES);
      store(numbers + i * LANES, LANES, (Vector)((words & 0x7fffff) | 127 << 23) - 1);
    }
    taken = least(4 * LANES - first % 4, count);
    memcpy(to, numbers + first % 4, taken * sizeof *to);
  }
}

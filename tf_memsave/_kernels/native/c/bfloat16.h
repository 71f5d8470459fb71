// A layer in bfloat16 keeps floats, and rounds them to the values that bfloat16 has.
//
// Some processors multiply two such values for the price of one float. For them, the operands of a
// product are narrowed to pairs: two neighbours along the depth, in the room of one float.
#pragma once
#include <string.h>

#include "vectors.h"

// To the nearest, and a tie to the even one.
INLINE Vector rounded(Vector x) {
  Bits bits = (Bits)x;
  return WHERE(x != x, all(__builtin_nanf("")), (bits + 0x7fff + (bits >> 16 & 1)) & 0xffff0000);
}

INLINE Vector in_dtype(const Layer *l, Vector x) { return l->is_bfloat16 ? rounded(x) : x; }

#ifndef ADD_PAIRED_PRODUCTS
#define HAS_PAIRS false
#define ADD_PAIRED_PRODUCTS(sums, a, b) __builtin_unreachable()
#endif

static bool takes_pairs(const Layer *l) { return l->is_bfloat16 && HAS_PAIRS; }

// A vector of a row, as half a vector of pairs.
INLINE void store_pairs(float *to, Vector x) {
  typedef uint16_t Halves __attribute__((vector_size(2 * LANES)));
  Halves halves = __builtin_convertvector((Bits)rounded(x) >> 16, Halves);
  memcpy(to, &halves, sizeof halves);
}

// Rounds `depth` rows of `width`, in place. In pairs, they then take up the first half.
static void narrow_rows(float *rows, Index depth, Index width, bool in_pairs) {
  for (Index k = 0; k < depth; k += 1 + in_pairs) {
    for (Index j = 0; j < width; j += LANES) {
      Bits x = (Bits)rounded(load(rows + k * width + j, LANES));
      if (in_pairs) x >>= 16;
      if (in_pairs && k + 1 < depth) x |= (Bits)rounded(load(rows + (k + 1) * width + j, LANES));
      store(rows + (k >> in_pairs) * width + j, LANES, (Vector)x);
    }
  }
}

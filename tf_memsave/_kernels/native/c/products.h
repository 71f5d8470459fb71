// Matrix products, after Goto and van de Geijn: a tile of the result stays in registers while a
// panel of the right operand streams past.
//
// The order in which an element's terms are added follows from the shapes alone, never from the
// tile or the thread that it falls to. So any number of threads gives the same bits.
#pragma once
#include <stddef.h>

#include "bfloat16.h"

enum {
  PANEL = 2 * LANES,  // Columns.
  BLOCK_ROWS = 64,    // Of the result, for one pass over the panels.
  BLOCK_DEPTH = 256,
  LINE = 16,  // The floats in a cache line.
  // A weight's gradient sums over rows, and both its operands should fit the first cache.
  GRADIENT_DEPTH = 128,
};

// Some rows of the left operand and of the result, which may lie anywhere, and one panel.
typedef struct {
  const float *left[BLOCK_ROWS], *right;
  float *result[BLOCK_ROWS];
  Index depth, first_column, columns;
  Index left_step, right_step;  // Strides along the depth.
  bool adds, is_paired;
} Strip;

INLINE void multiply_tile(const Strip *strip, int first_row, int rows, int vectors, bool is_paired) {
  const Index left_step = strip->left_step, right_step = strip->right_step;
  const Index column = strip->first_column, columns = strip->columns;
  const Index end = strip->depth * left_step;
  const float *left[TILE_ROWS], *right = strip->right;
  float *const *result = strip->result + first_row;
  Vector sums[TILE_ROWS][2];
#pragma GCC unroll 8
  for (int r = 0; r < rows; r++) {
    left[r] = strip->left[first_row + r];
    sums[r][0] = sums[r][1] = all(0);
    __builtin_prefetch(result[r] + column, 1);
    __builtin_prefetch(result[r] + column + columns - 1, 1);
  }
#pragma GCC unroll 2
  for (Index k = 0; k != end; k += left_step, right += right_step) {
    Vector low = load(right, LANES), high = vectors > 1 ? load(right + LANES, LANES) : low;
#pragma GCC unroll 8
    for (int r = 0; r < rows; r++) {
      if (is_paired) {
        ADD_PAIRED_PRODUCTS(sums[r][0], all(left[r][k]), low);
        if (vectors > 1) ADD_PAIRED_PRODUCTS(sums[r][1], all(left[r][k]), high);
      } else {
        sums[r][0] += left[r][k] * low;
        if (vectors > 1) sums[r][1] += left[r][k] * high;
      }
    }
  }
  const bool adds = strip->adds;
#pragma GCC unroll 8
  for (int r = 0; r < rows; r++) {
    float *to = result[r] + column;
#pragma GCC unroll 2
    for (int v = 0; v < vectors; v++, to += LANES) {
      Index count = v + 1 < vectors ? LANES : columns - v * LANES;
      store(to, count, adds ? load(to, count) + sums[r][v] : sums[r][v]);
    }
  }
}

// `rows` rows of one panel, in tiles of nearly equal height.
INLINE void multiply_tiles(const Strip *strip, int rows, bool is_paired) {
  for (int first = 0, tiles = (rows + TILE_ROWS - 1) / TILE_ROWS; tiles > 0; tiles--) {
    int height = rows - first == tiles * TILE_ROWS ? TILE_ROWS : (rows - first) / tiles;
#define TILE_OF(n)                                                            \
  case n:                                                                     \
    if (strip->columns > LANES) multiply_tile(strip, first, n, 2, is_paired); \
    else multiply_tile(strip, first, n, 1, is_paired);                        \
    break;
    switch (height) {
      TILE_OF(1) TILE_OF(2) TILE_OF(3) TILE_OF(4) TILE_OF(5) TILE_OF(6)
#if TILE_ROWS == 8
      TILE_OF(7) TILE_OF(8)
#endif
    }
    first += height;
  }
}

static void multiply_strip(const Strip *strip, int rows) {
  if (strip->is_paired && HAS_PAIRS) multiply_tiles(strip, rows, true);
  else multiply_tiles(strip, rows, false);
}

// The address may lie beyond the matrix.
INLINE void fetch_ahead(const float *matrix, Index offset) {
  __builtin_prefetch((void *)((uintptr_t)matrix + offset * sizeof *matrix));
}

// One panel, [depth, PANEL], from `columns` columns of a matrix. The others are zeros.
static void pack_panel(float *panel, const float *matrix, Index stride, Index depth, Index columns) {
  for (Index k = 0; k < depth; k++, panel += PANEL, matrix += stride) {
    for (int i = 0; i < PANEL; i += LINE) fetch_ahead(matrix, 16 * stride + i);
    store(panel, LANES, load(matrix, columns));
    store(panel + LANES, LANES, columns > LANES ? load(matrix + LANES, columns - LANES) : all(0));
  }
}

// The same from `columns` rows of a matrix.
static void pack_transposed_panel(float *panel, const float *matrix, Index stride, Index depth,
                                  Index columns) {
  for (Index k = 0; k < depth; k += LANES) {
    for (Index first = 0; first < PANEL; first += LANES) {
      Vector square[LANES], mixed[LANES];
#pragma GCC unroll 16
      for (int i = 0; i < LANES; i++) {
        square[i] = first + i < columns ? load(matrix + (first + i) * stride + k, depth - k) : all(0);
        fetch_ahead(matrix, (first + i) * stride + k + 4 * LINE);
      }
      // Interleaving the two halves, log2(LANES) times over, transposes a square.
#pragma GCC unroll 4
      for (int round = 1; round < LANES; round *= 2) {
#pragma GCC unroll 8
        for (int i = 0; i < LANES / 2; i++) {
          mixed[2 * i] = SHUFFLE(square[i], square[i + LANES / 2], LOW_HALVES);
          mixed[2 * i + 1] = SHUFFLE(square[i], square[i + LANES / 2], HIGH_HALVES);
        }
#pragma GCC unroll 16
        for (int i = 0; i < LANES; i++) square[i] = mixed[i];
      }
#pragma GCC unroll 16
      for (int i = 0; i < LANES; i++) {
        if (k + i < depth) store(panel + (k + i) * PANEL + first, LANES, square[i]);
      }
    }
  }
}

// A matrix with a row for each step of each member of the batch. Rows may repeat: a state or a
// dropout mask is the same at every step.
typedef struct {
  const float *data;
  Index per_step, per_member, per_rank;
} Table;

typedef struct {
  Index step, member, rank;
} Row;

static Table by_step(const Layer *l, const float *data, Index width) {
  return (Table){data, l->batch * width, width, 0};
}
static Table by_member(const float *data, Index width) { return (Table){data, 0, width, 0}; }
static Table by_rank(const float *data, Index width) { return (Table){data, 0, 0, width}; }

INLINE const float *row_of(Table table, Row row) {
  return table.data + row.step * table.per_step + row.member * table.per_member +
         row.rank * table.per_rank;
}

// The rows and columns that one task computes. Its first column starts a panel.
typedef struct {
  Index first_step, end_step, first_member, end_member, first_column, end_column;
} Block;

// Lists up to `limit` rows of `block` that are not skipped, from `at` on, and moves `at` past them.
INLINE int next_rows(const Layer *l, Block block, Row *at, Row *rows, int limit) {
  int count = 0;
  for (; at->step < block.end_step; at->step++, at->member = block.first_member) {
    for (; at->member < block.end_member; at->member++) {
      Index row = at->step * l->batch + at->member;
      if (is_skipped(l, row)) continue;
      if (count == limit) return count;
      rows[count++] = (Row){at->step, at->member, rank_of(l, row)};
    }
  }
  return count;
}

// result (+)= ((left * left_mask) @ right) * result_mask. A mask may have no data.
typedef struct {
  Table left, left_mask, result, result_mask;
  const float *packed_right;
  Index depth;
  bool adds;
} Product;

// `strip` writes to rows of its own, and the result is taken from there.
static void multiply_strip_through_mask(const Product *p, const Strip *strip, const Row *rows,
                                        int count, Index column, bool adds) {
  multiply_strip(strip, count);
  for (int r = 0; r < count; r++) {
    float *result = (float *)row_of(p->result, rows[r]) + column;
    const float *mask = row_of(p->result_mask, rows[r]) + column;
    for (Index j = 0; j < strip->columns; j += LANES) {
      Index left = strip->columns - j;
      Vector value = load(strip->result[r] + j, left) * load(mask + j, left);
      store(result + j, left, adds ? load(result + j, left) + value : value);
    }
  }
}

static void multiply_rows(const Layer *l, const Product *p, const Row *rows, int count, Block block) {
  _Alignas(64) float dropped[BLOCK_ROWS * BLOCK_DEPTH], unmasked[BLOCK_ROWS * PANEL];
  const bool is_masked = p->result_mask.data, is_paired = takes_pairs(l);
  Strip strip;  // Clearing it would take as long as a small product.
  strip.left_step = 1, strip.right_step = PANEL, strip.is_paired = is_paired;
  for (int r = 0; r < count; r++) {
    strip.result[r] = is_masked ? unmasked + r * PANEL : (float *)row_of(p->result, rows[r]);
  }
  // With no depth at all, one round writes the zeros.
  for (Index k = 0; k < most(p->depth, 1); k += BLOCK_DEPTH) {
    const Index depth = least(BLOCK_DEPTH, p->depth - k);
    strip.depth = (depth + is_paired) >> is_paired;
    const bool adds = p->adds || k > 0;
    strip.adds = adds && !is_masked;
    for (int r = 0; r < count; r++) {
      strip.left[r] = row_of(p->left, rows[r]) + k;
      if (!p->left_mask.data && !is_paired) continue;
      const float *mask = p->left_mask.data ? row_of(p->left_mask, rows[r]) + k : NULL;
      float *to = dropped + r * round_up(strip.depth, LANES);
      for (Index j = 0; j < depth; j += LANES) {
        Vector value = load(strip.left[r] + j, depth - j);
        if (mask) value *= load(mask + j, depth - j);
        if (is_paired) store_pairs(to + j / 2, value);
        else store(to + j, LANES, value);
      }
      strip.left[r] = to;
    }
    for (Index column = block.first_column; column < block.end_column; column += PANEL) {
      strip.first_column = is_masked ? 0 : column;
      strip.columns = least(PANEL, block.end_column - column);
      strip.right = p->packed_right + column * p->depth + (k >> is_paired) * PANEL;
      if (is_masked) multiply_strip_through_mask(p, &strip, rows, count, column, adds);
      else multiply_strip(&strip, count);
    }
  }
}

static void multiply(const Layer *l, const Product *p, Block block) {
  Row rows[BLOCK_ROWS], at = {block.first_step, block.first_member};
  for (int count; (count = next_rows(l, block, &at, rows, BLOCK_ROWS));) {
    multiply_rows(l, p, rows, count, block);
  }
}

// result (+)= transpose(left * left_mask) @ right, where `right` goes by rank and its rows are
// padded to whole vectors. With a `first_left`, that is step 0 and `left` starts at step 1.
typedef struct {
  Table first_left, left, left_mask, right;
  float *result;
  Index result_row;
  bool adds;
} Gradient;

// Sums over the rows of `block`, for up to BLOCK_ROWS `inputs`, which are rows of the result.
static void multiply_transposed(const Layer *l, const Gradient *g, Index first_input, int inputs,
                                Block block) {
  // For each vector of inputs, all its depth, so that a tile reads one short run of memory.
  _Alignas(64) float left[BLOCK_ROWS * GRADIENT_DEPTH];
  Strip strip = {.left_step = LANES, .right_step = g->right.per_rank};
  for (int r = 0; r < inputs; r++) {
    strip.left[r] = left + r / LANES * LANES * GRADIENT_DEPTH + r % LANES;
    strip.result[r] = g->result + (first_input + r) * g->result_row;
  }
  Row rows[GRADIENT_DEPTH], at = {block.first_step, block.first_member};
  for (Index k = 0; at.step < block.end_step; k += GRADIENT_DEPTH) {
    strip.depth = next_rows(l, block, &at, rows, GRADIENT_DEPTH);
    strip.adds = g->adds || k > 0;
    for (Index i = 0; i < strip.depth; i++) {
      Row row = rows[i];
      row.step -= g->first_left.data != NULL;
      const float *from = row_of(row.step < 0 ? g->first_left : g->left, row) + first_input;
      const float *mask = g->left_mask.data ? row_of(g->left_mask, row) + first_input : NULL;
      for (int j = 0; j < inputs; j += LANES) {
        Vector value = load(from + j, inputs - j);
        if (mask) value *= load(mask + j, inputs - j);
        store(left + j * GRADIENT_DEPTH + i * LANES, LANES, value);
      }
    }
    for (Index column = block.first_column; column < block.end_column; column += PANEL) {
      strip.first_column = column, strip.columns = least(PANEL, block.end_column - column);
      strip.right = g->right.data + k * strip.right_step + column;
      multiply_strip(&strip, inputs);
    }
  }
}

// The rows of `matrix` are padded to whole vectors.
static void sum_rows(float *result, const float *matrix, Index stride, Index rows, Index columns,
                     bool adds) {
  for (Index first = 0; first < most(rows, 1); first += GRADIENT_DEPTH) {
    Index end = least(first + GRADIENT_DEPTH, rows);
    for (Index j = 0; j < columns; j += LANES) {
      Vector sum = all(0);
      for (Index row = first; row < end; row++) sum += load(matrix + row * stride + j, LANES);
      store(result + j, columns - j, adds || first ? load(result + j, columns - j) + sum : sum);
    }
  }
}

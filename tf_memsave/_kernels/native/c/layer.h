// One recurrent layer over one span: all that the op hands to the arithmetic.
#pragma once
#include <stdbool.h>
#include <stdint.h>

typedef int64_t Index;

typedef enum { SIMPLE, LSTM, GRU, RESET_BEFORE_GRU } Cell;
typedef enum { LINEAR, RELU, SIGMOID, TANH } Activation;

enum {
  MOST_GATES = 4,
  MOST_STATES = 2,
  // In floats, for the widest instruction set, so that scratch sizes hold for all of them.
  WIDEST_VECTOR = 16,
  WIDEST_PANEL = 2 * WIDEST_VECTOR,
};

// Sequences are time-major and dense: a row is one step of one member of the batch.
// What a call does not have or does not want is NULL.
typedef struct {
  Cell cell;
  Activation activation, gate_activation;
  int gates, threads;
  bool is_bfloat16;
  Index steps, batch, features, units;

  const float *kernel, *recurrent_kernel, *bias;
  // Dropout, for each gate: [batch, features] and [batch, units].
  const float *input_masks[MOST_GATES], *recurrent_masks[MOST_GATES];
  const float *x, *first_h;
  const bool *mask;
  // With a mask: how many rows are computed before each one, and in all. See `rank_of`.
  Index *ranks;

  // The forward pass writes these and the backward pass reads them.
  float *hs, *gate_values[MOST_GATES];
  // An LSTM's carry before each step, or the recurrent part of a GRU's candidate.
  float *extra;
  bool saves;    // Whether the gates' values are results, and not scratch.
  float *carry;  // An LSTM's, [batch, units], updated in place.

  const float *d_hs;
  float *d_h, *d_carry;  // [batch, units], updated in place.
  float *d_x, *d_kernel, *d_recurrent_kernel, *d_bias;
  bool adds_to_totals;  // Whether the weights' gradients hold a sum already.

  float *packed;    // One weight matrix at a time.
  float *one_step;  // [batch, units].
  // The gradients before each gate's activation, by rank, in rows of `padded_units`. A GRU has a
  // fourth: that of its candidate's recurrent part or, if it resets before, the reset state itself.
  float *d_gates[MOST_GATES];
} Layer;

struct Script;

typedef struct {
  void (*forward)(const Layer *);
  void (*backward)(const Layer *);
  void (*interpret)(const struct Script *);
} Passes;

extern const Passes baseline_passes, avx2_passes, avx512_passes;

static inline Index least(Index a, Index b) { return a < b ? a : b; }
static inline Index most(Index a, Index b) { return a > b ? a : b; }
static inline Index pieces(Index total, Index size) { return (total + size - 1) / size; }
static inline Index round_up(Index total, Index size) { return pieces(total, size) * size; }

// Whole vectors, and no large power of two, whose rows would all fall in the same cache sets.
static inline Index padded_units(Index units) {
  Index whole = round_up(units, WIDEST_VECTOR);
  return whole % 64 ? whole : whole + WIDEST_VECTOR;
}

// Padding is skipped. The rank of a row is its number among those that are not.
static inline Index rank_of(const Layer *l, Index row) { return l->ranks ? l->ranks[row] : row; }
static inline bool is_skipped(const Layer *l, Index row) {
  return l->ranks && l->ranks[row + 1] == l->ranks[row];
}

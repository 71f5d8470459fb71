// The forward and the backward pass of a layer, cut into tasks for the threads.
//
// Each instruction set has a file that includes this one, after it defines LANES, TILE_ROWS and
// the name PASSES. The span has at least one step, one member of the batch and one unit.
#include <string.h>

#include "cells.h"
#include "division.h"
#include "interpreter.h"

static void run(const Layer *l, double work, Index count, Task *task, const void *context) {
  pool_run(work < WORTH_WAKING ? 1 : l->threads, count, task, context);
}

static bool is_finite(const float *values, Index count) {
  Vector zeros = all(0);
  for (Index j = 0; j < count; j += LANES) zeros += 0 * load(values + j, count - j);
  float zero = 0;
  for (int i = 0; i < LANES; i++) zero += zeros[i];
  return zero == 0;
}

static void rank_rows(const Layer *l) {
  if (!l->ranks) return;
  l->ranks[0] = 0;
  for (Index row = 0; row < l->steps * l->batch; row++) {
    bool is_computed = l->mask[row] || !is_finite(l->x + row * l->features, l->features);
    l->ranks[row + 1] = l->ranks[row] + is_computed;
  }
}

// --- Packing a weight matrix of `inputs` rows, gate by gate

typedef struct {
  const Layer *layer;
  const float *matrix;
  Index depth, columns;
  bool transposes;
} Packing;

static void pack_task(const void *context, Index index) {
  const Packing *p = context;
  const Layer *l = p->layer;
  Index gate = index % l->gates, column = index / l->gates * PANEL, stride = l->gates * l->units;
  float *panel = (float *)packed_gate(l, (int)gate, p->depth, p->columns) + column * p->depth;
  const float *from = p->matrix + gate * l->units + column * (p->transposes ? stride : 1);
  (p->transposes ? pack_transposed_panel : pack_panel)(panel, from, stride, p->depth,
                                                       p->columns - column);
  if (l->is_bfloat16) narrow_rows(panel, p->depth, PANEL, takes_pairs(l));
}

static void pack(const Layer *l, const float *matrix, Index inputs, bool transposes) {
  Packing p = {l, matrix, transposes ? l->units : inputs, transposes ? inputs : l->units, transposes};
  double work = (double)LANES * inputs * l->gates * l->units;
  run(l, work, l->gates * pieces(p.columns, PANEL), pack_task, &p);
}

// --- The steps, one after another

typedef struct {
  const Division *division;
  void (*stage)(const Layer *, Index, Block);
  Index first_stage, end_stage;
} Recurrence;

static void recurrence_task(const void *context, Index index) {
  const Recurrence *r = context;
  const Layer *l = r->division->layer;
  Block block = share_of(r->division, index, l->units);
  for (Index stage = r->first_stage; stage < r->end_stage; stage++) r->stage(l, stage, block);
}

static void recur(const Division *d, void (*stage)(const Layer *, Index, Block), Index stages) {
  Index together = d->column_parts > 1 ? 1 : stages;
  for (Index i = 0; i < stages; i += together) {
    Recurrence r = {d, stage, i, i + together};
    pool_run(d->layer->threads, shares(d), recurrence_task, &r);
  }
}

// --- The products that take all steps at once. The tasks of one share are neighbours.

static double span_work(const Layer *l, Index inputs) {
  return (double)rank_of(l, l->steps * l->batch) * l->gates * l->units * inputs;
}

static void projection_task(const void *context, Index index) {
  const Division *d = context;
  const Layer *l = d->layer;
  Index stint = index % d->stints, share = index / d->stints / l->gates;
  int gate = (int)(index / d->stints % l->gates);
  Product product = {
      .left = by_step(l, l->x, l->features),
      .left_mask = by_member(l->input_masks[gate], l->features),
      .packed_right = packed_gate(l, gate, l->features, l->units),
      .result = by_step(l, l->gate_values[gate], l->units),
      .depth = l->features,
  };
  multiply(l, &product, during(d, stint, share_of(d, share, l->units)));
}

static void input_gradient_task(const void *context, Index index) {
  const Division *d = context;
  const Layer *l = d->layer;
  Block block = during(d, index % d->stints, share_of(d, index / d->stints, l->features));
  for (int gate = 0; gate < l->gates; gate++) {
    Product product = {
        .left = by_rank(l->d_gates[gate], padded_units(l->units)),
        .packed_right = packed_gate(l, gate, l->units, l->features),
        .result = by_step(l, l->d_x, l->features),
        .result_mask = by_member(l->input_masks[gate], l->features),
        .depth = l->units,
        .adds = gate > 0,
    };
    multiply(l, &product, block);
  }
}

static void clear_skipped_input_gradients(const Layer *l) {
  for (Index row = 0; l->ranks && l->features && row < l->steps * l->batch; row++) {
    if (is_skipped(l, row)) memset(l->d_x + row * l->features, 0, l->features * sizeof(float));
  }
}

static Gradient matrix_gradient(const Layer *l, int gate, bool is_recurrent) {
  Index padded = padded_units(l->units), inputs = is_recurrent ? l->units : l->features;
  Gradient g = {
      .left = by_step(l, is_recurrent ? l->hs : l->x, inputs),
      .left_mask = by_member((is_recurrent ? l->recurrent_masks : l->input_masks)[gate], inputs),
      .right = by_rank(is_recurrent ? d_recurrent(l, gate) : l->d_gates[gate], padded),
      .result = (is_recurrent ? l->d_recurrent_kernel : l->d_kernel) + gate * l->units,
      .result_row = l->gates * l->units,
      .adds = l->adds_to_totals,
  };
  if (is_recurrent && l->cell == RESET_BEFORE_GRU && gate == 2) {
    g.left = by_rank(l->d_gates[3], padded);
  } else if (is_recurrent) {
    g.first_left = by_member(l->first_h, inputs);
  }
  return g;
}

static void bias_gradient(const Layer *l, int gate, Block block) {
  for (int is_recurrent = 0; is_recurrent <= (l->cell == GRU); is_recurrent++) {
    const float *d = is_recurrent ? d_recurrent(l, gate) : l->d_gates[gate];
    float *result = l->d_bias + (is_recurrent * l->gates + gate) * l->units;
    sum_rows(result + block.first_column, d + block.first_column, padded_units(l->units),
             rank_of(l, l->steps * l->batch), block.end_column - block.first_column,
             l->adds_to_totals);
  }
}

// For each gate: the blocks of the recurrent kernel, those of the kernel, and the bias.
static Index weight_tasks_of_a_gate(const Layer *l) {
  return pieces(l->units, BLOCK_ROWS) + pieces(l->features, BLOCK_ROWS) + (l->d_bias != NULL);
}

static void weight_gradient_task(const void *context, Index index) {
  const Division *d = context;
  const Layer *l = d->layer;
  Index tasks = weight_tasks_of_a_gate(l);
  Block block = columns_of(d, index / tasks / l->gates, l->units);
  int gate = (int)(index / tasks % l->gates);
  Index first = index % tasks * BLOCK_ROWS;
  for (int is_recurrent = 1; is_recurrent >= 0; is_recurrent--) {
    Index inputs = is_recurrent ? l->units : l->features;
    if (first < inputs) {
      Gradient gradient = matrix_gradient(l, gate, is_recurrent);
      multiply_transposed(l, &gradient, first, (int)least(inputs - first, BLOCK_ROWS), block);
      return;
    }
    first -= round_up(inputs, BLOCK_ROWS);
  }
  bias_gradient(l, gate, block);
}

static void forward(const Layer *l) {
  rank_rows(l);
  Division d = divide(l);
  pack(l, l->kernel, l->features, false);
  run(l, span_work(l, l->features), shares(&d) * l->gates * d.stints, projection_task, &d);
  pack(l, l->recurrent_kernel, l->units, false);
  recur(&d, forward_stage, l->steps * stages_of_a_step(l));
}

static void backward(const Layer *l) {
  rank_rows(l);
  Division d = divide(l);
  pack(l, l->recurrent_kernel, l->units, true);
  recur(&d, backward_stage, l->steps * stages_of_a_step(l) + 1);
  if (l->d_x) {
    clear_skipped_input_gradients(l);
    pack(l, l->kernel, l->features, true);
    run(l, span_work(l, l->features), shares(&d) * d.stints, input_gradient_task, &d);
  }
  if (l->d_kernel) {
    Index tasks = d.column_parts * l->gates * weight_tasks_of_a_gate(l);
    run(l, span_work(l, l->features + l->units), tasks, weight_gradient_task, &d);
  }
}

const Passes PASSES = {forward, backward, interpret};

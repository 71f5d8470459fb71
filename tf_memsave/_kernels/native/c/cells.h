// One step of each cell, forward and backward, on a block of the batch's rows and the units.
//
// A step has one stage, or two for a GRU that resets before its product. A stage starts with a
// product that reads every unit, so all blocks of the same rows must have ended the stage before.
//
// A masked step keeps its state. Keras computes it all the same and sends it a zero gradient, which
// shows only if its input is not finite. Then we do so too, and otherwise skip it.
#pragma once
#include "products.h"

static int stages_of_a_step(const Layer *l) { return l->cell == RESET_BEFORE_GRU ? 2 : 1; }

static const float *h_before(const Layer *l, Index t) {
  return t ? l->hs + (t - 1) * l->batch * l->units : l->first_h;
}

// One vector of one step: where it lies, and how it is treated.
typedef struct {
  Index unit, count;
  Index in_state, in_span, in_d_gates;
  bool is_masked;
  Activation activation, gate_activation;
} Place;

INLINE Place next(Place at) {
  at.unit += LANES, at.in_state += LANES, at.in_span += LANES, at.in_d_gates += LANES;
  return at;
}

typedef void Pointwise(const Layer *l, const float *h, Place at);

INLINE void for_each_vector(const Layer *shared, Index t, Block block, Pointwise *compute,
                            Pointwise *skip) {
  const Layer l = *shared;  // A copy that no store can alias.
  const float *h = h_before(&l, t);
  const Index padded = padded_units(l.units);
  const bool is_usual = l.activation == TANH && l.gate_activation == SIGMOID;
  for (Index member = block.first_member; member < block.end_member; member++) {
    Index row = t * l.batch + member, j = block.first_column;
    bool is_masked = l.mask && !l.mask[row];
    Place at = {j, LANES, member * l.units + j, row * l.units + j, rank_of(&l, row) * padded + j,
                is_masked, TANH, SIGMOID};
    for (; is_skipped(&l, row) && at.unit < block.end_column; at = next(at)) {
      at.count = l.units - at.unit;
      skip(&l, h, at);
    }
    // The same code twice. In the first loop the compiler knows enough to drop its branches.
    for (; is_usual && at.unit + LANES <= block.end_column; at = next(at)) compute(&l, h, at);
    at.activation = l.activation, at.gate_activation = l.gate_activation;
    for (; at.unit < block.end_column; at = next(at)) {
      at.count = l.units - at.unit;
      compute(&l, h, at);
    }
  }
}

INLINE Vector of_state(const float *state, Place at) { return load(state + at.in_state, at.count); }
INLINE Vector of_span(const float *span, Place at) { return load(span + at.in_span, at.count); }
INLINE void set_state(float *state, Place at, Vector v) { store(state + at.in_state, at.count, v); }
INLINE void set_span(float *span, Place at, Vector v) { store(span + at.in_span, at.count, v); }

INLINE void nothing(const Layer *l, const float *h, Place at) {}

// --- Forward

INLINE void keep_state(const Layer *l, const float *h, Place at) {
  for (int gate = 0; l->saves && gate < l->gates; gate++) set_span(l->gate_values[gate], at, all(0));
  if (l->extra) set_span(l->extra, at, all(0));
  set_span(l->hs, at, of_state(h, at));
}

// A GRU that resets after its product has the three biases of that product as 3, 4 and 5.
INLINE Vector bias(const Layer *l, int gate, Place at) {
  return l->bias ? in_dtype(l, load(l->bias + gate * l->units + at.unit, at.count)) : all(0);
}

// Turns the gate's products into its value, in place.
INLINE Vector open_gate(const Layer *l, int gate, Activation activation, Vector more, Place at) {
  Vector value = in_dtype(l, activate(activation, of_span(l->gate_values[gate], at) + more));
  set_span(l->gate_values[gate], at, value);
  return value;
}

INLINE void set_h(const Layer *l, const float *h, Place at, Vector value) {
  set_span(l->hs, at, at.is_masked ? of_state(h, at) : in_dtype(l, value));
}

INLINE void simple(const Layer *l, const float *h, Place at) {
  set_h(l, h, at, open_gate(l, 0, at.activation, bias(l, 0, at), at));
}

INLINE void lstm(const Layer *l, const float *h, Place at) {
  Vector input = open_gate(l, 0, at.gate_activation, bias(l, 0, at), at);
  Vector forget = open_gate(l, 1, at.gate_activation, bias(l, 1, at), at);
  Vector candidate = open_gate(l, 2, at.activation, bias(l, 2, at), at);
  Vector output = open_gate(l, 3, at.gate_activation, bias(l, 3, at), at);
  Vector old_carry = of_state(l->carry, at);
  Vector carry = in_dtype(l, forget * old_carry + input * candidate);
  if (l->extra) set_span(l->extra, at, old_carry);
  if (!at.is_masked) set_state(l->carry, at, carry);
  set_h(l, h, at, output * activate(at.activation, carry));
}

INLINE void gru(const Layer *l, const float *h, Place at) {
  Vector update = open_gate(l, 0, at.gate_activation, bias(l, 0, at) + bias(l, 3, at), at);
  Vector reset = open_gate(l, 1, at.gate_activation, bias(l, 1, at) + bias(l, 4, at), at);
  Vector recurrent = of_state(l->one_step, at) + bias(l, 5, at);
  if (l->extra) set_span(l->extra, at, recurrent);
  Vector candidate = open_gate(l, 2, at.activation, bias(l, 2, at) + reset * recurrent, at);
  set_h(l, h, at, update * of_state(h, at) + (1 - update) * candidate);
}

INLINE void reset_state(const Layer *l, const float *h, Place at) {
  Vector reset = open_gate(l, 1, at.gate_activation, bias(l, 1, at), at);
  set_state(l->one_step, at, reset * of_state(h, at));
}

INLINE void gru_after_reset(const Layer *l, const float *h, Place at) {
  Vector update = open_gate(l, 0, at.gate_activation, bias(l, 0, at), at);
  Vector candidate = open_gate(l, 2, at.activation, bias(l, 2, at), at);
  set_h(l, h, at, update * of_state(h, at) + (1 - update) * candidate);
}

static const float *packed_gate(const Layer *l, int gate, Index depth, Index columns) {
  return l->packed + gate * depth * round_up(columns, PANEL);
}

static void recurrent_product(const Layer *l, Index t, int gate, const float *h, Block block) {
  bool is_apart = l->cell == GRU && gate == 2;  // The reset gate has yet to scale it.
  Product product = {
      .left = by_member(h, l->units),
      .left_mask = by_member(l->recurrent_masks[gate], l->units),
      .packed_right = packed_gate(l, gate, l->units, l->units),
      .result = is_apart ? by_member(l->one_step, l->units)
                         : by_step(l, l->gate_values[gate], l->units),
      .depth = l->units,
      .adds = !is_apart,
  };
  block.first_step = t, block.end_step = t + 1;
  multiply(l, &product, block);
}

static void forward_stage(const Layer *l, Index stage, Block block) {
  Index t = stage / stages_of_a_step(l);
  if (l->cell == RESET_BEFORE_GRU && stage % 2) {
    recurrent_product(l, t, 2, l->one_step, block);
    for_each_vector(l, t, block, gru_after_reset, keep_state);
    return;
  }
  int gates = l->cell == RESET_BEFORE_GRU ? 2 : l->gates;
  for (int i = 0; i < gates; i++) {
    // To and fro: the weights that the last step ended on are still in the cache.
    recurrent_product(l, t, t % 2 ? gates - 1 - i : i, h_before(l, t), block);
  }
  switch (l->cell) {
    case SIMPLE: for_each_vector(l, t, block, simple, keep_state); break;
    case LSTM: for_each_vector(l, t, block, lstm, keep_state); break;
    case GRU: for_each_vector(l, t, block, gru, keep_state); break;
    case RESET_BEFORE_GRU: for_each_vector(l, t, block, reset_state, nothing); break;
  }
}

// --- Backward. A step leaves in `d_h` what bypasses the recurrent product, which adds the rest.

typedef struct {
  Vector into_step, past_step;
} Routed;

INLINE Routed route(Vector d, Place at) {
  return at.is_masked ? (Routed){all(0), d} : (Routed){d, all(0)};
}

INLINE Routed route_d_h(const Layer *l, Place at) {
  Vector d = of_state(l->d_h, at);
  return route(l->d_hs ? d + of_span(l->d_hs, at) : d, at);
}

INLINE void bypass(const Layer *l, const float *h, Place at) {
  set_state(l->d_h, at, route_d_h(l, at).past_step);
}

INLINE void set_d_gate(const Layer *l, int gate, Place at, Vector d) {
  store(l->d_gates[gate] + at.in_d_gates, LANES, d);
}

INLINE void simple_backward(const Layer *l, const float *h, Place at) {
  Routed d_h = route_d_h(l, at);
  set_d_gate(l, 0, at, before(at.activation, of_span(l->hs, at), d_h.into_step));
  set_state(l->d_h, at, d_h.past_step);
}

INLINE void lstm_backward(const Layer *l, const float *h, Place at) {
  Vector input = of_span(l->gate_values[0], at), forget = of_span(l->gate_values[1], at);
  Vector candidate = of_span(l->gate_values[2], at), output = of_span(l->gate_values[3], at);
  Vector old_carry = of_span(l->extra, at);
  Vector squashed = activate(at.activation, in_dtype(l, forget * old_carry + input * candidate));
  Routed d_h = route_d_h(l, at), d_carry = route(of_state(l->d_carry, at), at);
  Vector d = d_carry.into_step + before(at.activation, squashed, d_h.into_step * output);
  set_d_gate(l, 0, at, before(at.gate_activation, input, d * candidate));
  set_d_gate(l, 1, at, before(at.gate_activation, forget, d * old_carry));
  set_d_gate(l, 2, at, before(at.activation, candidate, d * input));
  set_d_gate(l, 3, at, before(at.gate_activation, output, d_h.into_step * squashed));
  set_state(l->d_carry, at, d_carry.past_step + d * forget);
  set_state(l->d_h, at, d_h.past_step);
}

INLINE void gru_backward(const Layer *l, const float *h, Place at) {
  Vector update = of_span(l->gate_values[0], at), candidate = of_span(l->gate_values[2], at);
  Routed d_h = route_d_h(l, at);
  Vector d = d_h.into_step, d_candidate = before(at.activation, candidate, d * (1 - update));
  set_d_gate(l, 0, at, before(at.gate_activation, update, d * (of_state(h, at) - candidate)));
  set_d_gate(l, 2, at, d_candidate);
  set_state(l->d_h, at, d_h.past_step + d * update);
  if (l->cell == RESET_BEFORE_GRU) return;
  Vector reset = of_span(l->gate_values[1], at);
  set_d_gate(l, 1, at, before(at.gate_activation, reset, d_candidate * of_span(l->extra, at)));
  set_d_gate(l, 3, at, d_candidate * reset);
}

INLINE void reset_state_backward(const Layer *l, const float *h, Place at) {
  Vector reset = of_span(l->gate_values[1], at), d = of_state(l->one_step, at);
  set_d_gate(l, 1, at, before(at.gate_activation, reset, d * of_state(h, at)));
  set_d_gate(l, 3, at, reset * of_state(h, at));
  set_state(l->d_h, at, of_state(l->d_h, at) + d * reset);
}

// The gradient of a gate's recurrent product.
static const float *d_recurrent(const Layer *l, int gate) {
  return l->d_gates[l->cell == GRU && gate == 2 ? 3 : gate];
}

static void recurrent_product_backward(const Layer *l, Index t, int gate, Block block) {
  bool is_apart = l->cell == RESET_BEFORE_GRU && gate == 2;  // It has yet to pass the reset gate.
  Product product = {
      .left = by_rank(d_recurrent(l, gate), padded_units(l->units)),
      .packed_right = packed_gate(l, gate, l->units, l->units),
      .result = by_member(is_apart ? l->one_step : l->d_h, l->units),
      .result_mask = by_member(l->recurrent_masks[gate], l->units),
      .depth = l->units,
      .adds = !is_apart,
  };
  block.first_step = t, block.end_step = t + 1;
  multiply(l, &product, block);
}

// A stage starts with the product of the step after it, so one more stage follows step 0.
static void backward_stage(const Layer *l, Index stage, Block block) {
  Index t = l->steps - 1 - stage / stages_of_a_step(l);
  if (l->cell == RESET_BEFORE_GRU && stage % 2) {
    recurrent_product_backward(l, t, 2, block);
    for_each_vector(l, t, block, reset_state_backward, nothing);
    return;
  }
  int gates = l->cell == RESET_BEFORE_GRU ? 2 : l->gates;
  for (int i = 0; stage > 0 && i < gates; i++) {
    recurrent_product_backward(l, t + 1, t % 2 ? gates - 1 - i : i, block);
  }
  if (t < 0) return;
  switch (l->cell) {
    case SIMPLE: for_each_vector(l, t, block, simple_backward, bypass); break;
    case LSTM: for_each_vector(l, t, block, lstm_backward, bypass); break;
    default: for_each_vector(l, t, block, gru_backward, bypass);
  }
}

// The TensorFlow ops: they check every shape, allocate, and call the passes.
//
//   MemsaveCellForward   gives the last state, every h and, if it `saves`, what the cell saves.
//   MemsaveCellBackward  takes as `reserve` the first h, every h and what the cell saved. It gives
//                        the gradients of the first state, and of x and the weights if wanted.
//                        Those of the weights are added to the `totals`, if there are any.
//   MemsaveWriteSpan     puts time-major `values` into a batch-major `sequence`, from `start` on.
//   MemsaveScript        runs a custom cell, and is in script_op.h.
//
// The cells take floats, which in bfloat16 they round. `constants` are the kernel, the recurrent
// kernel, the bias if any, and the dropout masks of the input and of the state. Only the first
// `count` steps are run. The results have zeros after them.
#include "calls.h"
#include "pool.h"
#include "script_op.h"

#define EXPORT __attribute__((visibility("default")))

// In the order of their enums.
static const char *const CELLS[] = {"simple", "lstm", "gru", "reset_before_gru"};
static const char *const ACTIVATIONS[] = {"linear", "relu", "sigmoid", "tanh"};
static const struct {
  int gates, states, saved, d_gates;
} COUNTS[] = {{1, 1, 0, 1}, {4, 2, 5, 4}, {3, 1, 4, 4}, {3, 1, 3, 4}};

EXPORT int memsave_can_run(const char *instructions) { return passes_for(instructions) != NULL; }

// --- Attributes

typedef struct {
  const Passes *passes;
  Cell cell;
  Activation activation, gate_activation;
  int threads, input_masks, recurrent_masks, mask_count, d_hs_count;
  bool is_bfloat16, use_bias, saves, wants_input, wants_weights, has_totals;
} Attributes;

static int read_choice(Reader *r, const char *name, const char *const *choices, int count) {
  const char *text = read_text(r, name);
  for (int i = 0; i < count; i++) {
    if (!strcmp(text, choices[i])) return i;
  }
  refuse(r->status, "The native kernel has no %s \"%s\".", name, text);
  return 0;
}

static int read_count(Reader *r, const char *name, int fewest, int most) {
  int count = read_int(r, name);
  if (count < fewest || count > most) {
    refuse(r->status, "%s is %d, but this cell takes from %d to %d.", name, count, fewest, most);
  }
  return count;
}

static void require_count(Reader *r, const char *name, int count) {
  read_count(r, name, count, count);
}

static int read_mask_count(Reader *r, const char *name, int gates) {
  int count = read_int(r, name);
  if (count == 0 || count == 1 || count == gates) return count;
  refuse(r->status, "%s is %d. Give none, one, or one for each of %d gates.", name, count, gates);
  return 0;
}

static Attributes *create(TF_OpKernelConstruction *node, bool is_backward) {
  Reader r = {node, tf.NewStatus(), {0}};
  Attributes a = {.passes = read_passes(&r)};
  a.cell = read_choice(&r, "cell", CELLS, LENGTH(CELLS));
  a.activation = read_choice(&r, "activation", ACTIVATIONS, LENGTH(ACTIVATIONS));
  a.gate_activation = read_choice(&r, "gate_activation", ACTIVATIONS, LENGTH(ACTIVATIONS));
  a.threads = (int)least(read_int(&r, "threads"), MOST_THREADS);
  a.is_bfloat16 = read_bool(&r, "is_bfloat16");
  a.use_bias = read_bool(&r, "use_bias");
  a.input_masks = read_mask_count(&r, "input_masks", COUNTS[a.cell].gates);
  a.recurrent_masks = read_mask_count(&r, "recurrent_masks", COUNTS[a.cell].gates);
  a.mask_count = read_count(&r, "mask_count", 0, 1);
  int states = COUNTS[a.cell].states, saved = COUNTS[a.cell].saved, weights = 2 + a.use_bias;
  require_count(&r, "constant_count", weights + a.input_masks + a.recurrent_masks);
  require_count(&r, "state_count", states);
  if (is_backward) {
    a.wants_input = read_bool(&r, "wants_input");
    a.wants_weights = read_bool(&r, "wants_weights");
    a.d_hs_count = read_count(&r, "d_hs_count", 0, 1);
    a.has_totals = a.wants_weights && read_int(&r, "total_count");
    require_count(&r, "total_count", a.has_totals * weights);
    require_count(&r, "reserve_count", 2 + saved);
    require_count(&r, "output_count", states + a.wants_input + a.wants_weights * weights);
  } else {
    a.saves = read_bool(&r, "saves");
    require_count(&r, "output_count", states + 1 + a.saves * saved);
  }
  Attributes *kept = allocate(&r, sizeof a);
  if (kept) *kept = a;
  finish_reading(&r);
  return kept;
}

static void *create_forward(TF_OpKernelConstruction *node) { return create(node, false); }
static void *create_backward(TF_OpKernelConstruction *node) { return create(node, true); }

static void copy_state(Call *call, const Layer *l, float *to, const float *from) {
  if (is_ok(call->status) && l->batch && l->units) {
    memcpy(to, from, l->batch * l->units * sizeof(float));
  }
}

static void read_masks(Call *call, const char *name, Shape shape, int count, const float **masks) {
  for (int gate = 0; count && gate < MOST_GATES; gate++) {
    masks[gate] = gate < count ? input(call, name, shape) : masks[0];
  }
}

static Shape bias_shape(const Layer *l) {
  return l->cell == GRU ? SHAPE(2, l->gates * l->units) : SHAPE(l->gates * l->units);
}

// Reads the inputs that both ops have.
static Layer read_layer(Call *call, const Attributes *a, const float **state) {
  Layer l = {a->cell, a->activation, a->gate_activation, COUNTS[a->cell].gates, a->threads};
  l.is_bfloat16 = a->is_bfloat16;
  Shape x = SHAPE(ANY, ANY, ANY), h = SHAPE(ANY, ANY);
  l.x = input_of_shape(call, "x", &x);
  call->length = x.sizes[0], l.batch = h.sizes[0] = x.sizes[1], l.features = x.sizes[2];
  if (a->mask_count) l.mask = input(call, "the mask", SHAPE(call->length, l.batch));
  const int32_t *count = input(call, "count", (Shape){0});
  for (int i = 0; i < COUNTS[l.cell].states; i++) state[i] = input_of_shape(call, "the state", &h);
  l.units = h.sizes[1];
  l.kernel = input(call, "the kernel", SHAPE(l.features, l.gates * l.units));
  l.recurrent_kernel = input(call, "the recurrent kernel", SHAPE(l.units, l.gates * l.units));
  if (a->use_bias) l.bias = input(call, "the bias", bias_shape(&l));
  read_masks(call, "a dropout mask", SHAPE(l.batch, l.features), a->input_masks, l.input_masks);
  read_masks(call, "a recurrent dropout mask", h, a->recurrent_masks, l.recurrent_masks);
  if (is_ok(call->status) && (*count < 0 || *count > call->length)) {
    refuse(call->status, "count is %d, but x has %lld steps.", *count, (long long)call->length);
  }
  l.steps = is_ok(call->status) && l.batch && l.units ? *count : 0;
  Shape ranks = SHAPE(l.steps * l.batch + 1, sizeof(Index) / sizeof(float));
  if (a->mask_count) l.ranks = (Index *)scratch(call, ranks);
  return l;
}

static void run(Call *call, const Layer *l, void (*pass)(const Layer *)) {
  if (!is_ok(call->status) || !l->steps) return;
  uint64_t entered = pool_enter();
  pass(l);
  pool_leave(entered);
}

static void forward(void *attributes, TF_OpKernelContext *context) {
  const Attributes *a = attributes;
  Call call = {context, tf.NewStatus()};
  const float *first[MOST_STATES] = {0};
  Layer l = read_layer(&call, a, first);
  Shape state = SHAPE(l.batch, l.units), span = SHAPE(call.length, l.batch, l.units);
  float *last_h = output(&call, state);
  l.first_h = first[0], l.saves = a->saves;
  if (l.cell == LSTM) copy_state(&call, &l, l.carry = output(&call, state), first[1]);
  l.gate_values[0] = l.hs = output_zeroed_from(&call, span, l.steps);
  for (int gate = 0; l.cell != SIMPLE && gate < l.gates; gate++) {
    l.gate_values[gate] = a->saves ? output_zeroed_from(&call, span, l.steps) : scratch(&call, span);
  }
  if (a->saves && COUNTS[l.cell].saved > l.gates) l.extra = output_zeroed_from(&call, span, l.steps);
  Index depth = most(l.features, l.units);
  l.packed = scratch(&call, SHAPE(l.gates, depth, round_up(l.units, WIDEST_PANEL)));
  l.one_step = scratch(&call, state);
  run(&call, &l, a->passes->forward);
  if (is_ok(call.status)) {
    copy_state(&call, &l, last_h, l.steps ? l.hs + (l.steps - 1) * size_of(state) : l.first_h);
  }
  finish(&call);
}

static void backward(void *attributes, TF_OpKernelContext *context) {
  const Attributes *a = attributes;
  Call call = {context, tf.NewStatus()};
  const float *d_last[MOST_STATES] = {0};
  Layer l = read_layer(&call, a, d_last);
  Shape state = SHAPE(l.batch, l.units), span = SHAPE(call.length, l.batch, l.units);
  l.first_h = input(&call, "the reserve", state);
  l.hs = input(&call, "the reserve", span);
  for (int i = 0; i < COUNTS[l.cell].saved; i++) {
    *(i < l.gates ? &l.gate_values[i] : &l.extra) = input(&call, "the reserve", span);
  }
  if (a->d_hs_count) l.d_hs = input(&call, "d_hs", span);

  copy_state(&call, &l, l.d_h = output(&call, state), d_last[0]);
  if (l.cell == LSTM) copy_state(&call, &l, l.d_carry = output(&call, state), d_last[1]);
  if (a->wants_input) {
    l.d_x = output_zeroed_from(&call, SHAPE(call.length, l.batch, l.features), l.steps);
  }
  if (a->wants_weights) {
    Index columns = l.gates * l.units;
    Shape shapes[] = {SHAPE(l.features, columns), SHAPE(l.units, columns), bias_shape(&l)};
    float **gradients[] = {&l.d_kernel, &l.d_recurrent_kernel, &l.d_bias};
    for (int i = 0; i < 2 + a->use_bias; i++) {
      *gradients[i] = a->has_totals ? output_from_input(&call, "a total", &shapes[i])
                      : l.steps     ? output(&call, shapes[i])
                                    : output_zeroed_from(&call, shapes[i], 0);
    }
    l.adds_to_totals = a->has_totals;
  }
  Index widest = most(l.units, a->wants_input ? l.features : 0);
  l.packed = scratch(&call, SHAPE(l.gates, l.units, round_up(widest, WIDEST_PANEL)));
  l.one_step = scratch(&call, state);
  for (int i = 0; i < COUNTS[l.cell].d_gates; i++) {
    l.d_gates[i] = scratch(&call, SHAPE(call.length, l.batch, padded_units(l.units)));
  }
  run(&call, &l, a->passes->backward);
  finish(&call);
}

// TensorFlow's own update of a slice works out the address of each number apart.
static void write_span(void *unused, TF_OpKernelContext *context) {
  Call call = {context, tf.NewStatus()};
  Shape span = SHAPE(ANY, ANY, ANY);
  const char *values = input_of_shape(&call, "values", &span);
  const int32_t *start = input(&call, "start", (Shape){0}), *count = input(&call, "count", (Shape){0});
  const bool *backwards = input(&call, "backwards", (Shape){0});
  Index batch = span.sizes[1], width = span.sizes[2];
  Shape whole = SHAPE(batch, ANY, width);
  char *sequence = output_from_input(&call, "the sequence", &whole);
  Index length = whole.sizes[1];
  if (is_ok(call.status) &&
      (*start < 0 || *count < 0 || *count > span.sizes[0] || *count > length - *start)) {
    refuse(call.status, "Cannot write %d of %lld steps from step %d of %lld on.", *count,
           (long long)span.sizes[0], *start, (long long)length);
  }
  Index row = is_ok(call.status) && batch && length ? last_bytes(&call) / batch / length : 0;
  for (Index member = 0; row && member < batch; member++) {
    for (Index t = 0; t < *count; t++) {
      Index step = *start + (*backwards ? *count - 1 - t : t);
      memcpy(sequence + (member * length + step) * row, values + (t * batch + member) * row, row);
    }
  }
  finish(&call);
}

// --- Registration, when TensorFlow loads the library

static TF_OpDefinitionBuilder *define(const char *name) {
  static const char *const inputs[] = {
      "x: float", "mask: mask_count * bool", "count: int32", "state: state_count * float",
      "constants: constant_count * float",
  };
  static const char *const attributes[] = {
      "cell: string", "activation: string", "gate_activation: string", "use_bias: bool",
      "input_masks: int", "recurrent_masks: int", "instructions: string", "threads: int >= 1",
      "mask_count: int >= 0", "state_count: int", "constant_count: int", "output_count: int",
      "is_bfloat16: bool",
  };
  TF_OpDefinitionBuilder *op = tf.NewOpDefinitionBuilder(name);
  for (int i = 0; i < LENGTH(inputs); i++) tf.OpDefinitionBuilderAddInput(op, inputs[i]);
  for (int i = 0; i < LENGTH(attributes); i++) tf.OpDefinitionBuilderAddAttr(op, attributes[i]);
  // Named as a function call's, so that a call can take the op's place in a SavedModel.
  tf.OpDefinitionBuilderAddOutput(op, "output: output_count * float");
  tf.OpDefinitionBuilderSetShapeInferenceFunction(op, tf.ShapeInferenceContextSetUnknownShape);
  return op;
}

__attribute__((constructor)) static void register_ops(void) {
  if (!find_tensorflow()) return;  // Python then finds no op in the library.
  TF_Status *status = tf.NewStatus();

  const char *name = "MemsaveCellForward";
  TF_OpDefinitionBuilder *op = define(name);
  tf.OpDefinitionBuilderAddAttr(op, "saves: bool");
  tf.RegisterOpDefinition(op, status);
  tf.RegisterKernelBuilder(name, tf.NewKernelBuilder(name, "CPU", create_forward, forward, free), status);

  op = define(name = "MemsaveCellBackward");
  tf.OpDefinitionBuilderAddInput(op, "reserve: reserve_count * float");
  tf.OpDefinitionBuilderAddInput(op, "d_hs: d_hs_count * float");
  tf.OpDefinitionBuilderAddInput(op, "totals: total_count * float");
  tf.OpDefinitionBuilderAddAttr(op, "total_count: int >= 0");
  tf.OpDefinitionBuilderAddAttr(op, "reserve_count: int");
  tf.OpDefinitionBuilderAddAttr(op, "d_hs_count: int >= 0");
  tf.OpDefinitionBuilderAddAttr(op, "wants_input: bool");
  tf.OpDefinitionBuilderAddAttr(op, "wants_weights: bool");
  tf.RegisterOpDefinition(op, status);
  tf.RegisterKernelBuilder(name, tf.NewKernelBuilder(name, "CPU", create_backward, backward, free), status);

  static const char *const inputs[] = {
      "values: T", "start: int32", "count: int32", "backwards: bool", "sequence: T",
  };
  op = tf.NewOpDefinitionBuilder(name = "MemsaveWriteSpan");
  for (int i = 0; i < LENGTH(inputs); i++) tf.OpDefinitionBuilderAddInput(op, inputs[i]);
  tf.OpDefinitionBuilderAddAttr(op, "T: {float, bfloat16}");
  tf.OpDefinitionBuilderAddOutput(op, "output: T");
  tf.OpDefinitionBuilderSetShapeInferenceFunction(op, tf.ShapeInferenceContextSetUnknownShape);
  tf.RegisterOpDefinition(op, status);
  tf.RegisterKernelBuilder(name, tf.NewKernelBuilder(name, "CPU", NULL, write_span, NULL), status);

  register_script_op(status);
  tf.DeleteStatus(status);
}

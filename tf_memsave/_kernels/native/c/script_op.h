// MemsaveScript runs the first `count` steps of a script. The results have zeros after them.
//
// `shape` is the length of the span and the batch size. The inputs and the outputs are in the order
// of their buffers. A script is checked when the op is made, so that none can leave its buffers.
#pragma once
#include "calls.h"
#include "pool.h"
#include "script.h"

enum { WIDEST_BUFFER = 1 << 24 };

typedef struct {
  const Passes *passes;
  int threads, buffer_count, length;
  bool reverses;
  Buffer *buffers;
  Instruction *code;
} ScriptAttributes;

// A list of integers, as `count` records of `bytes` each.
static void *read_records(Reader *r, const char *name, size_t bytes, int *count) {
  int32_t size = 0, unused, fields = (int32_t)(bytes / sizeof(int32_t));
  if (is_ok(r->status)) tf.OpKernelConstruction_GetAttrSize(r->node, name, &size, &unused, r->status);
  if (size < 0 || size % fields) refuse(r->status, "%s needs %d numbers for each entry.", name, fields);
  int32_t *list = is_ok(r->status) ? allocate(r, (size + 1) * sizeof *list) : NULL;
  if (list) tf.OpKernelConstruction_GetAttrInt32List(r->node, name, list, size, r->status);
  *count = is_ok(r->status) ? size / fields : 0;
  return list;
}

static bool is_valid_buffer(Buffer b) {
  return b.role >= 0 && b.role < ROLES && b.extent >= 0 && b.extent < EXTENTS &&
         b.width > 0 && b.width <= WIDEST_BUFFER && b.depth >= 0 && b.depth <= WIDEST_BUFFER &&
         (b.role != SCRATCH || b.extent <= STEP) && (b.role != CARRIED || b.extent == STEP);
}

static bool is_inside(const ScriptAttributes *a, Value v) {
  return v.buffer >= 0 && v.buffer < a->buffer_count && v.start >= 0 && v.width > 0 &&
         (Index)v.start + v.width <= a->buffers[v.buffer].width;
}

static bool is_matrix(Buffer b, Value v, Index depth, Index width) {
  return b.extent == MATRIX && b.depth == depth && b.width == width && v.width == width;
}

static bool is_valid_instruction(const ScriptAttributes *a, Instruction i) {
  if (!is_inside(a, i.result) || !is_inside(a, i.a) || !is_inside(a, i.b) || !is_inside(a, i.c)) {
    return false;
  }
  Buffer result = a->buffers[i.result.buffer], b = a->buffers[i.b.buffer];
  if (result.role == INPUT || a->buffers[i.a.buffer].extent == MATRIX) return false;
  if (i.opcode == OP_MATRIX_GRADIENT) {  // It reads whole vectors, so it needs padded rows.
    return is_matrix(result, i.result, i.a.width, i.b.width) && b.role == SCRATCH && b.extent == SPAN;
  }
  if (i.opcode < 0 || i.opcode >= OPCODES || result.extent > STEP) return false;
  if (i.opcode == OP_PRODUCT) return is_matrix(b, i.b, i.a.width, i.result.width);
  if (i.opcode == OP_TRANSPOSED_PRODUCT) return is_matrix(b, i.b, i.result.width, i.a.width);
  if (i.opcode == OP_SUM) return i.result.width == 1;
  if (i.opcode == OP_UNIFORM) return i.a.width == 2;
  Value operands[] = {i.a, i.b, i.c};
  for (int k = 0; k < LENGTH(operands); k++) {
    bool fits = operands[k].width == 1 || operands[k].width == i.result.width;
    if (!fits || a->buffers[operands[k].buffer].extent == MATRIX) return false;
  }
  return true;
}

static void check_script(Reader *r, const ScriptAttributes *a) {
  int inputs = 0, outputs = 0;
  for (int i = 0; i < a->buffer_count; i++) {
    Buffer b = a->buffers[i];
    if (!is_valid_buffer(b)) refuse(r->status, "Buffer %d of the script is not valid.", i);
    inputs += b.role == INPUT || b.role == CARRIED, outputs += b.role == CARRIED || b.role == OUTPUT;
  }
  if (inputs != read_int(r, "input_count") || outputs != read_int(r, "output_count")) {
    refuse(r->status, "The script has %d inputs and %d outputs.", inputs, outputs);
  }
  // A call also holds the count, the shape, and two pieces of scratch.
  if (inputs + outputs + 4 > MOST_TENSORS) refuse(r->status, "The script has too many tensors.");
  for (int i = 0; is_ok(r->status) && i < a->length; i++) {
    if (!is_valid_instruction(a, a->code[i])) {
      refuse(r->status, "Instruction %d of the script is not valid.", i);
    }
  }
}

static void *create_script(TF_OpKernelConstruction *node) {
  Reader r = {node, tf.NewStatus(), {0}};
  ScriptAttributes *a = allocate(&r, sizeof *a);
  if (a) {
    a->passes = read_passes(&r);
    a->threads = (int)least(read_int(&r, "threads"), MOST_THREADS);
    a->reverses = read_bool(&r, "reverses");
    a->buffers = read_records(&r, "buffers", sizeof(Buffer), &a->buffer_count);
    a->code = read_records(&r, "code", sizeof(Instruction), &a->length);
    check_script(&r, a);
  }
  finish_reading(&r);
  return a;
}

static void delete_script(void *attributes) {
  ScriptAttributes *a = attributes;
  if (a) free(a->buffers), free(a->code);
  free(a);
}

static Storage tensor_for(Call *call, const Script *s, Buffer b) {
  Index rows = b.extent == MATRIX ? b.depth : b.extent == SHARED ? 1 : s->batch;
  Shape shape = b.extent == SPAN ? SHAPE(call->length, rows, b.width) : SHAPE(rows, b.width);
  float *data = b.role == INPUT     ? input(call, "an input of the cell", shape)
                : b.role == CARRIED ? output_from_input(call, "the state", &shape)
                                    : output_zeroed_from(call, shape, b.extent == SPAN ? s->steps : 0);
  return (Storage){data, b.extent == SPAN ? rows * b.width : 0, b.extent == SHARED ? 0 : b.width};
}

// Lays the scratch out from `memory` on, if there is any yet. Returns its size in floats.
static double lay_out(const ScriptAttributes *a, Script *s, float *memory) {
  double size = 0;
  for (int i = 0; i < a->buffer_count; i++) {
    Buffer b = a->buffers[i];
    if (b.role != SCRATCH) continue;
    Index row = padded_units(b.width), per_step = b.extent == SPAN ? s->batch * row : 0;
    if (memory) s->buffers[i] = (Storage){memory + (Index)size, per_step, row};
    size += (double)(per_step ? s->steps : 1) * s->batch * row;
  }
  for (int i = 0; i < a->length; i++) {
    if (!is_product(&a->code[i])) continue;
    if (memory) s->packed[i] = memory + (Index)size;
    size += a->code[i].a.width * round_up(a->code[i].result.width, WIDEST_PANEL);
  }
  return size + WIDEST_VECTOR;  // The last vector of a value may reach beyond its row.
}

static void run_script(void *attributes, TF_OpKernelContext *context) {
  const ScriptAttributes *a = attributes;
  Call call = {context, tf.NewStatus()};
  Script s = {a->code, a->length, a->threads, a->reverses};
  const int32_t *count = input(&call, "count", (Shape){0}), *shape = input(&call, "shape", SHAPE(2));
  if (is_ok(call.status) && (*count < 0 || *count > shape[0] || shape[1] < 0)) {
    refuse(call.status, "Cannot run %d of %d steps on %d rows.", *count, shape[0], shape[1]);
  }
  if (is_ok(call.status)) s.steps = *count, call.length = shape[0], s.batch = shape[1];
  Index places = a->buffer_count * sizeof *s.buffers + a->length * sizeof *s.packed;
  s.buffers = (Storage *)scratch(&call, SHAPE(places / sizeof(float) + 1));
  for (int i = 0; is_ok(call.status) && i < a->buffer_count; i++) {
    if (a->buffers[i].role != SCRATCH) s.buffers[i] = tensor_for(&call, &s, a->buffers[i]);
  }
  double size = lay_out(a, &s, NULL);
  float *memory = scratch(&call, SHAPE(size < 0x1p60 ? (Index)size : INT64_MAX));
  if (is_ok(call.status) && s.steps && s.batch) {
    s.packed = (float **)(s.buffers + a->buffer_count);
    lay_out(a, &s, memory);
    uint64_t entered = pool_enter();
    a->passes->interpret(&s);
    pool_leave(entered);
  }
  finish(&call);
}

static void register_script_op(TF_Status *status) {
  static const char *const inputs[] = {"count: int32", "shape: int32", "inputs: input_count * float"};
  static const char *const attributes[] = {
      "buffers: list(int)", "code: list(int)", "reverses: bool", "instructions: string",
      "threads: int >= 1", "input_count: int >= 0", "output_count: int >= 0",
  };
  const char *name = "MemsaveScript";
  TF_OpDefinitionBuilder *op = tf.NewOpDefinitionBuilder(name);
  for (int i = 0; i < LENGTH(inputs); i++) tf.OpDefinitionBuilderAddInput(op, inputs[i]);
  for (int i = 0; i < LENGTH(attributes); i++) tf.OpDefinitionBuilderAddAttr(op, attributes[i]);
  tf.OpDefinitionBuilderAddOutput(op, "output: output_count * float");
  tf.OpDefinitionBuilderSetShapeInferenceFunction(op, tf.ShapeInferenceContextSetUnknownShape);
  tf.RegisterOpDefinition(op, status);
  TF_KernelBuilder *kernel = tf.NewKernelBuilder(name, "CPU", create_script, run_script, delete_script);
  tf.RegisterKernelBuilder(name, kernel, status);
}

// Runs a script. No instruction mixes the members of the batch, so a thread takes a few members
// through all the steps, and meets the others only for the gradients of the matrices.
#pragma once
#include "division.h"
#include "philox.h"
#include "script.h"

static Table table_of(const Script *s, Value v) {
  Storage at = s->buffers[v.buffer];
  return (Table){at.data + v.start, at.per_step, at.per_member, 0};
}

// The square of exp(x / 2), whose power of two is neither infinite nor denormal.
INLINE Vector exp_of(Vector x) {
  Exponential e = exponential(clamp(0.5f * x, -60, 60));
  Vector root = e.power * e.rest + e.power;
  return root * root;
}

INLINE Vector sqrt_of(Vector x) {
  for (int i = 0; i < LANES; i++) x[i] = __builtin_sqrtf(x[i]);
  return x;
}

INLINE Vector apply(Opcode opcode, Vector a, Vector b, Vector c) {
  switch (opcode) {
    case OP_ADD: return a + b;
    case OP_SUBTRACT: return a - b;
    case OP_MULTIPLY: return a * b;
    case OP_DIVIDE: return a / b;
    case OP_MAXIMUM: return WHERE((a < b) | (b != b), b, a);
    case OP_LESS: return WHERE(a < b, all(1), all(0));
    case OP_LESS_EQUAL: return WHERE(a <= b, all(1), all(0));
    case OP_EQUAL: return WHERE(a == b, all(1), all(0));
    case OP_SELECT: return WHERE(a != 0, b, c);
    case OP_SQRT: return sqrt_of(a);
    case OP_RSQRT: return 1 / sqrt_of(a);
    case OP_EXP: return exp_of(a);
    case OP_RELU: return activate(RELU, a);
    case OP_SIGMOID: return activate(SIGMOID, a);
    case OP_TANH: return activate(TANH, a);
    case OP_SIGMOID_GRADIENT: return before(SIGMOID, a, b);
    case OP_TANH_GRADIENT: return before(TANH, a, b);
    default: return a;
  }
}

INLINE Vector spread(const float *row, bool is_single, Index j, Index count) {
  return is_single ? all(*row) : load(row + j, count);
}

INLINE void pointwise(const Script *s, const Instruction *i, Block block, Opcode opcode) {
  const Table results = table_of(s, i->result);
  const Table as = table_of(s, i->a), bs = table_of(s, i->b), cs = table_of(s, i->c);
  const bool one_a = i->a.width == 1, one_b = i->b.width == 1, one_c = i->c.width == 1;
  const Index width = i->result.width;
  for (Row row = {block.first_step, block.first_member}; row.member < block.end_member; row.member++) {
    const float *a = row_of(as, row), *b = row_of(bs, row), *c = row_of(cs, row);
    float *result = (float *)row_of(results, row);
#define APPLY(count)                                                                       \
  store(result + j, count,                                                                 \
        apply(opcode, spread(a, one_a, j, count), spread(b, one_b, j, count),              \
              spread(c, one_c, j, count)))
    Index j = 0;
    for (; j + LANES <= width; j += LANES) APPLY(LANES);
    if (j < width) APPLY(width - j);
  }
}

static void sum_columns(const Script *s, const Instruction *i, Block block) {
  const Table results = table_of(s, i->result), as = table_of(s, i->a);
  for (Row row = {block.first_step, block.first_member}; row.member < block.end_member; row.member++) {
    const float *a = row_of(as, row);
    Vector sums = all(0);
    for (Index j = 0; j < i->a.width; j += LANES) sums += load(a + j, i->a.width - j);
    for (int half = LANES / 2; half; half /= 2) {
      for (int lane = 0; lane < half; lane++) sums[lane] += sums[lane + half];
    }
    *(float *)row_of(results, row) = sums[0];
  }
}

static void draw_rows(const Script *s, const Instruction *i, Block block) {
  Generator g = generator_of(row_of(table_of(s, i->a), (Row){block.first_step}));
  for (Row row = {block.first_step, block.first_member}; row.member < block.end_member; row.member++) {
    float *result = (float *)row_of(table_of(s, i->result), row);
    draw_uniform(result, &g, row.member * i->result.width, i->result.width);
  }
}

// What products.h needs to know of a span.
static Layer rows_of(const Script *s) { return (Layer){.steps = s->steps, .batch = s->batch}; }

static void execute(const Script *s, const Layer *rows, int place, Block block) {
  const Instruction *i = &s->code[place];
#define POINTWISE(opcode) case opcode: pointwise(s, i, block, opcode); break;
  switch (i->opcode) {
    case OP_DETACH:
    POINTWISE(OP_COPY) POINTWISE(OP_ADD) POINTWISE(OP_SUBTRACT) POINTWISE(OP_MULTIPLY)
    POINTWISE(OP_DIVIDE) POINTWISE(OP_MAXIMUM) POINTWISE(OP_LESS) POINTWISE(OP_LESS_EQUAL)
    POINTWISE(OP_EQUAL) POINTWISE(OP_SELECT) POINTWISE(OP_SQRT) POINTWISE(OP_RSQRT)
    POINTWISE(OP_EXP) POINTWISE(OP_RELU) POINTWISE(OP_SIGMOID) POINTWISE(OP_TANH)
    POINTWISE(OP_SIGMOID_GRADIENT) POINTWISE(OP_TANH_GRADIENT)
    case OP_SUM: sum_columns(s, i, block); break;
    case OP_UNIFORM: draw_rows(s, i, block); break;
    case OP_PRODUCT:
    case OP_TRANSPOSED_PRODUCT:
      block.end_column = i->result.width;
      multiply(rows, &(Product){.left = table_of(s, i->a), .result = table_of(s, i->result),
                                .packed_right = s->packed[place], .depth = i->a.width}, block);
  }
}

// All tasks of one kind take a part of the same work.
typedef struct {
  const Script *script;
  Index parts;
} Parts;

static void packing_task(const void *context, Index part) {
  const Parts *p = context;
  const Script *s = p->script;
  for (int place = 0; place < s->length; place++) {
    const Instruction *i = &s->code[place];
    Index depth = i->a.width, columns = i->result.width, stride = i->b.width;
    for (Index j = part * PANEL; is_product(i) && j < columns; j += p->parts * PANEL) {
      const float *matrix = s->buffers[i->b.buffer].data;
      float *panel = s->packed[place] + j * depth;
      if (i->opcode == OP_PRODUCT) pack_panel(panel, matrix + j, stride, depth, columns - j);
      else pack_transposed_panel(panel, matrix + j * stride, stride, depth, columns - j);
    }
  }
}

static void members_task(const void *context, Index part) {
  const Parts *p = context;
  const Script *s = p->script;
  const Layer rows = rows_of(s);
  for (Index done = 0; done < s->steps; done++) {
    Index t = s->reverses ? s->steps - 1 - done : done;
    Block block = {t, t + 1, s->batch * part / p->parts, s->batch * (part + 1) / p->parts};
    for (int place = 0; place < s->length; place++) execute(s, &rows, place, block);
  }
}

// A task has the same elements of a matrix in each instruction that adds to it.
static void matrix_gradients_task(const void *context, Index part) {
  const Parts *p = context;
  const Script *s = p->script;
  const Layer rows = rows_of(s);
  for (const Instruction *i = s->code; i < s->code + s->length; i++) {
    if (i->opcode != OP_MATRIX_GRADIENT) continue;
    Table d = table_of(s, i->b);
    Gradient g = {.left = table_of(s, i->a), .right = by_rank(d.data, d.per_member),
                  .result = s->buffers[i->result.buffer].data, .result_row = i->b.width, .adds = true};
    Index tiles = pieces(i->a.width, TILE_ROWS);
    Index end = least(tiles * (part + 1) / p->parts * TILE_ROWS, i->a.width);
    Block block = {0, s->steps, 0, s->batch, 0, i->b.width};
    for (Index first = tiles * part / p->parts * TILE_ROWS; first < end; first += BLOCK_ROWS) {
      multiply_transposed(&rows, &g, first, (int)least(end - first, BLOCK_ROWS), block);
    }
  }
}

static void interpret(const Script *s) {
  double work = 0;  // In multiply-adds. Any other instruction costs about one for each lane.
  for (const Instruction *i = s->code; i < s->code + s->length; i++) {
    work += (double)i->result.width * (is_product(i) ? i->a.width : LANES) * s->steps * s->batch;
  }
  int threads = work < WORTH_WAKING ? 1 : s->threads;
  Parts each = {s, threads};
  Parts members = {s, least(round_up(pieces(s->batch, BLOCK_ROWS), threads), s->batch)};
  pool_run(threads, each.parts, packing_task, &each);
  pool_run(threads, members.parts, members_task, &members);
  pool_run(threads, each.parts, matrix_gradients_task, &each);
}

// A custom cell over one span: the instructions of one step, and the buffers that they work on.
// scripts/script.py has the same enums, and says what they mean.
#pragma once
#include "layer.h"

typedef enum { INPUT, CARRIED, OUTPUT, SCRATCH, ROLES } Role;
typedef enum { SPAN, STEP, SHARED, MATRIX, EXTENTS } Extent;
typedef enum {
  OP_COPY, OP_DETACH, OP_ADD, OP_SUBTRACT, OP_MULTIPLY, OP_DIVIDE, OP_MAXIMUM,
  OP_LESS, OP_LESS_EQUAL, OP_EQUAL, OP_SELECT,
  OP_SQRT, OP_RSQRT, OP_EXP, OP_RELU, OP_SIGMOID, OP_TANH, OP_SIGMOID_GRADIENT, OP_TANH_GRADIENT,
  OP_SUM, OP_UNIFORM, OP_PRODUCT, OP_TRANSPOSED_PRODUCT, OP_MATRIX_GRADIENT, OPCODES,
} Opcode;

// These three lie in the op's attributes just as they do here.
typedef struct {
  int32_t role, extent, width, depth;
} Buffer;

typedef struct {
  int32_t buffer, start, width;
} Value;

typedef struct {
  int32_t opcode;
  Value result, a, b, c;
} Instruction;

// Where a buffer is during one call.
typedef struct {
  float *data;
  Index per_step, per_member;
} Storage;

typedef struct Script {
  const Instruction *code;
  int length, threads;
  bool reverses;
  Index steps, batch;
  Storage *buffers;
  float **packed;  // For each product in the code, its matrix.
} Script;

static inline bool is_product(const Instruction *i) {
  return i->opcode == OP_PRODUCT || i->opcode == OP_TRANSPOSED_PRODUCT;
}

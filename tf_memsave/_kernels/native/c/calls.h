// What every op does through TensorFlow's C API: read attributes, check shapes, and allocate.
#pragma once
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "layer.h"
#include "tensorflow_api.h"

#define LENGTH(array) ((int)(sizeof(array) / sizeof *(array)))
#define SHAPE(...) ((Shape){LENGTH(((Index[]){__VA_ARGS__})), {__VA_ARGS__}})

static const Passes *passes_for(const char *instructions) {
#ifdef __x86_64__
  __builtin_cpu_init();
  bool has_avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  bool has_avx512 = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq");
  if (!strcmp(instructions, "avx512") && has_avx2 && has_avx512) return &avx512_passes;
  if (!strcmp(instructions, "avx2") && has_avx2) return &avx2_passes;
#endif
  return strcmp(instructions, "baseline") ? NULL : &baseline_passes;
}

static bool is_ok(const TF_Status *status) { return tf.GetCode(status) == TF_OK; }

// The first error stands.
__attribute__((format(printf, 2, 3))) static void refuse(TF_Status *status, const char *format, ...) {
  if (!is_ok(status)) return;
  char message[400];
  va_list values;
  va_start(values, format);
  vsnprintf(message, sizeof message, format, values);
  va_end(values);
  tf.SetStatus(status, TF_INVALID_ARGUMENT, message);
}

// --- Attributes

typedef struct {
  TF_OpKernelConstruction *node;
  TF_Status *status;
  char text[32];
} Reader;

static int read_int(Reader *r, const char *name) {
  int32_t value = 0;
  if (is_ok(r->status)) tf.OpKernelConstruction_GetAttrInt32(r->node, name, &value, r->status);
  return value;
}

static bool read_bool(Reader *r, const char *name) {
  unsigned char value = 0;
  if (is_ok(r->status)) tf.OpKernelConstruction_GetAttrBool(r->node, name, &value, r->status);
  return value;
}

static const char *read_text(Reader *r, const char *name) {
  memset(r->text, 0, sizeof r->text);
  if (is_ok(r->status)) {
    tf.OpKernelConstruction_GetAttrString(r->node, name, r->text, sizeof r->text - 1, r->status);
  }
  return r->text;
}

static const Passes *read_passes(Reader *r) {
  const Passes *passes = passes_for(read_text(r, "instructions"));
  if (!passes) refuse(r->status, "This processor has no instruction set \"%s\".", r->text);
  return passes;
}

static void *allocate(Reader *r, size_t bytes) {
  void *memory = calloc(1, bytes);
  if (!memory) tf.SetStatus(r->status, TF_RESOURCE_EXHAUSTED, "No memory for the native kernel.");
  return memory;
}

static void finish_reading(Reader *r) {
  if (!is_ok(r->status)) tf.OpKernelConstruction_Failure(r->node, r->status);
  tf.DeleteStatus(r->status);
}

// --- Tensors. After an error these do nothing, so a call checks its status once, before it runs.

typedef struct {
  int rank;
  Index sizes[3];
} Shape;

enum { MOST_TENSORS = 256, ANY = -1 };

typedef struct {
  TF_OpKernelContext *context;
  TF_Status *status;
  int inputs, outputs, held;
  TF_Tensor *tensors[MOST_TENSORS];
  Index length;  // Of the span, with the steps that are not run.
} Call;

static void *hold(Call *call, TF_Tensor *tensor) {
  if (!tensor) return NULL;
  call->tensors[call->held++] = tensor;
  return tf.TensorData(tensor);
}

static size_t last_bytes(const Call *call) { return tf.TensorByteSize(call->tensors[call->held - 1]); }

// The next input. Its sizes replace those of `shape` that are ANY.
static void *input_of_shape(Call *call, const char *name, Shape *shape) {
  TF_Tensor *tensor = NULL;
  if (is_ok(call->status)) tf.GetInput(call->context, call->inputs++, &tensor, call->status);
  void *data = hold(call, tensor);
  if (tensor && tf.NumDims(tensor) != shape->rank) {
    refuse(call->status, "%s has %d axes, but needs %d.", name, tf.NumDims(tensor), shape->rank);
  }
  for (int axis = 0; axis < shape->rank; axis++) {
    Index size = is_ok(call->status) ? tf.Dim(tensor, axis) : 0, needed = shape->sizes[axis];
    // An empty tensor may have any sizes, and their products must not overflow.
    if (size > INT32_MAX || (needed != ANY && size != needed)) {
      refuse(call->status, "Axis %d of %s has the size %lld, but the other inputs need %s%lld.", axis,
             name, (long long)size, needed == ANY ? "at most " : "",
             (long long)(needed == ANY ? INT32_MAX : needed));
    }
    shape->sizes[axis] = is_ok(call->status) ? size : 0;
  }
  return data;
}

static void *input(Call *call, const char *name, Shape shape) {
  return input_of_shape(call, name, &shape);
}

// TensorFlow ends the process on a shape whose size overflows.
static bool can_allocate(Call *call, Shape shape) {
  double size = 1;
  for (int axis = 0; axis < shape.rank; axis++) size *= most(shape.sizes[axis], 1);
  if (size > 0x1p56) refuse(call->status, "The native kernel cannot hold %g values.", size);
  return is_ok(call->status);
}

static Index size_of(Shape shape) {
  Index size = 1;
  for (int axis = 0; axis < shape.rank; axis++) size *= shape.sizes[axis];
  return size;
}

static float *output(Call *call, Shape shape) {
  if (!can_allocate(call, shape)) return NULL;
  return hold(call, tf.AllocateOutput(call->context, call->outputs++, TF_FLOAT, shape.sizes,
                                      shape.rank, size_of(shape) * sizeof(float), call->status));
}

static float *scratch(Call *call, Shape shape) {
  if (!can_allocate(call, shape)) return NULL;
  TF_AllocatorAttributes on_host = {offsetof(TF_AllocatorAttributes, on_host) + 1, 1};
  return hold(call, tf.AllocateTemp(call->context, TF_FLOAT, shape.sizes, shape.rank, &on_host,
                                    call->status));
}

// An output whose rows from `first` on, along its first axis, are zeros.
static float *output_zeroed_from(Call *call, Shape shape, Index first) {
  float *data = output(call, shape);
  if (is_ok(call->status) && size_of(shape)) {
    Index row = size_of(shape) / shape.sizes[0];
    memset(data + first * row, 0, (shape.sizes[0] - first) * row * sizeof(float));
  }
  return data;
}

// An output with the values of the next input, and in its memory if nothing else refers to that.
static void *output_from_input(Call *call, const char *name, Shape *shape) {
  int index = call->inputs, forwarded = -1;
  const void *values = input_of_shape(call, name, shape);
  if (!is_ok(call->status)) return NULL;
  tf.DeleteTensor(call->tensors[--call->held]);  // The context still holds it.
  void *data = hold(call, tf.ForwardInputOrAllocateOutput(call->context, &index, 1, call->outputs++,
                                                          shape->sizes, shape->rank, &forwarded,
                                                          call->status));
  if (is_ok(call->status) && data != values && size_of(*shape)) {
    memcpy(data, values, last_bytes(call));
  }
  return data;
}

static void finish(Call *call) {
  if (!is_ok(call->status)) tf.OpKernelContext_Failure(call->context, call->status);
  while (call->held) tf.DeleteTensor(call->tensors[--call->held]);
  tf.DeleteStatus(call->status);
}

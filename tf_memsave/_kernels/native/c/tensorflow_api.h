// The part of TensorFlow's stable C API that the op calls.
//
// It is looked up in the TensorFlow that is already loaded. So the build needs no TensorFlow, one
// binary serves every version, and none of TensorFlow's symbols has to be made global.
#pragma once
#include <dlfcn.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

typedef struct TF_Status TF_Status;
typedef struct TF_Tensor TF_Tensor;
typedef struct TF_OpDefinitionBuilder TF_OpDefinitionBuilder;
typedef struct TF_KernelBuilder TF_KernelBuilder;
typedef struct TF_OpKernelConstruction TF_OpKernelConstruction;
typedef struct TF_OpKernelContext TF_OpKernelContext;
typedef struct TF_ShapeInferenceContext TF_ShapeInferenceContext;
typedef struct {
  size_t struct_size;
  unsigned char on_host;
} TF_AllocatorAttributes;

enum { TF_FLOAT = 1 };
enum { TF_OK = 0, TF_INVALID_ARGUMENT = 3, TF_RESOURCE_EXHAUSTED = 8 };

#define TENSORFLOW_FUNCTIONS(F)                                                                    \
  F(TF_Status *, NewStatus, void)                                                                  \
  F(void, DeleteStatus, TF_Status *)                                                               \
  F(void, SetStatus, TF_Status *, int, const char *)                                               \
  F(int, GetCode, const TF_Status *)                                                               \
  F(int, NumDims, const TF_Tensor *)                                                               \
  F(int64_t, Dim, const TF_Tensor *, int)                                                          \
  F(size_t, TensorByteSize, const TF_Tensor *)                                                     \
  F(void *, TensorData, const TF_Tensor *)                                                         \
  F(void, DeleteTensor, TF_Tensor *)                                                               \
  F(void, GetInput, TF_OpKernelContext *, int, TF_Tensor **, TF_Status *)                          \
  F(TF_Tensor *, AllocateOutput, TF_OpKernelContext *, int, int, const int64_t *, int, size_t,     \
    TF_Status *)                                                                                   \
  F(TF_Tensor *, ForwardInputOrAllocateOutput, TF_OpKernelContext *, const int *, int, int,        \
    const int64_t *, int, int *, TF_Status *)                                                      \
  F(TF_Tensor *, AllocateTemp, TF_OpKernelContext *, int, const int64_t *, int,                    \
    TF_AllocatorAttributes *, TF_Status *)                                                         \
  F(void, OpKernelContext_Failure, TF_OpKernelContext *, TF_Status *)                              \
  F(void, OpKernelConstruction_Failure, TF_OpKernelConstruction *, TF_Status *)                    \
  F(void, OpKernelConstruction_GetAttrInt32, TF_OpKernelConstruction *, const char *, int32_t *,   \
    TF_Status *)                                                                                   \
  F(void, OpKernelConstruction_GetAttrSize, TF_OpKernelConstruction *, const char *, int32_t *,    \
    int32_t *, TF_Status *)                                                                        \
  F(void, OpKernelConstruction_GetAttrInt32List, TF_OpKernelConstruction *, const char *,          \
    int32_t *, int, TF_Status *)                                                                   \
  F(void, OpKernelConstruction_GetAttrBool, TF_OpKernelConstruction *, const char *,               \
    unsigned char *, TF_Status *)                                                                  \
  F(void, OpKernelConstruction_GetAttrString, TF_OpKernelConstruction *, const char *, char *,     \
    size_t, TF_Status *)                                                                           \
  F(TF_OpDefinitionBuilder *, NewOpDefinitionBuilder, const char *)                                \
  F(void, OpDefinitionBuilderAddAttr, TF_OpDefinitionBuilder *, const char *)                      \
  F(void, OpDefinitionBuilderAddInput, TF_OpDefinitionBuilder *, const char *)                     \
  F(void, OpDefinitionBuilderAddOutput, TF_OpDefinitionBuilder *, const char *)                    \
  F(void, OpDefinitionBuilderSetShapeInferenceFunction, TF_OpDefinitionBuilder *,                  \
    void (*)(TF_ShapeInferenceContext *, TF_Status *))                                             \
  F(void, ShapeInferenceContextSetUnknownShape, TF_ShapeInferenceContext *, TF_Status *)           \
  F(void, RegisterOpDefinition, TF_OpDefinitionBuilder *, TF_Status *)                             \
  F(TF_KernelBuilder *, NewKernelBuilder, const char *, const char *,                              \
    void *(*)(TF_OpKernelConstruction *), void (*)(void *, TF_OpKernelContext *), void (*)(void *)) \
  F(void, RegisterKernelBuilder, const char *, TF_KernelBuilder *, TF_Status *)

static struct {
#define DECLARE(result, name, ...) result (*name)(__VA_ARGS__);
  TENSORFLOW_FUNCTIONS(DECLARE)
} tf;

static bool find_tensorflow(void) {
#ifdef __APPLE__
  const char *name = "@rpath/libtensorflow_cc.2.dylib";
#else
  const char *name = "libtensorflow_cc.so.2";
#endif
  // A handle also finds the symbols of the libraries that this one needs.
  void *library = dlopen(name, RTLD_LAZY | RTLD_NOLOAD);
#define FIND(result, name, ...) &&(tf.name = (result(*)(__VA_ARGS__))dlsym(library, "TF_" #name))
  return library TENSORFLOW_FUNCTIONS(FIND);
}

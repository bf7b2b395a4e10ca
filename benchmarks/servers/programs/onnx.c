// A Triton backend that runs an ONNX model through ONNX Runtime's C API, with a session for each instance.
// It loads version 1's model.onnx. It is compiled with THREADS, the size of a session's pool, defined.
// The requests of one call are joined along their first axis. Unbatched, Triton gives one at a time.
#include <onnxruntime_c_api.h>
#include <stdio.h>
#include <stdlib.h>

#include "triton_backend.h"

enum { MAX_TENSORS = 8, MAX_RANK = 8, MAX_REQUESTS = 256 };

typedef struct {
  OrtSession *session;
  size_t inputs, outputs;
  char *input_names[MAX_TENSORS], *output_names[MAX_TENSORS];
} State;

static const OrtApi *ort;
static OrtEnv *environment;
static OrtAllocator *allocator;

// A benchmark has no use for a peer that goes on after a failure.
static void must(OrtStatus *status) {
  if (!status) return;
  fprintf(stderr, "ONNX Runtime: %s\n", ort->GetErrorMessage(status));
  exit(1);
}

static void must_triton(Error *error) {
  if (!error) return;
  fprintf(stderr, "Triton: %s\n", TRITONSERVER_ErrorMessage(error));
  exit(1);
}

__attribute__((constructor)) static void open_runtime(void) {
  ort = OrtGetApiBase()->GetApi(ORT_API_VERSION);
  must(ort->CreateEnv(ORT_LOGGING_LEVEL_ERROR, "triton", &environment));
  must(ort->DisableTelemetryEvents(environment));
  must(ort->GetAllocatorWithDefaultOptions(&allocator));
}

Error *TRITONBACKEND_ModelInstanceInitialize(Instance *instance) {
  State *state = calloc(1, sizeof *state);
  Model *model;
  int kind;
  const char *folder;
  char file[4096];
  TRY(TRITONBACKEND_ModelInstanceModel(instance, &model));
  TRY(TRITONBACKEND_ModelRepository(model, &kind, &folder));
  snprintf(file, sizeof file, "%s/1/model.onnx", folder);

  OrtSessionOptions *options;
  must(ort->CreateSessionOptions(&options));
  must(ort->SetIntraOpNumThreads(options, THREADS));
  must(ort->CreateSession(environment, file, options, &state->session));
  ort->ReleaseSessionOptions(options);
  must(ort->SessionGetInputCount(state->session, &state->inputs));
  must(ort->SessionGetOutputCount(state->session, &state->outputs));
  for (size_t index = 0; index < state->inputs; index++)
    must(ort->SessionGetInputName(state->session, index, allocator, &state->input_names[index]));
  for (size_t index = 0; index < state->outputs; index++)
    must(ort->SessionGetOutputName(state->session, index, allocator, &state->output_names[index]));
  return TRITONBACKEND_ModelInstanceSetState(instance, state);
}

// One input of all the requests, as one tensor. It leaves each request's number of rows in `rows`.
static OrtValue *join(const char *name, Request **requests, uint32_t count, int64_t *rows) {
  Input *inputs[MAX_REQUESTS];
  uint32_t chunks[MAX_REQUESTS], rank = 0;
  uint64_t sizes[MAX_REQUESTS];
  int64_t joined[MAX_RANK], total = 0;
  int datatype = 0;
  for (uint32_t index = 0; index < count; index++) {
    const int64_t *shape;
    must_triton(TRITONBACKEND_RequestInput(requests[index], name, &inputs[index]));
    must_triton(TRITONBACKEND_InputProperties(inputs[index], NULL, &datatype, &shape, &rank, &sizes[index],
                                              &chunks[index]));
    memcpy(joined, shape, rank * sizeof *shape);
    total += rows[index] = shape[0];
  }
  joined[0] = total;

  OrtValue *tensor;
  char *data;
  int type = datatype == TYPE_INT64 ? ONNX_TENSOR_ELEMENT_DATA_TYPE_INT64 : ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT;
  must(ort->CreateTensorAsOrtValue(allocator, joined, rank, type, &tensor));
  must(ort->GetTensorMutableData(tensor, (void **)&data));
  for (uint32_t index = 0; index < count; data += sizes[index++])
    must_triton(gather(inputs[index], chunks[index], data));
  return tensor;
}

// Gives each response its own rows of one output.
static void split(const char *name, OrtValue *tensor, Response **responses, uint32_t count, const int64_t *rows) {
  OrtTensorTypeAndShapeInfo *info;
  ONNXTensorElementDataType type;
  size_t rank, values;
  int64_t shape[MAX_RANK];
  char *data;
  must(ort->GetTensorTypeAndShape(tensor, &info));
  must(ort->GetTensorElementType(info, &type));
  must(ort->GetDimensionsCount(info, &rank));
  must(ort->GetDimensions(info, shape, rank));
  must(ort->GetTensorShapeElementCount(info, &values));
  ort->ReleaseTensorTypeAndShapeInfo(info);
  must(ort->GetTensorMutableData(tensor, (void **)&data));

  int integers = type == ONNX_TENSOR_ELEMENT_DATA_TYPE_INT64;
  size_t row_size = values / shape[0] * (integers ? sizeof(int64_t) : sizeof(float));
  for (uint32_t index = 0; index < count; data += rows[index++] * row_size) {
    Output *output;
    void *buffer;
    int memory = MEMORY_CPU;
    int64_t device = 0;
    shape[0] = rows[index];
    must_triton(TRITONBACKEND_ResponseOutput(responses[index], &output, name, integers ? TYPE_INT64 : TYPE_FP32,
                                             shape, rank));
    must_triton(TRITONBACKEND_OutputBuffer(output, &buffer, rows[index] * row_size, &memory, &device));
    memcpy(buffer, data, rows[index] * row_size);
  }
}

Error *TRITONBACKEND_ModelInstanceExecute(Instance *instance, Request **requests, uint32_t count) {
  State *state;
  OrtValue *inputs[MAX_TENSORS], *outputs[MAX_TENSORS] = {NULL};
  Response *responses[MAX_REQUESTS];
  int64_t rows[MAX_REQUESTS];
  TRY(TRITONBACKEND_ModelInstanceState(instance, (void **)&state));
  for (size_t index = 0; index < state->inputs; index++)
    inputs[index] = join(state->input_names[index], requests, count, rows);
  must(ort->Run(state->session, NULL, (const char **)state->input_names, (const OrtValue **)inputs, state->inputs,
                (const char **)state->output_names, state->outputs, outputs));

  for (uint32_t index = 0; index < count; index++)
    must_triton(TRITONBACKEND_ResponseNew(&responses[index], requests[index]));
  for (size_t index = 0; index < state->outputs; index++) {
    split(state->output_names[index], outputs[index], responses, count, rows);
    ort->ReleaseValue(outputs[index]);
  }
  for (size_t index = 0; index < state->inputs; index++) ort->ReleaseValue(inputs[index]);
  for (uint32_t index = 0; index < count; index++) {
    discard(TRITONBACKEND_ResponseSend(responses[index], RESPONSE_FINAL, NULL));
    discard(TRITONBACKEND_RequestRelease(requests[index], RELEASE_ALL));
  }
  return NULL;
}

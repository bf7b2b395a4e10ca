// A Triton backend that computes y = x + 1 on float tensors in host memory.
#include "triton_backend.h"

static Error *answer(Request *request, Response *response) {
  Input *x;
  int datatype;
  const int64_t *shape;
  uint32_t rank, chunks;
  uint64_t size;
  TRY(TRITONBACKEND_RequestInput(request, "x", &x));
  TRY(TRITONBACKEND_InputProperties(x, NULL, &datatype, &shape, &rank, &size, &chunks));

  Output *y;
  void *buffer;
  int memory = MEMORY_CPU;
  int64_t device = 0;
  TRY(TRITONBACKEND_ResponseOutput(response, &y, "y", datatype, shape, rank));
  TRY(TRITONBACKEND_OutputBuffer(y, &buffer, size, &memory, &device));
  TRY(gather(x, chunks, buffer));

  float *values = buffer;
  for (size_t index = 0; index < size / sizeof *values; index++) values[index] += 1.0f;
  return NULL;
}

Error *TRITONBACKEND_ModelInstanceExecute(Instance *instance, Request **requests, uint32_t count) {
  for (Request **request = requests; request < requests + count; request++) {
    Response *response;
    Error *error = TRITONBACKEND_ResponseNew(&response, *request);
    if (!error) {
      error = answer(*request, response);
      discard(TRITONBACKEND_ResponseSend(response, RESPONSE_FINAL, error));
    }
    discard(error);
    discard(TRITONBACKEND_RequestRelease(*request, RELEASE_ALL));
  }
  return NULL;
}

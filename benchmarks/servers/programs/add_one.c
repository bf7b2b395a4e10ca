// A Triton backend that computes y = x + 1 on float tensors in host memory.
// The PyTriton wheel has no headers, so the part of the backend API that it uses is declared here.
#include <stddef.h>
#include <stdint.h>
#include <string.h>

typedef struct Error Error;
typedef struct Instance Instance;
typedef struct Request Request;
typedef struct Response Response;
typedef struct Input Input;
typedef struct Output Output;

enum { MEMORY_CPU = 0, RESPONSE_FINAL = 1, RELEASE_ALL = 1 };

Error *TRITONBACKEND_RequestInput(Request *, const char *name, Input **);
Error *TRITONBACKEND_RequestRelease(Request *, uint32_t flags);
Error *TRITONBACKEND_InputProperties(Input *, const char **name, int *datatype, const int64_t **shape,
                                     uint32_t *rank, uint64_t *size, uint32_t *chunks);
Error *TRITONBACKEND_InputBuffer(Input *, uint32_t index, const void **chunk, uint64_t *size, int *memory,
                                 int64_t *device);
Error *TRITONBACKEND_ResponseNew(Response **, Request *);
Error *TRITONBACKEND_ResponseOutput(Response *, Output **, const char *name, int datatype,
                                    const int64_t *shape, uint32_t rank);
Error *TRITONBACKEND_ResponseSend(Response *, uint32_t flags, Error *);
Error *TRITONBACKEND_OutputBuffer(Output *, void **buffer, uint64_t size, int *memory, int64_t *device);
void TRITONSERVER_ErrorDelete(Error *);

#define TRY(call)                \
  do {                           \
    Error *failure = (call);     \
    if (failure) return failure; \
  } while (0)

// An input arrives in chunks, which may end in the middle of a float.
static Error *gather(Input *input, uint32_t chunks, char *destination) {
  for (uint32_t index = 0; index < chunks; index++) {
    const void *chunk;
    uint64_t size;
    int memory = MEMORY_CPU;
    int64_t device = 0;
    TRY(TRITONBACKEND_InputBuffer(input, index, &chunk, &size, &memory, &device));
    memcpy(destination, chunk, size);
    destination += size;
  }
  return NULL;
}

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

static void discard(Error *error) {
  if (error) TRITONSERVER_ErrorDelete(error);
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

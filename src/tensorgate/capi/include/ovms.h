/* Tensorgate's C API, compatible with that of OpenVINO Model Server.
 *
 * A function that returns OVMS_Status* returns NULL on success. Anything else is an error, which the caller
 * frees with OVMS_StatusDelete. A failed call leaves its out-parameters alone.
 *
 * Every pointer is required unless noted, but the functions that return void accept NULL. Names, shapes and
 * settings are copied. Any thread may call any function; only do not change or delete an object while
 * another thread is using it.
 */
#ifndef TENSORGATE_OVMS_H
#define TENSORGATE_OVMS_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#define OVMS_API_VERSION_MAJOR 1
#define OVMS_API_VERSION_MINOR 3

typedef struct OVMS_InferenceRequest_ OVMS_InferenceRequest;
typedef struct OVMS_InferenceResponse_ OVMS_InferenceResponse;
typedef struct OVMS_Metadata_ OVMS_Metadata;
typedef struct OVMS_ModelsSettings_ OVMS_ModelsSettings;
typedef struct OVMS_ServableMetadata_ OVMS_ServableMetadata;
typedef struct OVMS_Server_ OVMS_Server;
typedef struct OVMS_ServerSettings_ OVMS_ServerSettings;
typedef struct OVMS_Status_ OVMS_Status;

/* Tensors may be floats, integers of 8 bits or more, BOOL (a byte each) or STRING (a std::string each). */
typedef enum OVMS_DataType_enum {
    OVMS_DATATYPE_BF16 = 0,
    OVMS_DATATYPE_FP64 = 1,
    OVMS_DATATYPE_FP32 = 2,
    OVMS_DATATYPE_FP16 = 3,
    OVMS_DATATYPE_I64 = 4,
    OVMS_DATATYPE_I32 = 5,
    OVMS_DATATYPE_I16 = 6,
    OVMS_DATATYPE_I8 = 7,
    OVMS_DATATYPE_I4 = 8,
    OVMS_DATATYPE_U64 = 9,
    OVMS_DATATYPE_U32 = 10,
    OVMS_DATATYPE_U16 = 11,
    OVMS_DATATYPE_U8 = 12,
    OVMS_DATATYPE_U4 = 13,
    OVMS_DATATYPE_U1 = 14,
    OVMS_DATATYPE_BOOL = 15,
    OVMS_DATATYPE_CUSTOM = 16,
    OVMS_DATATYPE_UNDEFINED = 17,
    OVMS_DATATYPE_DYNAMIC = 18,
    OVMS_DATATYPE_MIXED = 19,
    OVMS_DATATYPE_Q78 = 20,
    OVMS_DATATYPE_BIN = 21,
    OVMS_DATATYPE_STRING = 22,
    OVMS_DATATYPE_END = 23
} OVMS_DataType;

/* Only CPU buffers, with device 0, can be used. */
typedef enum OVMS_BufferType_enum {
    OVMS_BUFFERTYPE_CPU = 0,
    OVMS_BUFFERTYPE_CPU_PINNED = 1,
    OVMS_BUFFERTYPE_GPU = 2,
    OVMS_BUFFERTYPE_OPENCL = 3,
    OVMS_BUFFERTYPE_VASURFACE_Y = 4,
    OVMS_BUFFERTYPE_VASURFACE_UV = 5,
    OVMS_BUFFERTYPE_HDDL = 6
} OVMS_BufferType;

typedef enum OVMS_ServableState_enum {
    OVMS_STATE_BEGIN = 0,
    OVMS_STATE_LOADING = 1,
    OVMS_STATE_AVAILABLE = 2,
    OVMS_STATE_UNLOADING = 3,
    OVMS_STATE_RETIRED = 4,
    OVMS_STATE_LOADING_FAILED = 5
} OVMS_ServableState;

typedef enum OVMS_LogLevel_enum {
    OVMS_LOG_TRACE = 0,
    OVMS_LOG_DEBUG = 1,
    OVMS_LOG_INFO = 2,
    OVMS_LOG_WARNING = 3,
    OVMS_LOG_ERROR = 4
} OVMS_LogLevel;

OVMS_Status* OVMS_ApiVersion(uint32_t* major, uint32_t* minor);

/* ---- Statuses ---- */

OVMS_Status* OVMS_StatusCode(OVMS_Status* status, uint32_t* code);
/* The text lives as long as the status. */
OVMS_Status* OVMS_StatusDetails(OVMS_Status* status, const char** details);
void OVMS_StatusDelete(OVMS_Status* status);

/* ---- Settings ----
 * Each stands for a flag of `tensorgate ovms`, and is checked at the start. With no port, nothing listens. */

OVMS_Status* OVMS_ServerSettingsNew(OVMS_ServerSettings** settings);
void OVMS_ServerSettingsDelete(OVMS_ServerSettings* settings);

OVMS_Status* OVMS_ServerSettingsSetGrpcPort(OVMS_ServerSettings* settings, uint32_t port);
OVMS_Status* OVMS_ServerSettingsSetGrpcBindAddress(OVMS_ServerSettings* settings, const char* hosts);
OVMS_Status* OVMS_ServerSettingsSetGrpcChannelArguments(OVMS_ServerSettings* settings, const char* pairs);
OVMS_Status* OVMS_ServerSettingsSetRestPort(OVMS_ServerSettings* settings, uint32_t port);
OVMS_Status* OVMS_ServerSettingsSetRestBindAddress(OVMS_ServerSettings* settings, const char* hosts);
OVMS_Status* OVMS_ServerSettingsSetFileSystemPollWaitSeconds(OVMS_ServerSettings* settings, uint32_t seconds);
OVMS_Status* OVMS_ServerSettingsSetSequenceCleanerPollWaitMinutes(OVMS_ServerSettings* settings,
                                                                  uint32_t minutes);
OVMS_Status* OVMS_ServerSettingsSetCacheDir(OVMS_ServerSettings* settings, const char* path);
OVMS_Status* OVMS_ServerSettingsSetCpuExtensionPath(OVMS_ServerSettings* settings, const char* path);
OVMS_Status* OVMS_ServerSettingsSetLogLevel(OVMS_ServerSettings* settings, OVMS_LogLevel level);
OVMS_Status* OVMS_ServerSettingsSetLogPath(OVMS_ServerSettings* settings, const char* path);

/* These are accepted, and have no effect. */
OVMS_Status* OVMS_ServerSettingsSetAllowedLocalMediaPath(OVMS_ServerSettings* settings, const char* path);
OVMS_Status* OVMS_ServerSettingsSetAllowedMediaDomains(OVMS_ServerSettings* settings, const char* domains);
OVMS_Status* OVMS_ServerSettingsSetGrpcWorkers(OVMS_ServerSettings* settings, uint32_t count);
OVMS_Status* OVMS_ServerSettingsSetGrpcMaxThreads(OVMS_ServerSettings* settings, uint32_t count);
OVMS_Status* OVMS_ServerSettingsSetGrpcMemoryQuota(OVMS_ServerSettings* settings, size_t bytes);
OVMS_Status* OVMS_ServerSettingsSetRestWorkers(OVMS_ServerSettings* settings, uint32_t count);
OVMS_Status* OVMS_ServerSettingsSetCustomNodeResourcesCleanerIntervalSeconds(OVMS_ServerSettings* settings,
                                                                             uint32_t seconds);

OVMS_Status* OVMS_ModelsSettingsNew(OVMS_ModelsSettings** settings);
void OVMS_ModelsSettingsDelete(OVMS_ModelsSettings* settings);
OVMS_Status* OVMS_ModelsSettingsSetConfigPath(OVMS_ModelsSettings* settings, const char* path);

/* ---- The server ---- */

/* A process has one server, so every call gives the same pointer. */
OVMS_Status* OVMS_ServerNew(OVMS_Server** server);
/* Returns once every model has been tried. A bad config file fails the start, and a bad model does not. */
OVMS_Status* OVMS_ServerStartFromConfigurationFile(OVMS_Server* server, OVMS_ServerSettings* settings,
                                                   OVMS_ModelsSettings* models);
/* Lets accepted calls finish, and stops the server. It can be started again. Exiting does this too. */
void OVMS_ServerDelete(OVMS_Server* server);

OVMS_Status* OVMS_ServerLive(OVMS_Server* server, bool* live);
OVMS_Status* OVMS_ServerReady(OVMS_Server* server, bool* ready);
/* Here and below, version 0 is the highest that is available. */
OVMS_Status* OVMS_GetServableState(OVMS_Server* server, const char* name, int64_t version,
                                   OVMS_ServableState* state);

/* A JSON object with the strings "name", "version" and "ov_version". */
OVMS_Status* OVMS_ServerMetadata(OVMS_Server* server, OVMS_Metadata** metadata);
OVMS_Status* OVMS_ServerMetadataDelete(OVMS_Metadata* metadata);
/* Free the text from these two with OVMS_StringFree. `size` does not count its final zero byte. */
OVMS_Status* OVMS_SerializeMetadataToString(OVMS_Metadata* metadata, const char** json, size_t* size);
OVMS_Status* OVMS_MetadataFieldByPointer(OVMS_Metadata* metadata, const char* pointer, const char** value,
                                         size_t* size);
void OVMS_StringFree(const char* text);

/* ---- What a model or pipeline takes and gives ----
 * A snapshot, with tensors in name order. It owns all that it hands out. A free dimension has -1 for both
 * bounds. */

OVMS_Status* OVMS_GetServableMetadata(OVMS_Server* server, const char* name, int64_t version,
                                      OVMS_ServableMetadata** metadata);
void OVMS_ServableMetadataDelete(OVMS_ServableMetadata* metadata);
OVMS_Status* OVMS_ServableMetadataInputCount(OVMS_ServableMetadata* metadata, uint32_t* count);
OVMS_Status* OVMS_ServableMetadataOutputCount(OVMS_ServableMetadata* metadata, uint32_t* count);
OVMS_Status* OVMS_ServableMetadataInput(OVMS_ServableMetadata* metadata, uint32_t index, const char** name,
                                        OVMS_DataType* type, size_t* rank, int64_t** lows, int64_t** highs);
OVMS_Status* OVMS_ServableMetadataOutput(OVMS_ServableMetadata* metadata, uint32_t index, const char** name,
                                         OVMS_DataType* type, size_t* rank, int64_t** lows, int64_t** highs);

/* ---- Requests ----
 * Buffers stay the caller's, and must last until the inference is complete. They are checked when it begins.
 * To replace a tensor's buffer, remove the old one first. */

OVMS_Status* OVMS_InferenceRequestNew(OVMS_InferenceRequest** request, OVMS_Server* server, const char* name,
                                      int64_t version);
void OVMS_InferenceRequestDelete(OVMS_InferenceRequest* request);

/* `shape` may be NULL when `rank` is 0, and `data` when `bytes` is. */
OVMS_Status* OVMS_InferenceRequestAddInput(OVMS_InferenceRequest* request, const char* name,
                                           OVMS_DataType type, const int64_t* shape, size_t rank);
OVMS_Status* OVMS_InferenceRequestInputSetData(OVMS_InferenceRequest* request, const char* name,
                                               const void* data, size_t bytes, OVMS_BufferType memory,
                                               uint32_t device);
OVMS_Status* OVMS_InferenceRequestInputRemoveData(OVMS_InferenceRequest* request, const char* name);
OVMS_Status* OVMS_InferenceRequestRemoveInput(OVMS_InferenceRequest* request, const char* name);

/* An output that is added is written into the caller's buffer. The response still holds every output. */
OVMS_Status* OVMS_InferenceRequestAddOutput(OVMS_InferenceRequest* request, const char* name,
                                            OVMS_DataType type, const int64_t* shape, size_t rank);
OVMS_Status* OVMS_InferenceRequestOutputSetData(OVMS_InferenceRequest* request, const char* name,
                                                const void* data, size_t bytes, OVMS_BufferType memory,
                                                uint32_t device);
OVMS_Status* OVMS_InferenceRequestOutputRemoveData(OVMS_InferenceRequest* request, const char* name);
OVMS_Status* OVMS_InferenceRequestRemoveOutput(OVMS_InferenceRequest* request, const char* name);

/* Parameters have no effect on inference. */
OVMS_Status* OVMS_InferenceRequestAddParameter(OVMS_InferenceRequest* request, const char* name,
                                               OVMS_DataType type, const void* data, size_t bytes);
OVMS_Status* OVMS_InferenceRequestRemoveParameter(OVMS_InferenceRequest* request, const char* name);

/* Gets a response and 0, or NULL and 1. `context` may be NULL. */
typedef void (*OVMS_InferenceRequestCompletionCallback_t)(OVMS_InferenceResponse* response, uint32_t failed,
                                                          void* context);
OVMS_Status* OVMS_InferenceRequestSetCompletionCallback(OVMS_InferenceRequest* request,
                                                        OVMS_InferenceRequestCompletionCallback_t callback,
                                                        void* context);

/* ---- Inference ---- */

/* If the request has a callback, that is called too, with the same response: delete it only once. */
OVMS_Status* OVMS_Inference(OVMS_Server* server, OVMS_InferenceRequest* request,
                            OVMS_InferenceResponse** response);
/* Unless this fails, the callback is called once, on another thread, and owns the response. */
OVMS_Status* OVMS_InferenceAsync(OVMS_Server* server, OVMS_InferenceRequest* request);

/* A response outlives its request and the server. Its outputs are in name order, and it owns all that it
 * hands out, except the caller's own buffers. */
void OVMS_InferenceResponseDelete(OVMS_InferenceResponse* response);
OVMS_Status* OVMS_InferenceResponseOutputCount(OVMS_InferenceResponse* response, uint32_t* count);
OVMS_Status* OVMS_InferenceResponseOutput(OVMS_InferenceResponse* response, uint32_t index, const char** name,
                                          OVMS_DataType* type, const int64_t** shape, size_t* rank,
                                          const void** data, size_t* bytes, OVMS_BufferType* memory,
                                          uint32_t* device);
/* A response has no parameters. */
OVMS_Status* OVMS_InferenceResponseParameterCount(OVMS_InferenceResponse* response, uint32_t* count);
OVMS_Status* OVMS_InferenceResponseParameter(OVMS_InferenceResponse* response, uint32_t index,
                                             OVMS_DataType* type, const void** data);

/* ---- Not implemented ----
 * These exchange objects of OpenVINO's, OpenCL's or VA's own. They link, and return a status that says so. */

OVMS_Status* OVMS_ServableMetadataInfo(OVMS_ServableMetadata* metadata, const void** info);
OVMS_Status* OVMS_GetServableContext(OVMS_Server* server, const char* name, int64_t version, void** context);
/* NULL, which asks for no display, succeeds. */
OVMS_Status* OVMS_ServerSetGlobalVADisplay(OVMS_Server* server, void* display);

#ifdef __cplusplus
}
#endif

#endif

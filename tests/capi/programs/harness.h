/* For C and C++. A failed expectation prints its place and ends the program. */
#include <ovms.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define CPU OVMS_BUFFERTYPE_CPU
#define FP32 OVMS_DATATYPE_FP32

#define EXPECT(truth) ((truth) ? (void)0 : give_up(__LINE__, #truth, "is false"))
#define OK(call) expect_status(__LINE__, #call, call, 0, "")
#define FAILS(call, code, words) expect_status(__LINE__, #call, call, code, words)

static inline void give_up(int line, const char* what, const char* why) {
    fprintf(stderr, "line %d: %s: %s\n", line, what, why);
    _Exit(1);
}

static inline void expect_status(int line, const char* what, OVMS_Status* status, uint32_t expected,
                                 const char* words) {
    uint32_t code = 0;
    const char* details = "it succeeded";
    if (status) OVMS_StatusCode(status, &code), OVMS_StatusDetails(status, &details);
    if (code != expected || !strstr(details, words)) {
        fprintf(stderr, "status %u\n", code);
        give_up(line, what, details);
    }
    OVMS_StatusDelete(status);
}

static inline OVMS_Server* server(void) {
    OVMS_Server* only;
    OK(OVMS_ServerNew(&only));
    return only;
}

static inline OVMS_ServerSettings* new_settings(void) {
    OVMS_ServerSettings* settings;
    OK(OVMS_ServerSettingsNew(&settings));
    OK(OVMS_ServerSettingsSetLogLevel(settings, OVMS_LOG_WARNING));
    OK(OVMS_ServerSettingsSetGrpcBindAddress(settings, "127.0.0.1"));
    OK(OVMS_ServerSettingsSetRestBindAddress(settings, "127.0.0.1"));
    return settings;
}

/* Deletes the settings. */
static inline OVMS_Status* start(const char* config, OVMS_ServerSettings* settings) {
    OVMS_ModelsSettings* models;
    OK(OVMS_ModelsSettingsNew(&models));
    OK(OVMS_ModelsSettingsSetConfigPath(models, config));
    OVMS_Status* status = OVMS_ServerStartFromConfigurationFile(server(), settings, models);
    OVMS_ModelsSettingsDelete(models);
    OVMS_ServerSettingsDelete(settings);
    return status;
}

typedef struct {
    const char* name;
    OVMS_DataType type;
    const int64_t* shape;
    size_t rank;
    const void* data;
    size_t bytes;
} Output;

static inline Output output(OVMS_InferenceResponse* response, uint32_t index) {
    Output o;
    OVMS_BufferType memory;
    uint32_t device;
    OK(OVMS_InferenceResponseOutput(response, index, &o.name, &o.type, &o.shape, &o.rank, &o.data, &o.bytes,
                                    &memory, &device));
    EXPECT(memory == CPU && device == 0);
    return o;
}

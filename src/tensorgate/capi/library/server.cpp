// Settings, starting and stopping. Settings are collected as the flags of `tensorgate ovms`.
#include <map>

#include "python.hpp"

using Flags = std::map<std::string, std::string>;

struct OVMS_ServerSettings_ : Flags {};
struct OVMS_ModelsSettings_ : Flags {};
struct OVMS_Server_ {};  // its state is in Python

namespace {

template <typename Settings>
OVMS_Status* make(Settings** settings) {
    return guarded([&] {
        NEED(settings);
        *settings = new Settings;
    });
}

OVMS_Status* set(Flags* settings, const char* flag, const char* value) {
    return guarded([&] {
        NEED(settings), NEED(value);
        (*settings)[flag] = value;
    });
}

OVMS_Status* set(Flags* settings, const char* flag, size_t value) {
    return guarded([&] {
        NEED(settings);
        (*settings)[flag] = std::to_string(value);
    });
}

OVMS_Status* ask(OVMS_Server* server, const char* question, bool* answer) {
    return guarded([&] {
        NEED(server), NEED(answer);
        *answer = false;
        if (!python::loaded()) return;
        python::Gil gil;
        *answer = python::call(question, nullptr).get() == Py_True;
    });
}

}  // namespace

OVMS_Status* OVMS_ServerSettingsNew(OVMS_ServerSettings** settings) { return make(settings); }
OVMS_Status* OVMS_ModelsSettingsNew(OVMS_ModelsSettings** settings) { return make(settings); }
void OVMS_ServerSettingsDelete(OVMS_ServerSettings* settings) { delete settings; }
void OVMS_ModelsSettingsDelete(OVMS_ModelsSettings* settings) { delete settings; }

#define SETTER(Name, Type, flag)                                                           \
    OVMS_Status* OVMS_ServerSettingsSet##Name(OVMS_ServerSettings* settings, Type value) { \
        return set(settings, flag, value);                                                 \
    }

SETTER(AllowedLocalMediaPath, const char*, "allowed_local_media_path")
SETTER(AllowedMediaDomains, const char*, "allowed_media_domains")
SETTER(CacheDir, const char*, "cache_dir")
SETTER(CpuExtensionPath, const char*, "cpu_extension")
SETTER(CustomNodeResourcesCleanerIntervalSeconds, uint32_t, "custom_node_resources_cleaner_interval_seconds")
SETTER(FileSystemPollWaitSeconds, uint32_t, "file_system_poll_wait_seconds")
SETTER(GrpcBindAddress, const char*, "grpc_bind_address")
SETTER(GrpcChannelArguments, const char*, "grpc_channel_arguments")
SETTER(GrpcMaxThreads, uint32_t, "grpc_max_threads")
SETTER(GrpcMemoryQuota, size_t, "grpc_memory_quota")
SETTER(GrpcPort, uint32_t, "port")
SETTER(GrpcWorkers, uint32_t, "grpc_workers")
SETTER(LogPath, const char*, "log_path")
SETTER(RestBindAddress, const char*, "rest_bind_address")
SETTER(RestPort, uint32_t, "rest_port")
SETTER(RestWorkers, uint32_t, "rest_workers")
SETTER(SequenceCleanerPollWaitMinutes, uint32_t, "sequence_cleaner_poll_wait_minutes")

OVMS_Status* OVMS_ServerSettingsSetLogLevel(OVMS_ServerSettings* settings, OVMS_LogLevel level) {
    static const char* const NAMES[] = {"TRACE", "DEBUG", "INFO", "WARNING", "ERROR"};
    return guarded([&] {
        NEED(settings);
        if (unsigned(level) >= std::size(NAMES))
            fail(Code::NONEXISTENT_LOG_LEVEL, std::to_string(level) + " is not an OVMS_LogLevel");
        (*settings)["log_level"] = NAMES[level];
    });
}

OVMS_Status* OVMS_ModelsSettingsSetConfigPath(OVMS_ModelsSettings* settings, const char* path) {
    return set(settings, "config_path", path);
}

OVMS_Status* OVMS_ServerNew(OVMS_Server** server) {
    static OVMS_Server only;
    return guarded([&] {
        NEED(server);
        *server = &only;
    });
}

OVMS_Status* OVMS_ServerStartFromConfigurationFile(OVMS_Server* server, OVMS_ServerSettings* settings,
                                                   OVMS_ModelsSettings* models) {
    return guarded([&] {
        NEED(server), NEED(settings), NEED(models);
        if (models->empty())
            fail(Code::OPTIONS_USAGE_ERROR, "there is no config file; call OVMS_ModelsSettingsSetConfigPath");
        std::vector<std::string> arguments;
        for (const Flags* flags : std::initializer_list<Flags*>{settings, models})
            for (const auto& [flag, value] : *flags) arguments.push_back("--" + flag + "=" + value);
        python::load();
        python::Gil gil;
        python::call("start", "(O)",
                     python::tuple_of(arguments.data(), arguments.size(), python::to_bytes).get());
        python::stop_at_exit();
    });
}

void OVMS_ServerDelete(OVMS_Server* server) {
    if (!server || !python::loaded()) return;
    python::Gil gil;
    OVMS_StatusDelete(guarded([] { python::call("stop", nullptr); }));  // a failure has been logged
}

OVMS_Status* OVMS_ServerLive(OVMS_Server* server, bool* live) { return ask(server, "live", live); }
OVMS_Status* OVMS_ServerReady(OVMS_Server* server, bool* ready) { return ask(server, "ready", ready); }

OVMS_Status* OVMS_ServerSetGlobalVADisplay(OVMS_Server* server, void* display) {
    return guarded([&] {
        NEED(server);
        if (display) fail(Code::NOT_IMPLEMENTED, "VA surfaces are not supported; pass frames in CPU buffers");
    });
}

OVMS_Status* OVMS_GetServableContext(OVMS_Server* server, const char* name, int64_t, void** context) {
    return guarded([&] {
        NEED(server), NEED(name), NEED(context);
        fail(Code::NOT_IMPLEMENTED, "OpenCL contexts are not shared; pass tensors in CPU buffers");
    });
}

"""llama.cpp's server as the xllamacpp wheel builds it. It takes a few of llama-server's flags."""

import argparse
import signal

import xllamacpp

parser = argparse.ArgumentParser()
for flag in ("--port", "--parallel", "--ctx-size", "--threads", "--threads-http"):
    parser.add_argument(flag, type=int)
for flag in ("--model", "--host"):
    parser.add_argument(flag)
parser.add_argument("--log-disable", action="store_true")
flags = parser.parse_args()

params = xllamacpp.CommonParams()
params.model.path, params.hostnames, params.port = flags.model, [flags.host], flags.port
params.n_parallel, params.n_ctx, params.n_threads_http = flags.parallel, flags.ctx_size, flags.threads_http
params.cpuparams.n_threads = params.cpuparams_batch.n_threads = flags.threads
if flags.log_disable:
    params.verbosity = 0
server = xllamacpp.Server(params)
signal.signal(signal.SIGTERM, signal.SIG_DFL)
signal.pause()

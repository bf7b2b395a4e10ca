-- Posts one body over and over, and counts the replies of the wrong status or size.
-- Arguments: the body's file, and the size of a reply that is known to be right.
local ffi = require("ffi")
ffi.cdef("typedef struct { long s, ns; } moment; int clock_gettime(int clock, moment *now);")
local moment, MONOTONIC = ffi.new("moment"), 1
local worker, size

local function now()
  ffi.C.clock_gettime(MONOTONIC, moment)
  return tonumber(moment.s) + tonumber(moment.ns) / 1e9
end

function setup(thread)
  worker = thread
end

function init(args)
  wrk.method = "POST"
  wrk.body = assert(io.open(args[1], "rb")):read("*a")
  size = tonumber(args[2])
  wrong, began = 0, now()
  ended = began
end

function response(status, _, body)
  ended = now()
  -- Batching may change a float's last digits, and with them the length of its text.
  if status ~= 200 or math.abs(#body - size) > size * 0.01 then
    wrong = wrong + 1
  end
end

function done(summary, latency)
  local errors = summary.errors
  print(string.format(
    '{"replies": %d, "wrong": %d, "seconds": %f, "p50_us": %d, "p99_us": %d}',
    summary.requests,
    worker:get("wrong") + errors.connect + errors.read + errors.write + errors.timeout,
    worker:get("ended") - worker:get("began"),
    latency:percentile(50),
    latency:percentile(99)
  ))
end

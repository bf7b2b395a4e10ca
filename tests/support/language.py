"""Graph folders that serve a language model as OVMS would, and a client for them."""

from pathlib import Path

import openai
from prometheus_client.parser import text_string_to_metric_families

from tests.support.server import PATIENCE_S

# With 8-bit activations or cache, the last digits of a logit depend on what shares its step.
EXACT = '{"KV_CACHE_PRECISION": "f32", "DYNAMIC_QUANTIZATION_GROUP_SIZE": "0"}'

LLM_GRAPH = """
input_stream: "HTTP_REQUEST_PAYLOAD:input"
output_stream: "HTTP_RESPONSE_PAYLOAD:output"
node: {
  name: "LLMExecutor"
  calculator: "HttpLLMCalculator"
  input_stream: "LOOPBACK:loopback"
  input_stream: "HTTP_REQUEST_PAYLOAD:input"
  input_side_packet: "LLM_NODE_RESOURCES:llm"
  output_stream: "LOOPBACK:loopback"
  output_stream: "HTTP_RESPONSE_PAYLOAD:output"
  input_stream_info: { tag_index: 'LOOPBACK:0', back_edge: true }
  node_options: {
    [type.googleapis.com / mediapipe.LLMCalculatorOptions]: {
      %s
    }
  }
  input_stream_handler {
    input_stream_handler: "SyncSetInputStreamHandler",
    options { [mediapipe.SyncSetInputStreamHandlerOptions.ext] { sync_set { tag_index: "LOOPBACK:0" } } }
  }
}
"""


def write_llm_graph(folder: Path, model: Path, options="", plugin_config=EXACT):
    folder.mkdir(parents=True)
    settings = f"models_path: \"{model}\", plugin_config: '{plugin_config}', {options}"
    (folder / "graph.pbtxt").write_text(LLM_GRAPH % settings)
    return folder


def openai_client(server, prefix="v1"):
    return openai.OpenAI(
        base_url=f"http://{server.address}/{prefix}",
        api_key="unused",
        max_retries=0,
        timeout=PATIENCE_S,
        http_client=openai.DefaultHttpxClient(trust_env=False),
    )


def metrics(server, model="chat"):
    families = text_string_to_metric_families(server.http.get("/metrics").text)
    samples = (sample for family in families for sample in family.samples)
    return {s.name.removeprefix("tensorgate_"): s.value for s in samples if s.labels.get("model") == model}

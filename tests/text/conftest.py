import json

import pytest

from tests.support.gguf_files import converted
from tests.support.hub_models import SMOLLM2, linked, pulled
from tests.support.language import EXACT, openai_client, write_llm_graph
from tests.support.server import serve


@pytest.fixture(scope="session")
def smollm():
    return pulled(SMOLLM2)


@pytest.fixture(scope="package")
def server(smollm, tmp_path_factory):
    """`chat` is the model as it comes, and so is `gguf`. `strict` has limits, parsers and cache eviction."""
    root = tmp_path_factory.mktemp("language")
    usual_cache = '{"DYNAMIC_QUANTIZATION_GROUP_SIZE": "0"}'  # which only some CPUs need, to be exact
    write_llm_graph(root / "chat", smollm, "enable_prefix_caching: true", usual_cache)
    thinker = linked(smollm, tmp_path_factory.mktemp("thinker") / "model", without=["chat_template.jinja"])
    template = (smollm / "chat_template.jinja").read_text() + "{{ '<think>' if enable_thinking }}"
    template = (
        "{{ tools[0].function.description if tools }}{{ messages | selectattr('tool_calls') | list or '' }}"
        + template
    )
    (thinker / "chat_template.jinja").write_text(template)
    options = """
        tool_parser: "hermes3", max_tokens_limit: 100, best_of_limit: 4
        cache_eviction_config: {
          start_size: 64, recent_size: 512, max_cache_size: 1024, kv_crush_config: { budget: 1 }
        }
        sparse_attention_config: { mode: TRISHAPE }
    """
    write_llm_graph(root / "strict", thinker, options)
    with serve(root, f"gguf={converted(SMOLLM2, 'Q8_0')}") as running:
        yield running


@pytest.fixture(scope="package")
def api(server):
    with openai_client(server) as client:
        yield client


@pytest.fixture(scope="package")
def engine(smollm):
    """OpenVINO GenAI, called directly."""
    import openvino_genai as genai

    properties = json.loads(EXACT) | {"INFERENCE_PRECISION_HINT": "f32"}
    return genai.ContinuousBatchingPipeline(smollm, genai.SchedulerConfig(), "CPU", properties)

"""Chat templates, and OVMS's graphs for language models."""

import json
from pathlib import Path

import msgspec
import pytest

from tensorgate.backends.huggingface.chat_template import ChatTemplate
from tensorgate.backends.text_generation.limits import workable
from tensorgate.backends.text_generation.settings import Decoding, graph_in
from tensorgate.config.generative import Scheduling, TextOptions
from tensorgate.config.graphs import GraphSpec
from tensorgate.core.tasks.generation import Chat, Sampling
from tensorgate.errors import ConfigError, InvalidArgument
from tensorgate.graphs.ovms_generative import translate
from tests.support.language import LLM_GRAPH

HI = [{"role": "user", "content": "Hi"}]


def render(source, messages=HI, **chat):
    return ChatTemplate(Path("/absent"), source, {"bos_token": "<s>"}).render(Chat(messages=messages, **chat))


def test_a_template_has_what_hugging_face_gives_it():
    source = (
        "{{ bos_token }}{% for m in messages %}{% generation %}{{ m | tojson }}{% endgeneration %}{% break %}"
        "{% endfor %}{{ add_generation_prompt }} {{ mood }} {{ strftime_now('%Y') | length }} {{ tools }}"
    )
    messages = [{"role": "developer", "content": "<é>"}, *HI]
    expected = '<s>{"role": "system", "content": "<é>"}False calm 4 None'
    assert render(source, messages, variables={"mood": "calm", "add_generation_prompt": False}) == expected


def test_a_calls_arguments_come_as_the_template_wants_them():
    messages = [{"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": '{"a": 1}'}}]}]
    arguments = "messages[0].tool_calls[0].function.arguments"
    assert render("{{ " + arguments + ".a }}", messages) == "1"
    assert render("{{ 'f' + " + arguments + " }}", messages) == 'f{"a": 1}'


def test_half_a_surrogate_pair_in_a_calls_arguments_stays_escaped():
    call = {"function": {"name": "f", "arguments": r'{"a": "\ud800"}'}}
    assert rb"\ud800" in render("{{ messages | tojson }}", [{"role": "x", "tool_calls": [call]}]).encode()


@pytest.mark.parametrize("listed", [5, {"default": "a"}, [{"name": "default"}]])
def test_a_malformed_list_of_templates_names_its_file(tmp_path, listed):
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"chat_template": listed}))
    with pytest.raises(ConfigError, match=r"tokenizer_config\.json"):
        ChatTemplate(tmp_path, "", {})


@pytest.mark.parametrize(
    ("source", "words"),
    [
        ("{{ messages.__class__.__mro__ }}", "unsafe"),
        ("{{ messages.append(1) }}", "unsafe"),
        ("{{ raise_exception('roles must alternate') }}", "roles must alternate"),
        ("", "no chat template"),
    ],
)
def test_a_template_may_refuse_and_cannot_leave_its_sandbox(source, words):
    with pytest.raises(InvalidArgument, match=words):
        render(source)


def test_a_message_is_never_read_as_a_template():
    assert render("{{ messages[0].content }}", [{"role": "user", "content": "{{ 6 * 7 }}"}]) == "{{ 6 * 7 }}"


def test_files_override_the_tokenizers_template_however_they_are_saved(tmp_path):
    named = [
        {"name": "default", "template": "listed"},
        {"name": "tool_use", "template": "{{ tools[0].function.name }}"},
    ]
    (tmp_path / "tokenizer_config.json").write_text(
        json.dumps({"chat_template": named}), encoding="utf-8-sig"
    )
    (tmp_path / "chat_template.jinja").write_bytes(b"\xef\xbb\xbfa\r\nb\r\n")
    template = ChatTemplate(tmp_path, "embedded", {})
    assert template.render(Chat(messages=HI)) == "a\nb"
    assert template.render(Chat(messages=HI, tools=[{"name": "f"}])) == "f"
    (tmp_path / "chat_template.jinja").write_text("\n{% if %}")
    with pytest.raises(ConfigError, match="the chat template, line 2"):
        ChatTemplate(tmp_path, "", {})


@pytest.mark.parametrize(
    "setting",
    [
        *({"typical_p": 0.9}, {"penalty_alpha": 0.6}, {"forced_eos_token_id": 0}, {"max_time": 5}),
        *(
            {"sequence_bias": [[[5], 1.0]]},
            {"guidance_scale": 2},
            {"num_beam_groups": 2},
            {"eta_cutoff": 0.1},
        ),
        *({"num_beams": 2, "do_sample": True}, {"temperature": [0, 0.2]}, {"bad_words_ids": [[]]}),
    ],
    ids=str,
)
@pytest.mark.parametrize("file", ["generation_config.json", "config.json"])
def test_a_setting_that_cannot_be_obeyed_fails_by_its_name(tmp_path, setting, file):
    (tmp_path / file).write_text(json.dumps(setting), "utf-16")
    with pytest.raises(ConfigError, match=f"{file}.*{next(iter(setting))}"):
        Decoding.of(tmp_path)


def test_settings_that_do_nothing_pass_and_a_request_comes_first(tmp_path):
    given = {"typical_p": 1.0, "forced_eos_token_id": None, "max_length": 20, "use_cache": True, "top_k": 0}
    (tmp_path / "config.json").write_text(json.dumps(given | {"do_sample": False, "eos_token_id": 7}))
    own = Decoding.of(tmp_path, top_k=40)
    assert own == Decoding(do_sample=False, top_k=0, eos_token_id=[7])
    asked = [Sampling(), Sampling(top_p=0.5), Sampling(temperature=0)]
    assert [own.under(each).do_sample for each in asked] == [False, True, False]
    assert own.under(Sampling(ignore_eos=True, stop_token_ids=[3])).end_tokens == {3}


def test_an_effort_that_a_template_would_drop_is_refused():
    with pytest.raises(InvalidArgument, match="takes no reasoning_effort"):
        render("{{ messages[0].content }}", reasoning_effort="high")


def test_a_template_that_reads_only_parts_is_given_text_as_one():
    assert render("{% for part in messages[0].content %}{{ part.text }}{% endfor %}") == "Hi"


def translated(folder, text):
    data = text if isinstance(text, bytes) else text.encode()
    return translate(GraphSpec(name="m", folder=str(folder), file="graph.pbtxt", text=data))


def test_an_llm_graph_keeps_its_options_and_ovms_defaults(tmp_path):
    text = (
        LLM_GRAPH
        % """
        models_path: "./", device: "GPU", cache_size: 2, max_num_seqs: 8, tool_parser: "phi4"
        plugin_config: '{"prompt_lookup": true, "KV_CACHE_PRECISION": "u8"}'
        draft_models_path: "small", draft_cache_size: 1
        cache_eviction_config: { start_size: 32, recent_size: 64, max_cache_size: 256, aggregation_mode: SUM }
    """
    )
    spec = translated(tmp_path, text)
    assert spec == translated(tmp_path, text.replace("\n", "\r\n").encode("utf-8-sig"))
    assert (spec.task, spec.location, spec.device) == ("text_generation", str(tmp_path), "GPU")
    options = msgspec.convert(spec.options, TextOptions)
    assert spec.openvino.plugin_config == {"KV_CACHE_PRECISION": "u8"}
    assert (options.prompt_lookup, options.tool_parser) == (True, "phi4")
    scheduling, draft = options.scheduling, options.draft
    assert (scheduling.cache_size, scheduling.enable_prefix_caching) == (2, False)
    assert scheduling.cache_eviction_config["aggregation_mode"] == "SUM"
    assert draft.path == str(tmp_path / "small")
    assert (draft.scheduling.cache_size, draft.scheduling.max_num_seqs) == (1, 8)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (LLM_GRAPH % "", "models_path"),
        (LLM_GRAPH % 'models_path: "absent"', "does not exist"),
        (LLM_GRAPH % 'models_path: ".", max_num_seqs: 0', "max_num_seqs"),
        (LLM_GRAPH % 'models_path: ".", cache_sise: 1', "did you mean 'cache_size'"),
        (LLM_GRAPH % 'models_path: ".", plugin_config: "{"', "plugin_config is not a JSON object"),
        (LLM_GRAPH % 'models_path: ".", pipeline_type: OMNI', "OMNI is not supported"),
        (
            'node { calculator: "HttpLLMCalculator" } node { calculator: "Other" }',
            "must be a graph's only one",
        ),
    ],
    ids=lambda value: value[-30:],
)
def test_a_generative_graph_that_cannot_run_says_why(tmp_path, text, words):
    with pytest.raises(ConfigError, match=words):
        translated(tmp_path, text)


def test_eviction_loses_the_window_that_split_prompts_break():
    eviction = {"start_size": 32, "snapkv_window_size": 8}
    for split, window in ((True, 0), (False, 8)):
        options = TextOptions(scheduling=Scheduling(cache_eviction_config=eviction, dynamic_split_fuse=split))
        assert workable("m", options).scheduling.cache_eviction_config == eviction | {
            "snapkv_window_size": window
        }


def test_a_folder_that_is_not_a_whole_export_is_refused(tmp_path):
    with pytest.raises(ConfigError, match=r"has no openvino_model\.xml"):
        graph_in(tmp_path)
    (tmp_path / "openvino_decoder_model.xml").touch()
    with pytest.raises(ConfigError, match=r"has no openvino_encoder_model\.xml"):
        graph_in(tmp_path)


def test_other_graphs_are_left_alone(tmp_path):
    assert translated(tmp_path, '# calculator: "HttpLLMCalculator"\nnode { calculator: "Other" }') is None

"""The manual's commands and client code, against real servers."""

import json
import os
import re
import sys

import numpy as np
import pytest
import tritonclient.grpc
import trustme

from tests.docs.pages import ROOT, runs
from tests.images import diffusion
from tests.support import ir_models, models
from tests.support.handlers import declare_backend
from tests.support.hub_models import (
    DINOV2,
    FIRST_PULL_S,
    MINILM_ONNX,
    RERANKER,
    SENTIMENT,
    SMOLLM2,
    WHISPER,
    pulled,
)
from tests.support.ovms import write_config
from tests.support.server import eventually, infer, serve, triton_inputs
from tests.support.voices import LJSPEECH, write_noiseless

pytestmark = pytest.mark.system  # they start servers, and type commands that need bash, curl or a compiler

ONE = {"x": np.ones((1, 1), np.float32)}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """For the examples that do not say how their server was started."""
    folder = tmp_path_factory.mktemp("shared")
    models.write(folder / "add.onnx", models.add())
    ir_models.save(folder, ir_models.horner())
    config = write_config(
        folder / "config.json",
        {"name": "add", "base_path": "add.onnx"},
        {"name": "resnet", "base_path": "add.onnx"},
        {"name": "speech", "base_path": "model.xml", "stateful": True},
    )
    with serve(config, ROOT / "examples/digits/digits.onnx", "--log-format", "json") as running:
        yield running


def outputs(reply):
    return {output["name"]: output["data"] for output in json.loads(reply)["outputs"]}


def adds_one(server, name):
    with server.client("http") as client:
        return infer(client, name, ONE).as_numpy("y").tolist() == [[2]]


@runs("README.md sh 2", "examples/digits/README.md sh", "examples/digits/README.md sh 2")
def test_the_first_call_reads_a_three(blocks, terminal):
    replies = [reply for block in blocks for reply in terminal.type(block)]
    assert [outputs(reply)["digit"] for reply in replies] == [[3], [3]]
    assert terminal.server.http.get("/ui", follow_redirects=True).is_success


@runs(
    "docs/tutorial.md#install sh",
    "docs/tutorial.md#lay-out-a-model sh",
    "docs/tutorial.md#serve-it sh",
    "docs/tutorial.md#serve-it sh 2",
    "docs/tutorial.md#release-a-version-that-would-break-clients sh",
    "docs/tutorial.md#release-a-version-that-would-break-clients console",
    "docs/tutorial.md#release-a-version-that-is-wrong python",
    "docs/tutorial.md#release-a-version-that-is-wrong sh",
    "docs/tutorial.md#release-a-version-that-is-wrong sh 2",
    "docs/tutorial.md#roll-back console",
)
def test_the_tutorial_ends_on_the_first_version(blocks, terminal):
    install, lay_out, start, call, release_2, status, code, release_3, call_again, roll_back = blocks

    def answer(block):
        (reply,) = terminal.type(block)
        return json.loads(reply)["model_version"], outputs(reply)["digit"]

    terminal.type(install)
    assert "image FP32 [-1, 8, 8]" in terminal.type(lay_out)[-1]
    terminal.type(start)
    url = f"--url http://{terminal.address}"
    assert answer(call) == ("1", [3])

    terminal.type(release_2)
    terminal.server.wait_for("version 2 is held back")
    terminal.type(status, adding=url)

    models.write(terminal.folder / "always_seven.py", code.text)
    terminal.type(release_3)
    terminal.server.wait_for("version 3 loaded")
    assert answer(call_again) == ("3", [7])

    terminal.type(roll_back, adding=url)
    assert answer(call) == ("1", [3])
    terminal.close()
    terminal.type(start)
    assert answer(call) == ("1", [3])


@runs(
    "docs/tabular.md sh",
    "examples/tabular/README.md sh",
    "examples/tabular/README.md console",
    "examples/tabular/README.md sh 2",
)
def test_the_wines_are_told_apart(blocks, terminal):
    page, start, tables, tensors = blocks
    assert json.loads(terminal.type(page)[-1]) == {"predictions": ["first", "second", "third"]}
    assert [text for text, _ in start.commands()] == [text for text, _ in page.commands()[:3]]
    terminal.type(tables)
    assert outputs(terminal.type(tensors)[0])["predict"] == ["first"]


@runs("docs/console.md sh", "docs/observability.md sh")
def test_the_console_and_the_metrics_need_no_flag(blocks, terminal):
    (metrics,) = (output for block in blocks for output in terminal.type(block))
    assert 'tensorgate_model_available{model="digits",version="1"} 1' in metrics
    assert terminal.server.http.get("/ui", follow_redirects=True).is_success


@runs("docs/connections.md sh", "docs/operations.md sh")
def test_the_probes_answer_over_either_version_of_http(blocks, terminal):
    over_http2, over_http1, index = map(json.loads, (said for each in blocks for said in terminal.type(each)))
    assert over_http2 == over_http1 == {"ready": True}
    assert [(row["name"], row["state"]) for row in index] == [("digits", "READY")]


@runs("docs/graphs.md sh")
def test_the_graph_speaks_a_word_at_a_time(blocks, terminal):
    assert re.findall(r'"word": "(\w+)"', *terminal.type(*blocks)) == ["one", "word", "at", "a", "time"]


@runs("docs/serving.md sh")
def test_sources_are_checked_and_served(blocks, terminal):
    (report,) = terminal.type(*blocks)
    assert "ranker" in report
    assert adds_one(terminal.server, "ranker")
    assert adds_one(terminal.server, "other")


@runs("docs/configuration.md json", "docs/configuration.md sh", "docs/configuration.md#reloading json")
def test_three_commands_take_the_config_file(blocks, terminal):
    config, commands, status = blocks
    models.write(terminal.folder / "config.json", config.text)
    (report,) = terminal.type(commands)
    assert "x FP32 [1:16, 2, 2, 3]" in report
    assert terminal.server.http.get("/v1/config").json()["resnet"] == status.json()["resnet"]
    assert "ovms_requests_success" in terminal.server.http.get("/metrics").text


@runs("docs/configuration.md#listing-models-and-editing-the-file sh")
def test_models_are_listed_added_and_removed(blocks, terminal):
    assert "resnet" in terminal.type(*blocks)[0]
    assert json.loads((terminal.folder / "config.json").read_text())["model_config_list"] == []


@runs(
    "docs/migrating.md#from-openvino-model-server sh",
    "docs/migrating.md#from-tensorflow-serving sh",
    "docs/migrating.md#from-triton sh",
)
def test_the_commands_that_replace_the_originals_serve(blocks, terminal):
    write_config(terminal.folder / "models/config.json", {"name": "model", "base_path": "model"})
    for block in blocks:
        terminal.type(block)
        assert adds_one(terminal.server, "model")


@runs("docs/backends.md sh")
def test_the_example_backend_solves(blocks, terminal, monkeypatch):
    """tests/backends installs the package for real. Here it is enough that its entry point is found."""
    site = terminal.folder / "examples/backend"
    declare_backend(site, "tensorgate_polynomial:BACKEND")
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join([str(site), *sys.path]))
    assert terminal.type(*blocks) == ['{"x":[-3.0,3.0]}']


@runs("docs/tensorflow-serving.md sh")
def test_curl_predicts(blocks, terminal):
    (reply,) = terminal.type(*blocks)
    assert json.loads(reply) == {"predictions": [2, 3, 6]}


@runs("docs/kserve.md python")
def test_tritonclient_infers(blocks, terminal, server, capsys):
    terminal.address = server.address
    terminal.python(*blocks)["client"].close()
    assert capsys.readouterr().out == "[[2. 2. 2.]]\n"


@runs("docs/models.md#stateful-models python")
def test_a_sequence_keeps_its_state(blocks, terminal, server):
    with server.client() as client:
        answers, send = [], client.infer
        client.infer = lambda *given, **options: answers.append(send(*given, **options).as_numpy("y").item())
        step = triton_inputs(client, {"x": np.ones(1, np.float32)})
        terminal.python(*blocks, client=client, first=step, second=step, last=step)
    assert answers == [1, 3, 7]


@runs("docs/observability.md#logs json")
def test_a_log_line_has_the_fields_shown(blocks, server):
    shown, real = blocks[0].json(), json.loads(server.wait_for("Ready on"))
    assert real.keys() == shown.keys()
    assert (real["level"], real["logger"]) == (shown["level"], shown["logger"])


@runs("docs/security.md sh", "docs/security.md#keys python")
def test_a_server_with_keys_and_tls_answers_only_with_a_key(blocks, terminal):
    commands, call = blocks
    authority = trustme.CA()
    authority.cert_pem.write_to_path("ca.crt")
    certificate = authority.issue_cert("127.0.0.1")
    certificate.cert_chain_pems[0].write_to_path("server.crt")
    certificate.private_key_pem.write_to_path("server.key")
    terminal.type(commands)
    with tritonclient.grpc.InferenceServerClient(
        terminal.address, ssl=True, root_certificates="ca.crt"
    ) as client:
        given = {"client": client, "inputs": triton_inputs(client, {"x": np.ones((1, 3, 2, 2), np.float32)})}
        terminal.python(call, key=(terminal.folder / "api.key").read_text().strip(), **given)
        with pytest.raises(tritonclient.grpc.InferenceServerException, match="UNAUTHENTICATED"):
            terminal.python(call, key="wrong", **given)


@runs("docs/memory.md sh")
def test_only_the_pinned_model_loads_at_the_start(blocks, terminal):
    terminal.type(*blocks)
    index = terminal.server.http.post("/v2/repository/index").json()
    assert [row["name"] for row in index if row.get("reason") != "dormant"] == ["search"]
    assert adds_one(terminal.server, "ranker")


@runs("docs/rollouts.md console", "docs/rollouts.md#restarts-and-several-servers sh")
def test_a_trial_is_shown_and_its_rollback_outlives_a_restart(blocks, terminal):
    def without_counts(text):
        return re.sub(r"\d+ (samples?|answered)", "", text).split()

    start, copy, *commands = blocks[0].commands()
    models.write(terminal.folder / "trained/model.onnx", models.add())
    terminal.enter(f"{start[0]} --poll-seconds 0.05 --rollout-state state")
    assert adds_one(terminal.server, "ranker")
    terminal.enter(copy[0])
    eventually(lambda: "tensorgate_rollout_on_trial{" in terminal.server.http.get("/metrics").text)
    for command, shown in commands:
        said = terminal.enter(f"{command} --url http://{terminal.address}")
        assert without_counts(said) == without_counts(shown)
    terminal.type(blocks[1], replacing={"/var/lib/tensorgate": "state"})
    assert terminal.server.http.get("/v2/models/ranker").json()["versions"] == ["1"]


@runs("docs/tuning.md sh", "docs/tuning.md#load-a-server sh", "docs/tuning.md#compare-two-servers sh")
def test_bench_sweeps_and_compares(blocks, terminal, server):
    terminal.address = server.address
    *sweeps, comparison = blocks
    for sweep in sweeps:
        # So few calls that all fit in flight. After a pause, any beyond those would fail as unsent.
        (table,) = terminal.type(sweep, adding="--seconds 0.05 --rate 500,9%")
        assert "p99" in table
        assert "500/s offered" in table
    assert "<svg" in (terminal.folder / "sweep.svg").read_text()
    np.save("pictures.npy", np.ones((3, 4), np.float32))
    (table,) = terminal.type(comparison, replacing={"old:9000": server.address, "new:9000": server.address})
    assert "Same top" in table


@runs("docs/tuning.md#tune-a-model sh")
def test_what_tune_writes_is_served(blocks, terminal):
    models.write(terminal.folder / "request.json", '{"x": [[1, 2]]}')
    # No limit on latency can be promised on a busy machine.
    terminal.type(*blocks, replacing={"--p99-ms 50": "--p99-ms 60000 --seconds 1"})
    assert adds_one(terminal.server, "model")


@runs("docs/python-models.md python", "docs/python-models.md sh", "docs/python-models.md#streams sh")
def test_a_function_answers_and_a_generator_streams(blocks, terminal):
    code, call, stream = blocks
    models.write(terminal.folder / "softmax.py", code.text)
    as_tensors, as_json = terminal.type(call)
    assert outputs(as_tensors) == {"output": json.loads(as_json)} == {"output": [0.5, 0.5]}
    assert terminal.type(stream)[0].count("data: ") == 5


@runs("docs/triton-python.md python", "docs/triton-python.md sh")
def test_a_triton_model_streams_its_words(blocks, terminal):
    models.write(terminal.folder / "models/repeat/1/model.py", blocks[0].text)
    assert re.findall(r'"word":"(\w+)"', terminal.type(blocks[1])[0]) == ["one", "at", "a", "time"]


@runs("docs/python-models.md#plain-json sh")
def test_a_function_of_records_takes_plain_json(blocks, terminal):
    assert terminal.type(blocks[0]) == ['[{"species":"setosa"}]']


@runs("examples/python/README.md sh", "examples/python/README.md sh 2")
def test_the_python_examples_answer(blocks, terminal):
    nearest, events = (reply for block in blocks for reply in terminal.type(block))
    assert ["red"] in outputs(nearest).values()
    assert events.count("data: ") == 5


@runs(
    "examples/pipeline/README.md sh",
    "examples/pipeline/README.md console",
    "examples/pipeline/README.md#the-same-crop-in-c sh",
)
def test_the_pipeline_reads_its_number_with_either_crop(blocks, terminal):
    in_python, call, in_c = blocks
    for start in (in_python, in_c):
        terminal.type(start)
        assert terminal.type(call)


@runs("examples/embedded/README.md sh")
def test_the_embedded_example_reads_a_three(blocks, terminal):
    assert re.search(r"\b3\b", *terminal.type(*blocks))


@pytest.mark.timeout(FIRST_PULL_S)
@runs("docs/openai.md sh", "docs/openai.md python")
def test_a_chat_streams(blocks, terminal, capsys):
    commands, code = blocks
    terminal.type(commands, replacing={f"hf://{SMOLLM2}": f"{SMOLLM2}={pulled(SMOLLM2)}"})
    # Greedy and short, since the page's request leaves both the words and their number to chance.
    terminal.python(
        code._replace(text=code.text.replace("stream=True", "stream=True, temperature=0, max_tokens=12"))
    )
    assert "Paris" in capsys.readouterr().out


@pytest.mark.timeout(FIRST_PULL_S)
@runs("docs/embeddings.md sh", "docs/embeddings.md python", "docs/embeddings.md#rerank sh")
def test_embeddings_and_rerank_answer(blocks, terminal):
    commands, code, rerank = blocks
    copies = {f"hf://{RERANKER}": pulled(RERANKER)}
    terminal.type(commands, copies | {"hf://sentence-transformers/all-MiniLM-L6-v2": pulled(MINILM_ONNX)})
    assert len(terminal.python(code)["vector"]) == 384
    assert [each["index"] for each in json.loads(*terminal.type(rerank))["results"]] == [1]


@pytest.mark.timeout(FIRST_PULL_S)
@runs("docs/speech.md sh", "docs/speech.md python")
def test_speech_is_spoken_and_written_down(blocks, terminal, tmp_path):
    commands, code = blocks
    write_noiseless(voice := tmp_path / "voice.onnx")
    terminal.type(commands, {f"hf://{WHISPER}": pulled(WHISPER), LJSPEECH: voice})
    assert "morning" in terminal.python(code)["text"].lower()


@pytest.mark.timeout(FIRST_PULL_S)
@runs("docs/images.md sh", "docs/images.md python")
def test_a_picture_is_made_and_edited(blocks, terminal):
    commands, code = blocks
    terminal.type(commands, {"hf://OpenVINO/stable-diffusion-v1-5-int8-ov": diffusion.made() / "export"})
    assert terminal.python(code)["edited"].size == "64x64"


@pytest.mark.timeout(FIRST_PULL_S)
@runs("docs/tasks.md sh", "examples/classifier/README.md sh", "examples/classifier/README.md sh 2")
def test_a_classifier_from_the_hub_answers(blocks, terminal):
    copies = {f"hf://{SENTIMENT}": pulled(SENTIMENT)}
    one, two, printed = (reply for block in blocks for reply in terminal.type(block, copies))
    assert json.loads(one) == [{"label": "POSITIVE", "score": pytest.approx(0.9998, abs=1e-4)}]
    assert len(json.loads(two)) == 2
    assert re.findall(r"[A-Z]{8}", printed) == ["POSITIVE", "NEGATIVE"]


@pytest.mark.timeout(FIRST_PULL_S)
@runs("README.md sh 3")
def test_a_pipeline_and_a_classifier_share_a_server(blocks, terminal):
    *_, wines, sentiment = terminal.type(*blocks, {f"hf://{SENTIMENT}": pulled(SENTIMENT)})
    assert json.loads(wines) == {"predictions": ["first", "second", "third"]}
    assert json.loads(sentiment)[0]["label"] == "POSITIVE"


@pytest.mark.timeout(FIRST_PULL_S)
@runs("docs/tasks.md#pictures sh")
def test_a_picture_is_embedded(blocks, terminal):
    (reply,) = terminal.type(*blocks, {f"hf://{DINOV2}": pulled(DINOV2)})
    assert np.shape(json.loads(reply)) == (1, 257, 384)


@runs("docs/memory.md python")
def test_an_engine_takes_a_budget(blocks, terminal):
    """In a process of its own, since a budget counts the whole process and changes its allocator."""
    then = "print(engine.infer('ranker', {'x': [[1]]})['y']); engine.close()"
    models.write(terminal.folder / "budget.py", f"import tensorgate\n{blocks[0].text}{then}")
    assert terminal.enter("python budget.py") == "[[2.]]\n"


@runs("examples/triton/README.md sh", "examples/triton/README.md console")
def test_the_triton_ensemble_reads_a_three(blocks, terminal):
    (printed,) = (output for block in blocks for output in terminal.type(block))
    assert printed.startswith("3 (three")

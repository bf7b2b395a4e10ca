"""Hugging Face's tasks on ONNX folders so small that a test can work out their answers.

tests/oracles compares the tasks with Transformers. These are about the routes, the refusals and the limits.
"""

import base64
import io
import json
import math
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest
from PIL import Image

import tensorgate
from tensorgate.backends.huggingface import folder_task
from tests.support.server import infer, serve
from tests.support.toy_encoders import toy_embedder, write_files

SUMS = "[b, 2] logits", "logits = ReduceSum<keepdims = 0>(plain, along)"
"""The logits of a row are the sum of its tokens, and their count."""
MEANS = """
    <ir_version: 9, opset_import: ["" : 17]>
    means (float[b, 3, h, w] pixel_values) => (float[b, 3] {output}) {{
        {output} = ReduceMean<axes = [2, 3], keepdims = 0>(pixel_values)
    }}"""
PIXELS = """
    <ir_version: 9, opset_import: ["" : 17]>
    pixels (float[b, 3, h, w] pixel_values) => (float[b, 3, h, w] {output}) {{
        {output} = Identity(pixel_values)
    }}"""
CONVERTED = {"tensorgate.json": {"task": "text_classification", "weight_format": "fp32"}}
PROCESSOR = {"image_processor_type": "BitImageProcessor", "size": 8, "crop_size": 8, "do_normalize": False}


def text_model(folder, architecture, labels, output, body):
    config = {"architectures": [f"BertFor{architecture}"], "id2label": dict(enumerate(labels))}
    return toy_embedder(folder, {"config.json": config}, body, output)


def image_model(folder, architecture, output, processor=PROCESSOR, graph=MEANS):
    """By default, its output is the mean of each colour."""
    config = {"architectures": [architecture], "id2label": dict(enumerate(["red", "green", "blue"]))}
    write_files(folder, {"config.json": config, "preprocessor_config.json": processor})
    onnx.save(onnx.parser.parse_model(graph.format(output=output)), folder / "model.onnx")
    return folder


def png(colour, size=(12, 10)):
    Image.new("RGB", size, colour).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def text_of(file):
    return base64.b64encode(file).decode()


def strings(*items):
    return np.array(items, object)


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("tasks")
    text_model(root / "classes", "SequenceClassification", ["sum", "count"], *SUMS)
    text_model(root / "nli", "SequenceClassification", ["ENTAILMENT", "other"], *SUMS)
    text_model(
        root / "ner", "TokenClassification", ["B-X", "O"], "[b, n, 2] logits", "logits = Identity(plain)"
    )
    both = "start_logits = Identity(ids) end_logits = Identity(ids)"
    text_model(root / "qa", "QuestionAnswering", [], "[b, n] start_logits, float[b, n] end_logits", both)
    text_model(root / "mislabelled", "SequenceClassification", "abc", *SUMS)
    write_files(text_model(root / "converted", "SequenceClassification", "ab", *SUMS), CONVERTED)
    write_files(text_model(root / "broken", "SequenceClassification", "abc", *SUMS), CONVERTED)
    for name in ("nli", "ner"):
        shutil.copytree(root / name, root / f"long-{name}")
        write_files(root / f"long-{name}", {"config.json": {"max_position_embeddings": 512}})
    wide = PROCESSOR | {"size": 1024, "crop_size": 1024}
    image_model(root / "wide", "BitModel", "last_hidden_state", wide, PIXELS)
    image_model(root / "colours", "BitForImageClassification", "logits")
    image_model(root / "vectors", "BitModel", "last_hidden_state")
    return root


@pytest.fixture(scope="module")
def server(root):
    with serve(root) as running:
        yield running


def predict(server, name, inputs, **parameters):
    return server.http.post(f"/v2/models/{name}/predict", json={"inputs": inputs, "parameters": parameters})


def test_a_text_is_json_or_the_body(server):
    expected = [{"label": "sum", "score": pytest.approx(1 / (1 + math.exp(3 - 7)))}]
    assert predict(server, "classes", "a").json() == expected
    plain = {"content-type": "text/plain"}
    for body in ("\ufeffa", '{"inputs": "a"}'):
        assert server.http.post("/v2/models/classes/predict", content=body, headers=plain).json() == expected
    assert predict(server, "classes", []).json() == []
    assert server.wait_for(r"Try: curl \S+/classes/predict -d .*inputs")


def test_a_long_text_is_cut_by_default(server):
    ranking = predict(server, "classes", "a " * 99, top_k=None, function_to_apply="none").json()
    assert ranking == [{"label": "sum", "score": 43}, {"label": "count", "score": 12}]


@pytest.mark.parametrize("media_type", ["image/png", "application/x-www-form-urlencoded"])
def test_a_picture_is_the_body_or_base64(server, media_type):
    reply = server.http.post(
        "/v2/models/colours/predict", content=png("blue"), headers={"content-type": media_type}
    )
    assert [each["label"] for each in reply.json()] == ["blue", "red", "green"]
    assert predict(server, "colours", [f"data:image/png;base64,{text_of(png('blue'))}"]).json() == [
        reply.json()
    ]


def test_kserve_takes_texts_and_parameters(client):
    texts = {"text": strings(["a"], ["b"]), "text_pair": strings([""], ["c"])}
    result = infer(
        client, "classes", texts, parameters={"top_k": "null", "function_to_apply": "none", "own": 1}
    )
    assert result.as_numpy("label").tolist() == [[b"sum", b"count"]] * 2
    assert result.as_numpy("score").tolist() == [[7, 3], [16, 5]]

    result = infer(client, "nli", {"text": strings("a")}, parameters={"candidate_labels": '["b", "f"]'})
    assert result.as_numpy("label").tolist() == [[b"f", b"b"]]

    [entities] = infer(client, "ner", {"text": strings("a  b")}).as_numpy("result")
    assert [(each["word"], each["start"]) for each in json.loads(entities)] == [("a", 0), ("b", 3)]

    [answer] = infer(client, "qa", {"question": strings("a"), "context": strings("b f c")}).as_numpy("result")
    assert json.loads(answer)["answer"] == "f"


def test_kserve_takes_pictures(client):
    pictures = {"image": strings(png("red"), png("lime", (9, 30)))}
    assert infer(client, "colours", pictures).as_numpy("label")[:, 0].tolist() == [b"red", b"green"]
    np.testing.assert_allclose(
        infer(client, "vectors", pictures).as_numpy("embedding"), np.eye(3)[:2], atol=1e-6
    )


@pytest.mark.parametrize(
    ("arrays", "parameters", "words"),
    [
        ({"text": strings(b"\xff")}, {}, "not UTF-8"),
        ({"text": strings("a", "b"), "text_pair": strings("a")}, {}, "as many elements"),
        ({"text": strings("a")}, {"top_k": 0}, "top_k"),
        ({"text": strings("a")}, {"return_all_scores": True}, "not supported"),
        ({"text": strings("a")}, {"candidate_labels": "b"}, "not supported for text_classification"),
        ({"text": strings("a"), "input_ids": np.ones((1, 1), np.int64)}, {}, "no input 'input_ids'"),
    ],
)
def test_kserve_names_a_mistake(server, arrays, parameters, words):
    with server.client() as client, pytest.raises(Exception, match=f"INVALID_ARGUMENT.*{words}"):
        infer(client, "classes", arrays, parameters=parameters)


QUESTION = {"question": "a", "context": "b " * 30}


@pytest.mark.parametrize(
    ("name", "inputs", "parameters", "status", "words"),
    [
        ("classes", 5, {}, 400, "$.inputs"),
        ("classes", "a", {"topk": 2}, 400, "unknown field `topk`"),
        ("classes", ["a", "a " * 11], {"truncation": False}, 400, "input 1: it has 13 tokens"),
        ("classes", "a " * 30, {"max_length": 20}, 400, "takes 12 tokens"),
        ("classes", "a " * 30, {"truncation": "only_second"}, 400, "cannot make up"),
        ("classes", ["a"] * 10_001, {}, 413, "limit for one request is 10000"),
        ("nli", "a", {}, 400, "candidate_labels"),
        ("nli", "a", {"candidate_labels": "b", "top_k": 1}, 400, "top_k does not go with"),
        (
            "nli",
            "a",
            {"candidate_labels": "b", "hypothesis_template": "{0.__class__}"},
            400,
            "expected one {}",
        ),
        (
            "nli",
            "a",
            {"candidate_labels": "b", "hypothesis_template": "{:>9999999999}"},
            400,
            "expected one {}",
        ),
        ("nli", "a", {"candidate_labels": "b " * 12}, 400, "fewer than 9 tokens"),
        ("nli", ["a"] * 101, {"candidate_labels": ["b"] * 100}, 413, "10100 rows"),
        ("ner", "a " * 30, {"stride": 10}, 400, "stride must be less"),
        ("ner", "a " * 10_020, {"stride": 9}, 413, "10011 rows"),
        ("long-ner", "a " * 9000, {"stride": 509}, 413, "limit for one request is 2097152"),
        ("long-nli", "a " * 500, {"candidate_labels": ["b"] * 9000}, 413, "limit for one request is 2097152"),
        ("wide", [text_of(png("red"))] * 11, {}, 413, "over 33554432 numbers"),
        ("ner", [["a"]], {}, 400, "is_split_into_words"),
        ("ner", "a", {"is_split_into_words": True}, 400, "lists of words"),
        ("qa", QUESTION | {"context": ""}, {}, 400, "empty"),
        ("qa", QUESTION | {"question": "a b c"}, {"max_question_len": 2}, 400, "the question has 3 tokens"),
        ("qa", QUESTION, {"max_seq_len": 13}, 400, "takes 12 tokens"),
        ("colours", "http://127.0.0.1:9/cat.jpg", {}, 400, "never opened"),
        ("colours", __file__.replace(".py", ".png"), {}, 400, "never opened"),
        ("colours", text_of(png("red")[:50]), {}, 400, "picture 0 is damaged"),
        ("colours", text_of(png("red", (1, 2_000_000))), {}, 400, "too long and narrow"),
        ("colours", [""] * 257, {}, 413, "limit is 256"),
        ("vectors", text_of(png("red")), {"pool": True}, 400, "no pooler"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_mistake_is_named(server, name, inputs, parameters, status, words):
    reply = predict(server, name, inputs, **parameters)
    assert (reply.status_code, words in reply.json()["error"]) == (status, True), reply.text


def test_a_context_of_blanks_has_the_empty_answer_as_in_the_pipeline(server):
    reply = predict(server, "qa", {"question": "a", "context": " \n"})
    assert reply.json() == {"score": 0, "start": 0, "end": 0, "answer": ""}


def test_an_entailment_model_also_classifies_pairs(server):
    assert predict(server, "nli", {"text": "a", "text_pair": "b"}).json()["label"] == "ENTAILMENT"


def test_without_a_stride_only_the_rows_that_are_read_count(server):
    assert len(predict(server, "ner", "a " * 200_000).json()) == 10


@pytest.mark.parametrize(
    ("parameters", "count"), [({}, 4), ({"padding": True}, 7), ({"padding": True, "truncation": True}, 4)]
)
def test_max_length_beside_padding_cuts_only_with_truncation(server, parameters, count):
    reply = predict(
        server, "classes", "a " * 5, top_k=2, function_to_apply="none", max_length=4, **parameters
    )
    assert reply.json()[1] == {"label": "count", "score": count}


def input_names(server, name):
    return [each["name"] for each in server.http.get(f"/v2/models/{name}").json()["inputs"]]


def test_an_export_also_takes_its_own_tensors(server, client):
    assert input_names(server, "classes") == ["input_ids"]
    result = infer(client, "classes", {"input_ids": np.array([[1, 4, 2], [1, 5, 2]])})
    assert result.as_numpy("logits").tolist() == [[7, 3], [8, 3]]
    result = infer(client, "colours", {"pixel_values": np.ones((1, 3, 2, 2), np.float32)})
    assert result.as_numpy("logits").tolist() == [[1, 1, 1]]
    reply = server.http.post("/v1/models/classes:predict", json={"instances": [[1, 4, 2]]})
    assert reply.json() == {"predictions": [[7, 3]]}
    assert "sum" in server.http.post("/v2/models/classes/generate", json={"text": ["a"]}).text


def test_tensors_and_texts_wait_in_one_queue(root):
    def ask(n):
        if n % 2:
            return engine.infer("classes", {"input_ids": [[n, 0]]})["logits"][0, 0]
        return engine.infer("classes", {"text": ["a " * (n % 5)] * 9})["label"].shape

    with tensorgate.Engine(root / "classes") as engine, ThreadPoolExecutor(8) as pool:
        assert list(pool.map(ask, range(200))) == [n if n % 2 else (9, 1) for n in range(200)]


def test_a_converted_model_takes_only_its_task(server, client):
    assert input_names(server, "converted") == ["text", "text_pair"]
    assert infer(client, "converted", {"text": strings("a")}).as_numpy("label").tolist() == [[b"a"]]


def test_an_export_that_does_not_fit_its_task_keeps_its_tensors(server, client):
    assert server.wait_for("'mislabelled' takes only tensors.*scores 2 classes, and its config.json names 3")
    result = infer(client, "mislabelled", {"input_ids": np.array([[4]])})
    assert result.as_numpy("logits").tolist() == [[4, 1]]
    assert predict(server, "mislabelled", "a").status_code == 400


def test_a_converted_model_that_does_not_fit_its_task_fails_the_load(server):
    assert server.wait_for("broken.*scores 2 classes, and its config.json names 3")
    assert server.http.get("/v2/models/broken/ready").status_code != 200


def test_the_engine_runs_a_task_in_its_own_process(root):
    with tensorgate.Engine(root / "classes") as engine:
        assert engine.infer("classes", {"text": ["a"]})["label"].tolist() == [[b"sum"]]


@pytest.mark.parametrize(
    ("architecture", "processor", "task"),
    [
        ("DeiTForImageClassificationWithTeacher", "DeiTFeatureExtractor", "image_classification"),
        ("YolosForObjectDetection", "YolosImageProcessorFast", "object_detection"),
        ("Dinov2Model", "BitImageProcessor", "image_embeddings"),
        ("PerceiverForImageClassificationLearned", "PerceiverImageProcessor", None),
        ("SegformerForSemanticSegmentation", "SegformerImageProcessor", None),
        ("Wav2Vec2Model", "Wav2Vec2FeatureExtractor", None),
    ],
)
def test_a_model_of_pictures_has_a_task_only_if_its_processor_is_known(
    tmp_path, architecture, processor, task
):
    assert (
        folder_task(image_model(tmp_path, architecture, "y", {"feature_extractor_type": processor})) == task
    )

"""Hugging Face's tasks, against `transformers.pipeline` on the same weights.

Two real models are pulled by name. The other tasks have tiny random models, converted in the same way.
The pipelines' answers are kept until the cases, the oracle or its packages change.
"""

import base64
import hashlib
import io
import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
from huggingface_hub import hf_hub_download
from PIL import Image

from tensorgate.backends.huggingface.image_processors import DEFAULTS
from tensorgate.backends.predictors.preprocessing import read_preprocessor
from tensorgate.backends.predictors.resampling import resize_as_torchvision
from tensorgate.core.decoding.pictures import Picture
from tensorgate.repository import pulling
from tests.support.environments import CACHE, TORCH, locked, python_with
from tests.support.hub_models import DINOV2, FIRST_PULL_S, SENTIMENT, converter_variables, pulled
from tests.support.server import run, serve
from tests.support.toy_encoders import write_files

pytestmark = [pytest.mark.system, pytest.mark.timeout(FIRST_PULL_S)]

ORACLE = Path(__file__).with_name("pipeline_oracle.py")
TRACER = Path(pulling.__file__).with_name("tracer.py")
TRANSFORMERS_4 = ["transformers==4.57.6", "huggingface-hub==0.36.2"]

STORY = " ".join(
    f"On day {n} Mr Okonkwo-Smith left Zürich for São Paulo with {n * 7} crates." for n in range(40)
)
SHORT = "Angela Merkel met the Volkswagen board in Wolfsburg, unexpectedly."
ODD = (
    "  Zoë 🙂 paid 12 € to Łukasz Żółć in 東京, for a CRÈME bru\u0302le\u0301e [SEP] </s>\tand\u200b left.\n"
)
PAIR = {"text": "Nobody came.", "text_pair": "The hall was full </s> of people."}


def picture(image, kind="PNG", **options):
    image.save(file := io.BytesIO(), kind, **options)
    return base64.b64encode(file.getvalue()).decode()


def pictures():
    cat = Image.open(Path(__file__).parents[2] / "examples/resnet/cat.jpg").resize((333, 251))
    (turned := Image.Exif())[0x0112] = 6
    (faded := cat.convert("RGBA")).putalpha(Image.linear_gradient("L").resize(cat.size))
    return [
        picture(cat, "JPEG"),
        "data:image/jpeg;base64," + picture(cat, "JPEG", exif=turned),
        picture(faded),
        picture(cat.convert("L")),
        picture(cat.convert("CMYK"), "JPEG"),
        picture(cat.quantize(64), "GIF", transparency=0),
        picture(Image.fromarray(np.asarray(cat.convert("L"), np.uint16) * 2)),
        picture(cat.resize((41, 700)), "WEBP"),
        picture(cat.resize((3, 2))),
    ]


CAT, *ODD_PICTURES = pictures()
LABELS = {"candidate_labels": ["travel", "politics", "crème {}"]}
STRATEGIES = [{"aggregation_strategy": each} for each in ("none", "simple", "first", "average", "max")]
QUESTION, FAR = ({"question": "Who left Zürich?", "context": each} for each in (ODD + SHORT, STORY))
CASES = {
    "text-classification": [
        *((inputs, {}) for inputs in (SHORT, "", PAIR, [SHORT], [ODD, PAIR, "Dull.", STORY[:150]])),
        *((inputs, {"top_k": k}) for inputs in (SHORT, PAIR, [ODD, SHORT]) for k in (1, None)),
        *((SHORT, {"function_to_apply": each, "top_k": 9}) for each in ("none", "SIGMOID", "softmax")),
        ([STORY, {"text": STORY, "text_pair": STORY[:900]}], {"truncation": True}),
        (PAIR, {"max_length": 12}),
        (PAIR, {"max_length": 12, "truncation": "only_second", "padding": True}),
        (PAIR, {"max_length": 12, "padding": True}),
    ],
    "zero-shot-classification": [
        (SHORT, LABELS),
        ([ODD, STORY * 2, "No."], LABELS | {"multi_label": True}),
        (SHORT, {"candidate_labels": "cars, trade ,", "hypothesis_template": "It is {{about}} {}!"}),
        ([SHORT], {"candidate_labels": ["cars"]}),
    ],
    "token-classification": [
        (SHORT, {}),
        ([STORY, "", ODD], {"ignore_labels": []}),
        *(([SHORT, ODD, STORY], each) for each in STRATEGIES),
        *((STORY + ODD, each | {"stride": 9}) for each in ({}, *STRATEGIES[1:])),
        (SHORT, {"ignore_labels": ["PER"], "aggregation_strategy": "simple"}),
        (SHORT.split(), {"is_split_into_words": True, "aggregation_strategy": "first"}),
        ([["Zoë", "Okonkwo"], ["in", "Wolfsburg"]], {"is_split_into_words": True, "delimiter": "--"}),
    ],
    "question-answering": [
        *((inputs, {}) for inputs in (QUESTION, [QUESTION], [FAR, QUESTION])),
        *((inputs, {"top_k": 4, "handle_impossible_answer": True}) for inputs in (QUESTION, FAR)),
        (FAR, {"doc_stride": 5, "max_seq_len": 50, "top_k": 3}),
        (QUESTION, {"align_to_words": False, "max_answer_len": 2, "top_k": 3}),
    ],
    "image-classification": [
        (CAT, {}),
        (ODD_PICTURES, {"top_k": 2}),
        (CAT, {"function_to_apply": "none", "top_k": 7}),
    ],
    "object-detection": [(CAT, {}), (ODD_PICTURES, {"threshold": 0.2})],
    "image-feature-extraction": [(CAT, {}), (ODD_PICTURES[:2], {"pool": True})],
}
TASKS = {
    "sentiment": "text-classification",
    "topics": "text-classification",
    "nli": "zero-shot-classification",
    "ner": "token-classification",
    "ner-bpe": "token-classification",
    "qa": "question-answering",
    "qa-bpe": "question-answering",
    "resnet": "image-classification",
    "detr": "object-detection",
    "dinov2": "image-feature-extraction",
}
IN_ONNX = {name: task for name, task in TASKS.items() if name != "detr"}
"""Optimum's ONNX exporter needs Transformers 4, which cannot read a DETR that release 5 saved."""
NEED_TORCHVISION = ("DINOv3ViT", "Segformer")
PROCESSORS = [
    *(
        {"image_processor_type": f"{family}ImageProcessor"}
        for family in DEFAULTS
        if family not in NEED_TORCHVISION
    ),
    {
        "feature_extractor_type": "ViTFeatureExtractor",
        "size": 40,
        "resample": 0,
        "image_mean": [0.1, 0.2, 0.3],
    },
    {"feature_extractor_type": "DetrFeatureExtractor", "size": 80, "max_size": 100},
    {"image_processor_type": "ConvNextImageProcessor", "size": {"shortest_edge": 50}, "crop_pct": 0.7},
    {"image_processor_type": "BitImageProcessor", "size": 30, "crop_size": 45, "do_rescale": False},
    {"image_processor_type": "ViTImageProcessor", "do_resize": False, "do_normalize": False, "size": None},
    {"image_processor_type": "EfficientNetImageProcessor", "rescale_offset": True, "size": [30, 50]},
    {
        "image_processor_type": "DetrImageProcessor",
        "size": {"max_height": 64, "max_width": 64},
        "pad_size": {"height": 64, "width": 70},
    },
]


NOISE = np.random.default_rng(0).integers(0, 256, (70, 333, 3), np.uint8)
RESIZES = [
    (sides, mode) for sides in ((50, 31), (333, 101), (400, 70), (3, 1)) for mode in ("bilinear", "bicubic")
]


def run_oracle(*arguments, path=""):
    variables = converter_variables()
    environment = os.environ | variables | {"PYTHONPATH": str(path)}
    subprocess.run([variables["TENSORGATE_EXPORT_PYTHON"], ORACLE, *arguments], check=True, env=environment)


def ask(cases, folder, path=""):
    (folder / "cases.json").write_text(json.dumps(cases, default=str))
    run_oracle("ask", folder / "cases.json", folder / "results.json", path=path)
    return json.loads((folder / "results.json").read_text())


def cached(name, make):
    """A folder that `make` fills once."""
    with locked(name):
        if not (CACHE / name).exists():
            shutil.rmtree(partial := CACHE / f"{name}.partial", ignore_errors=True)
            make(partial)
            partial.rename(CACHE / name)
    return CACHE / name


def transformers_4():
    """To put before the converter's own packages. Release 5 has no pipeline for question answering."""
    python = converter_variables()["TENSORGATE_EXPORT_PYTHON"]
    install = [python, "-m", "pip", "install", "--quiet", "--no-compile", "--no-deps", "--target"]
    return cached(
        "transformers-4.57", lambda folder: subprocess.run([*install, folder, *TRANSFORMERS_4], check=True)
    )


def original(name, *files):
    paths = [hf_hub_download(name, file) for file in ("config.json", "model.safetensors", *files)]
    return Path(paths[0]).parent


@pytest.fixture(scope="module")
def originals():
    sentiment = original(SENTIMENT, "vocab.txt", "tokenizer_config.json")
    version = hashlib.sha256(ORACLE.read_bytes() + TRACER.read_bytes()).hexdigest()[:12]
    tiny = cached(f"tasks-{version}", lambda root: run_oracle("make", root, sentiment / "vocab.txt", TRACER))
    real = {"sentiment": sentiment, "dinov2": original(DINOV2, "preprocessor_config.json")}
    return {name: tiny / name for name in TASKS} | real


@pytest.fixture(scope="module")
def server(originals, tmp_path_factory):
    root = tmp_path_factory.mktemp("tasks")
    for name, folder in (originals | {"sentiment": pulled(SENTIMENT), "dinov2": pulled(DINOV2)}).items():
        (root / name).symlink_to(folder)
    with serve(root) as running:
        yield running


def write_answers(originals, folder):
    """Each processor has a numbered folder, which gets the oracle's pixels for two pictures."""
    answers = {}
    processors = [
        write_files(folder / str(n), {"preprocessor_config.json": each}) for n, each in enumerate(PROCESSORS)
    ]
    pixels = [
        ("preprocess", each, file, each / f"{n}.npz")
        for each in processors
        for n, file in enumerate((CAT, ODD_PICTURES[0]))
    ]
    np.save(folder / "noise.npy", NOISE)
    cases = {name: [(task, originals[name], *case) for case in CASES[task]] for name, task in TASKS.items()}
    cases |= {"pixels": pixels, "resizes": [("interpolate", folder / "noise.npy", *each) for each in RESIZES]}
    for old in (False, True):
        names = [name for name in cases if (TASKS.get(name) == "question-answering") == old]
        found = iter(
            ask([case for name in names for case in cases[name]], folder, transformers_4() if old else "")
        )
        answers |= {name: [next(found) for _ in cases[name]] for name in names}
    text = json.dumps(answers)
    assert not re.findall('the oracle failed: [^"]*', text)  # a failure must not be kept
    (folder / "answers.json").write_text(text)


@pytest.fixture(scope="module")
def oracle(originals):
    packages = Path(converter_variables()["TENSORGATE_EXPORT_PYTHON"]).parents[1].glob("lib/*/*/*.dist-info")
    given = repr((originals, CASES, PROCESSORS, RESIZES, TRANSFORMERS_4, sorted(packages))).encode()
    version = hashlib.sha256(given + NOISE.tobytes()).hexdigest()[:12]
    return cached(f"task-answers-{version}", lambda folder: write_answers(originals, folder))


@pytest.fixture(scope="module")
def expected(oracle):
    """By model, the answers to its task's cases."""
    return json.loads((oracle / "answers.json").read_text())


def assert_same(ours, theirs, where="$"):
    """Scores may be off by 0.001, and a box by the pixel that rounding decides."""
    assert type(ours) is type(theirs), f"{where}: {ours!r:.300} is not {theirs!r:.300}"
    if isinstance(theirs, dict):
        assert list(ours) == list(theirs), where
        for key in theirs:
            assert_same(ours[key], theirs[key], f"{where}.{key}")
    elif isinstance(theirs, list):
        for place, pair in enumerate(zip(ours, theirs, strict=False)):
            assert_same(*pair, f"{where}[{place}]")
        assert len(ours) == len(theirs), where
    elif isinstance(theirs, float) or ".box." in where:
        assert abs(ours - theirs) <= (1e-3 if isinstance(theirs, float) else 1), (where, ours, theirs)
    else:
        assert ours == theirs, (where, ours, theirs)


def predict(server, name, inputs, parameters):
    reply = server.http.post(f"/v2/models/{name}/predict", json={"inputs": inputs, "parameters": parameters})
    assert reply.status_code == 200, reply.text
    return reply.json()


@pytest.mark.parametrize(
    ("name", "case"), [(name, n) for name in TASKS for n in range(len(CASES[TASKS[name]]))]
)
def test_the_answer_is_the_pipelines(server, expected, name, case):
    assert_same(predict(server, name, *CASES[TASKS[name]][case]), expected[name][case])


@pytest.fixture(scope="module")
def onnx_server(originals, tmp_path_factory):
    """The same models, as Optimum exports them to ONNX."""
    root = tmp_path_factory.mktemp("onnx")
    heads = {
        "zero-shot-classification": "text-classification",
        "image-feature-extraction": "feature-extraction",
    }
    exports = [(originals[name], heads.get(task, task), root / name) for name, task in IN_ONNX.items()]
    python = python_with("optimum-onnx", [TORCH, "optimum-onnx", "onnxruntime", "pillow"])
    subprocess.run([python, ORACLE.with_name("export_onnx.py"), json.dumps(exports, default=str)], check=True)
    with serve(root) as running:
        yield running


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", IN_ONNX)
def test_an_onnx_export_answers_as_the_pipeline_does(onnx_server, expected, name):
    for (inputs, parameters), answer in zip(CASES[TASKS[name]], expected[name], strict=True):
        if not parameters.get("pool"):  # Optimum leaves the pooler out
            assert_same(predict(onnx_server, name, inputs, parameters), answer)


def test_the_tiny_models_find_things(expected):
    assert all(any(expected[name]) for name in TASKS)
    assert len({round(found["score"], 3) for each in expected["detr"][1] for found in each}) > 5


@pytest.mark.parametrize("place", range(len(PROCESSORS)))
def test_a_picture_becomes_the_pixels_that_its_processor_makes(oracle, place):
    folder = oracle / str(place)
    for n, file in enumerate((CAT, ODD_PICTURES[0])):
        pixels, mask = read_preprocessor(folder)(Picture(file.encode()).as_image().convert("RGB"))
        theirs = np.load(folder / f"{n}.npz")
        np.testing.assert_allclose(pixels, theirs["pixel_values"][0], rtol=1e-5, atol=1e-5)
        assert (mask == theirs.get("pixel_mask", [True])[0]).all()


def test_resizing_gives_the_bytes_that_torchvision_does(expected):
    for (sides, mode), theirs in zip(RESIZES, expected["resizes"], strict=True):
        ours = resize_as_torchvision(Image.fromarray(NOISE), sides, Image.Resampling[mode.upper()])
        np.testing.assert_array_equal(ours, theirs)


def test_a_head_that_was_never_trained_is_not_converted(originals, tmp_path):
    flags = ["--task", "question-answering", "--weight-format", "fp32", "--to", tmp_path / "qa"]
    result = run("pull", originals["ner"], *flags, env=os.environ | converter_variables())
    assert "it has no weights for qa_outputs" in result.stderr
    assert not (tmp_path / "qa").exists()


def test_texts_of_mixed_lengths_share_runs_and_keep_their_own_answers(server):
    """BART pools at a row's last end token, and would take another row's if their counts differed."""
    texts = ["a </s> </s> b", "one two", "x </s> y z", "a b c d", "</s> </s> </s> </s>", "and so on"]
    alone = [predict(server, "nli", text, LABELS) for text in texts]
    assert_same(predict(server, "nli", texts, LABELS), alone)
    for name in ("sentiment", "nli", "ner", "qa"):
        notes = server.http.get(f"/v2/models/{name}/config").json()["parameters"]
        assert notes["batching"]["string_value"] == "by length"

"""The console's forms: each shipped example with its own input, and a tiny model of each other kind."""

import base64
import io
import json
import os
import re
import shutil
import subprocess
import sys

import numpy as np
import onnx
import pytest
from onnx import TensorProto
from PIL import Image
from playwright.sync_api import expect

from tests.console.pages import EXAMPLES, HOSTILE, error, faint_texts, go, press, run
from tests.support import ir_models, pipelines, voices
from tests.support.graphs import python_graph
from tests.support.handlers import declare_backend
from tests.support.models import FLOAT, add, identity, write
from tests.support.server import serve
from tests.support.toy_encoders import toy_embedder, toy_reranker, write_files

pytestmark = pytest.mark.system

CAT = EXAMPLES / "resnet/cat.jpg"
SUMS = "logits = ReduceSum<keepdims = 0>(plain, along)", "[b, 2] logits"
TEXT_MODELS = {
    "nli": ("SequenceClassification", ["ENTAILMENT", "other"], *SUMS),
    "ner": ("TokenClassification", ["B-<i>", "O"], "logits = Identity(plain)", "[b, n, 2] logits"),
    "qa": (
        "QuestionAnswering",
        [],
        "start_logits = Identity(ids) end_logits = Identity(ids)",
        "[b, n] start_logits, float[b, n] end_logits",
    ),
}
MEANS = "ReduceMean<axes = [2, 3], keepdims = 0>(pixel_values)"
IMAGE_MODELS = {
    "colours": ("BitForImageClassification", f"(float[b, 3] logits) {{ logits = {MEANS} }}"),
    "vectors": ("BitModel", f"(float[b, 3] last_hidden_state) {{ last_hidden_state = {MEANS} }}"),
    "finder": (
        "DetrForObjectDetection",
        """(float[1, 1, 4] logits, float[1, 1, 4] pred_boxes) {
            logits = Constant<value = float[1, 1, 4] {0, 9, 0, 0}>()
            pred_boxes = Constant<value = float[1, 1, 4] {0.5, 0.5, 0.5, 0.5}>()
        }""",
    ),
}
MIRROR = """
from PIL.Image import Image, Transpose

def predict(picture: Image) -> Image:
    return picture.transpose(Transpose.FLIP_LEFT_RIGHT)
"""


def write_task_models(folder):
    for name, (head, labels, body, output) in TEXT_MODELS.items():
        config = {"architectures": [f"BertFor{head}"], "id2label": dict(enumerate(labels))}
        toy_embedder(folder / name, {"config.json": config | {"max_position_embeddings": 64}}, body, output)
    for name, (architecture, graph) in IMAGE_MODELS.items():
        config = {"architectures": [architecture], "id2label": dict(enumerate(["red", "green", "blue"]))}
        family = "Detr" if name == "finder" else "ViT"
        processor = {"image_processor_type": f"{family}ImageProcessor", "size": {"height": 8, "width": 8}}
        write_files(folder / name, {"config.json": config, "preprocessor_config.json": processor})
        text = f'<ir_version: 9, opset_import: ["" : 17]> m (float[b, 3, h, w] pixel_values) => {graph}'
        onnx.save(onnx.parser.parse_model(text), folder / name / "model.onnx")
    toy_embedder(folder / "embedder", {"config.json": {"max_position_embeddings": 64}})
    toy_reranker(folder / "reranker", {"config.json": {"max_position_embeddings": 64}})


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    root = tmp_path_factory.mktemp("forms")
    folder, examples = root / "models", root / "examples"
    shutil.copytree(EXAMPLES, examples, ignore=shutil.ignore_patterns("__pycache__"))
    write_task_models(folder)
    write(folder / "add/1/model.onnx", add())
    write(folder / "long/1/model.onnx", identity(TensorProto.INT64, ["n"]))
    write(folder / "triples/1/model.onnx", identity(FLOAT, ["n", 3]))
    write(folder / "picture/1/model.onnx", identity(FLOAT, ["n", 3, "h", "w"]))
    write(folder / "mirror/1/model.py", MIRROR)
    python_graph(folder / "looping", "yield [Tensor('y', inputs[0])]")
    ir_models.save(root / "own/horner/1", ir_models.horner())
    write(root / "own/changed/1/model.onnx", identity(TensorProto.INT64, [2]))
    write(root / "own/changed/2/model.onnx", identity(FLOAT, [1, 3]))
    settings = {"horner": {"stateful": True}, "changed": {"model_version_policy": {"all": {}}}}
    own = pipelines.write_config(root / "own", [], dict.fromkeys(settings), settings=settings)

    subprocess.run([sys.executable, examples / "tabular/train.py"], check=True)
    # The Triton example has a `digits` of its own.
    pipeline = examples / "pipeline/config.json"
    pipeline.write_text(pipeline.read_text().replace('"model_name": "digits"', '"model_name": "digit"'))
    declare_backend(examples / "backend", "tensorgate_polynomial:BACKEND")
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(examples / "backend"), *sys.path])}
    paths = [
        "triton/models",
        "graph-detection",
        "graph-events",
        "tabular/wine.joblib",
        "backend/parabola.poly",
    ]
    sources = [*(examples / path for path in paths), *(examples / "python").glob("*.py"), pipeline]
    sources += [folder, own, voices.write_toy(root / "voice.onnx"), f"digit={examples}/digits/digits.onnx"]
    with serve("--poll-seconds", 0, *sources, env=environment) as running:
        yield running


@pytest.fixture
def red(tmp_path):
    Image.new("RGB", (40, 20), "red").save(file := tmp_path / "it's, red.png")
    return file


def printed_by_snippets(page, folder=None):
    """What the call prints when it is run as curl, and as Python."""
    printed = []
    for language, command in {"curl": ["sh", "-c"], "Python": [sys.executable, "-c"]}.items():
        press(page, language)
        code = page.get_by_label(f"The call in {language}").text_content()
        if (link := page.locator(".snippet a")).count():
            with page.expect_download() as download:
                link.click()
            download.value.save_as(folder / download.value.suggested_filename)
        environment = os.environ | {"no_proxy": "127.0.0.1"}
        done = subprocess.run([*command, code], cwd=folder, env=environment, capture_output=True, check=True)
        printed.append(done.stdout.decode().strip())
    assert printed[0] == printed[1]
    return printed[0]


def picture_on(canvas):
    encoded = canvas.evaluate("(canvas) => canvas.toDataURL()").partition(",")[2]
    return Image.open(io.BytesIO(base64.b64decode(encoded))).convert("RGB")


def test_digits_takes_its_request_pasted_and_its_rows_without_brackets(visit, server):
    text = (EXAMPLES / "digits/request.json").read_text()
    with visit(server, "digit", refusals=[400]) as page:
        expect(run(page, values=text).locator("dt").first).to_have_text("index 3")
        expect(page.get_by_text("This is a whole request")).to_be_visible()
        [image] = json.loads(text)["inputs"][0]["data"]
        results = run(page, values="\r\n".join("\t".join(map(str, row)) for row in image * 2))
        expect(error(page)).to_contain_text("[16, 8]")
        run(page, values="\n".join(" ".join(map(str, row)) for row in image))
        expect(page.get_by_label("Shape")).to_have_value("1, 8, 8")
        expect(results.locator("pre")).to_have_text("3")
        assert json.loads(printed_by_snippets(page))["outputs"][0]["data"] == [3]
        assert faint_texts(page) == []


def test_the_pipeline_takes_its_request_and_its_picture(visit, server):
    with visit(server, "read_number") as page:
        expect(run(page, EXAMPLES / "pipeline/request.json")).to_contain_text('{"outputs": ["2718"]}')
        expect(run(page, EXAMPLES / "pipeline/number.png").locator("pre")).to_have_text('"2718"')


def test_the_triton_ensemble_reads_its_picture_and_names_the_class(visit, server):
    with visit(server, "read_digit") as page:
        expect(run(page, EXAMPLES / "triton/three.png").locator("dt").first).to_have_text("three")


def test_the_detection_graph_starts_valid_and_shows_its_picture(visit, server):
    with visit(server, "graph-detection") as page:
        expect(run(page).locator("canvas")).to_have_attribute("width", "224")
        canvas = run(page, EXAMPLES / "graph-detection/frame.png").locator("canvas")
        expect(canvas).to_have_attribute("width", "384")
        picture = picture_on(canvas)
        assert picture.getpixel((50, 100)) == (255, 0, 0)
        assert (255, 255, 0) in [picture.getpixel((50, y)) for y in range(108, 132)]


def test_the_http_graph_streams_its_events(visit, server):
    with visit(server, "graph-events") as page:
        words = [f'{{"word": "{word}"}}' for word in ["one", "word", "at", "a", "time"]]
        expect(run(page).locator("pre")).to_have_text(words)
        page.get_by_role("textbox", name="Request").fill('{"stream": true, "text": "it\'s"}')
        assert printed_by_snippets(page) == 'data: {"word": "it\'s"}'


def test_the_python_examples(visit, server):
    with visit(server, "softmax") as page:
        page.get_by_role("group", name="scores").get_by_label("Values").fill("1 1")
        expect(run(page).locator("pre")).to_have_text("0.5, 0.5")
        press(page, "JSON")
        expect(run(page).locator("pre")).to_have_text("[1.0]")
        go(page, "nearest")
        expect(run(page, values="250, 0, 0").locator("pre")).to_have_text(['"red"', "5.0"])
        go(page, "words")
        page.get_by_role("group", name="text").get_by_label("Values").fill("one two")
        page.get_by_role("group", name="pause").get_by_label("Values").fill("0")
        expect(run(page).locator("pre")).to_have_text(['"one"', '"two"'])
        go(page, "iris")
        expect(run(page).locator("tr")).to_have_text(["Rowspecies", "1setosa"])


def test_the_table_takes_its_csv_in_any_encoding_and_records(visit, server, tmp_path):
    csv = EXAMPLES / "tabular/wines.csv"
    wines = ["1first", "2second", "3third"]
    with visit(server, "wine") as page:
        rows = run(page).locator("tbody tr")
        expect(rows).to_have_count(1)
        run(page, rows='[{"proline": 1100, "alcohol": 14, "flavanoids": 3.1, "color_intensity": null}]')
        expect(rows).to_have_text(["1first"])
        expect(run(page, rows=csv.read_text()).locator("tbody tr")).to_have_text(wines)
        assert printed_by_snippets(page) == '{"predictions":["first","second","third"]}'
        header, *lines = csv.read_text().replace(",", ";").splitlines()
        run(page, write(tmp_path / "excel.csv", "\r\n".join([header, *lines * 10]).encode("utf-16")))
        press(page, "Show more (10 rows left)")
        expect(rows.last).to_have_text("30third")


def test_the_backend_example_takes_tensors_and_its_own_task(visit, server):
    with visit(server, "parabola") as page:
        expect(run(page, values="3 -3").locator("pre")).to_have_text("5.0, 5.0")
        press(page, "solve")
        expect(page.get_by_role("textbox", name="Request")).to_have_value('{"y": 1}')
        expect(run(page, request='{"y": 5}').locator("pre")).to_have_text('{"x": [-3.0, 3.0]}')


def test_numbers_stay_exact_and_mistakes_are_explained_in_view(visit, server):
    with visit(server, "long", refusals=[400], size=(800, 300)) as page:
        large = "9007199254740993, -9223372036854775808"
        expect(run(page, values=large).locator("pre")).to_have_text(large)
        for fields, words in [
            ({"values": "[1]", "shape": "3"}, "input 'x'"),
            ({"values": "[1,"}, "a bracket is not closed"),
            ({"values": "[[1], [2, 3]]"}, "the rows differ in length"),
            ({"values": "1,5;2,5"}, "may be decimal marks"),
            ({"values": "1 two"}, "two is not a number"),
            ({"values": "1", "shape": "-1"}, "must be sizes"),
            ({"shape": "99999, 99999"}, "this form fills up to"),
        ]:
            run(page, **fields)
            expect(error(page)).to_contain_text(words)
            expect(error(page)).to_be_in_viewport(ratio=1)
        page.get_by_label("Shape").fill("2")
        expect(error(page)).to_have_count(0)
        go(page, "add")
        expect(run(page, values="nan -inf .5").locator("pre")).to_have_text("NaN, -Infinity, 1.5")


def test_the_shape_follows_the_values_and_rows_stay_rows(visit, server):
    with visit(server, "triples") as page:
        for values, shape in [
            ("1 2 3", "1, 3"),
            ("[[1 2]\n [3 4]\n [5 6]]", "3, 2"),
            ("7", "1, 3"),
            ("1,2,3,4,5,60", "2, 3"),
        ]:
            page.get_by_label("Values").fill(values)
            expect(page.get_by_label("Shape")).to_have_value(shape)
        assert run(page).locator("pre").text_content() == " 1.0,  2.0,  3.0\n 4.0,  5.0, 60.0"


def test_what_is_cut_can_be_shown_and_downloaded(visit, server):
    with visit(server, "long") as page:
        values = run(page, values=" ".join(map(str, range(5000)))).locator("pre")
        expect(values).not_to_contain_text("4999")
        page.get_by_role("button", name="Show more").click()
        expect(values).to_contain_text("4998, 4999")
        with page.expect_download() as download:
            page.get_by_role("link", name="Download").click()
        assert json.loads(download.value.path().read_text())["outputs"][0]["data"] == list(range(5000))


def test_the_form_and_the_signature_follow_the_chosen_version(visit, server):
    with visit(server, "changed") as page:
        signature = page.get_by_role("row").filter(has_text="input")
        expect(signature).to_contain_text("FP32")
        run(page, shape="-1")
        expect(error(page)).to_be_visible()
        page.get_by_role("combobox", name="Version").select_option("1")
        expect(error(page)).to_have_count(0)
        page.get_by_label("Shape").fill("2")
        expect(signature).to_contain_text("INT64")
        expect(run(page)).to_contain_text(re.compile(r"INT64 \[2\] from version 1"))


def test_a_sequence_goes_on_from_call_to_call_and_a_graph_takes_any_type(visit, server):
    with visit(server, "horner") as page:
        answers = []
        for value, step in [("3", None), ("4", None), ("5", "End"), ("6", None)]:
            if step:
                page.get_by_label("Sequence").select_option(step)
            answers.append(float(run(page, values=value).locator("pre").text_content()))
        assert answers == [3, 10, 25, 6]
        go(page, "looping")
        expect(page.locator(".diagram")).to_contain_text("loops on loopback")
        page.get_by_label("Type").select_option("INT32")
        expect(run(page, values="[4, 5]").locator("pre")).to_have_text("4, 5")


def test_a_dropped_picture_becomes_the_numbers_of_a_model_with_channels_first(visit, server, red):
    drop = """(area, bytes) => {
        const dataTransfer = new DataTransfer();
        dataTransfer.items.add(new File([new Uint8Array(bytes)], "red.png", { type: "image/png" }));
        area.dispatchEvent(new DragEvent("drop", { dataTransfer, bubbles: true }));
    }"""
    with visit(server, "picture") as page:
        expect(page.get_by_label("Shape")).to_have_value("1, 3, 224, 224")
        page.get_by_label("Values").evaluate(drop, list(red.read_bytes()))
        page.get_by_label("Send it as").select_option("RGB, \N{MINUS SIGN}1 to 1")
        assert picture_on(run(page).locator("canvas")).getpixel((5, 5)) == (255, 0, 0)
        [output] = json.loads(printed_by_snippets(page, red.parent))["outputs"]
        assert output["shape"] == [1, 3, 20, 40]
        assert np.reshape(output["data"], (3, -1)).mean(1).tolist() == [1, -1, -1]


def test_bytes_that_are_a_picture_are_shown_and_saved(visit, server, red):
    with visit(server, "mirror") as page:
        press(page, "Tensors")
        expect(run(page, red).get_by_role("img")).to_have_js_property("naturalWidth", 40)
        with page.expect_download() as download:
            page.get_by_role("link", name="Download output.png").click()
        assert Image.open(io.BytesIO(download.value.path().read_bytes())).size == (40, 20)
        assert json.loads(printed_by_snippets(page, red.parent))["outputs"][0]["data"][0].startswith("iVBOR")


def test_text_tasks_show_labels_and_mark_spans(visit, server):
    with visit(server, "ner") as page:
        results = run(page, text="\N{GRINNING FACE} b f")
        expect(results.locator("mark").last).to_have_text("f<i>")
        assert faint_texts(page) == []
        go(page, "qa")
        expect(run(page, question="a", context="b f c").locator("mark")).to_have_text("f")
        go(page, "nli")
        expect(run(page, text="a", labels=f"b, {HOSTILE}").locator("dt")).to_have_count(2)
        expect(results).to_contain_text(HOSTILE)
        assert page.locator("main img").count() == 0


def test_picture_tasks_show_labels_and_draw_boxes(visit, server, red):
    with visit(server, "colours") as page:
        run(page)
        expect(error(page)).to_have_text("Choose a picture first.")
        expect(run(page, red).locator("dt").first).to_have_text("red")
        assert json.loads(printed_by_snippets(page, red.parent))[0]["label"] == "red"
        go(page, "vectors")
        expect(run(page, red, parameters="").locator("pre")).to_contain_text("[1.0, -1.0, -1.0]")
        go(page, "finder")
        drawn = run(page, CAT).locator(".boxed")
        expect(drawn.locator("text")).to_have_text("green 1.00")
        picture, box = drawn.locator("img, rect").evaluate_all(  # at once, since a reading may move both
            "(both) => both.map((each) => each.getBoundingClientRect().toJSON())"
        )
        for start, size in (("x", "width"), ("y", "height")):
            assert box[start] - picture[start] == pytest.approx(picture[size] / 4, abs=3)
            assert box[size] == pytest.approx(picture[size] / 2, abs=5)


def test_speech_is_played_and_saved_in_the_chosen_voice_and_format(visit, server, tmp_path):
    def spoken(**fields):
        body = {"model": "voice", "input": "Good morning.", "response_format": "wav"} | fields
        return server.http.post("/v1/audio/speech", json=body).raise_for_status().content

    with visit(server, "voice") as page:
        expect(run(page, text="Good morning.")).to_contain_text("Download speech.mp3")
        page.wait_for_function("() => document.querySelector('audio').duration > 0")
        page.get_by_label("Voice").select_option("bob")
        page.get_by_label("Format").select_option("wav")
        expect(link := run(page).get_by_role("link", name="Download speech.wav")).to_be_visible()
        page.evaluate("() => { for (let at = 0; at < 2000; at++) window.litter = Array(10000).fill(at) }")
        page.request_gc()  # which must not take the file from under its link
        with page.expect_download() as download:
            link.click()
        printed_by_snippets(page, tmp_path)
        assert download.value.path().read_bytes() == (tmp_path / "speech.wav").read_bytes()
        assert download.value.path().read_bytes() == spoken(voice="bob") != spoken()


def test_embeddings_are_compared_and_documents_ranked(visit, server):
    with visit(server, "embedder") as page:
        rows = run(page, texts="a\n\nf f f\na").locator("tbody tr")
        expect(rows).to_have_text(["1a1.0000", re.compile("2f f f0.9"), "3a1.0000"])
        go(page, "reranker")
        expect(
            run(page, query="a", documents="a\nf\nc", parameters='{"raw_scores": true}').locator("dt")
        ).to_have_text(["f", "c", "a"])

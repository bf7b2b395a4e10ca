"""The console in a real browser, against real servers."""

import itertools
import json
import os
import re
import signal
import sys
from pathlib import Path
from urllib.parse import quote

import pytest
from onnx import TensorProto, helper
from playwright.sync_api import expect

from tests.support import hub_models, ir_models, pipelines
from tests.support.graphs import python_graph
from tests.support.handlers import declare_backend
from tests.support.models import FLOAT, add, identity, onnx_model, write
from tests.support.server import eventually, serve

pytestmark = pytest.mark.system

EXAMPLES = Path(__file__).parents[2] / "examples"
HOSTILE = "<img src=x onerror=alert(1)> \"'&+%41#?é"
REQUEST = {"inputs": [{"name": "x", "datatype": "FP32", "shape": [3, 1], "data": [1, 2, 3]}]}
DOUBLER = """
from tensorgate import backends

class Doubler(backends.Runner):
    description = backends.Description.of_tasks("doubler", backends.Task("double", int, int))

    def __init__(self, file, context):
        pass

    def run(self, request, call):
        return 2 * request

BACKEND = backends.Backend("doubler", backends.by_suffix(".twice"), Doubler)
"""


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder, composed = tmp_path_factory.mktemp("models"), tmp_path_factory.mktemp("pipelines")
    for name in ("add", "busy"):
        write(folder / name / "1/model.onnx", add())
    write(folder / "long/1/model.onnx", identity(TensorProto.INT64, ["n"]))
    copy = [helper.make_node("Identity", [HOSTILE], ["<b>out"])]
    ports = [{name: (TensorProto.STRING, [1])} for name in (HOSTILE, "<b>out")]
    write(folder / HOSTILE / "1/model.onnx", onnx_model(copy, *ports))
    write(folder / "broken/1/model.py", f"raise ValueError({HOSTILE!r})")
    write(folder / "picture/1/model.onnx", identity(FLOAT, ["n", 3, "h", "w"]))
    python_graph(folder / "looping", "yield [Tensor('y', inputs[0])]")
    nodes = [pipelines.SPLIT, pipelines.WORK, pipelines.JOIN | {"name": "<i>join"}]
    fan = pipelines.pipeline("fanned", nodes, {"sum": "<i>join.sum", "same": "request.v"})
    ir_models.save(composed / "horner/1", ir_models.horner())
    models = pipelines.MODELS | {"horner": b""}
    config = pipelines.write_config(composed, [fan], models, settings={"horner": {"stateful": True}})
    with serve(folder, config, EXAMPLES / "python/words.py", EXAMPLES / "graph-detection") as running:
        yield running


def row(page, name):
    return page.get_by_role("row").filter(has=page.get_by_role("link", name=name, exact=True))


def run(page, **fields):
    for label, text in fields.items():
        page.get_by_label(label.title()).fill(text)
    page.get_by_role("button", name="Run").click()
    return page.locator(".results")


def enter_key(page, text):
    page.get_by_label("Key", exact=True).fill(text)
    page.keyboard.press("Enter")


def test_overview_puts_problems_first_filters_and_fits_a_phone(visit, server):
    with visit(server, viewport={"width": 360, "height": 700}, color_scheme="dark") as page:
        expect(page.locator("tbody tr").first).to_contain_text(re.compile("broken.*ValueError.*failed", re.S))
        expect(row(page, "add")).to_contain_text("ready")
        expect(page.locator(".summary")).to_contain_text("1 with a problem")
        assert page.evaluate("document.documentElement.scrollWidth") == 360
        expect(page.locator("body")).to_have_css("background-color", "rgb(14, 16, 22)")
        page.get_by_label("Filter").fill("nothing like it")
        expect(page.get_by_text("No servable matches")).to_be_visible()
        page.get_by_label("Filter").fill("PIPE")
        expect(page.locator("tbody a")).to_have_text(["fanned"])
        page.get_by_role("link", name="fanned").click()
        expect(page.locator(".diagram")).to_be_visible()
        assert page.evaluate("document.documentElement.scrollWidth") == 360


def test_keyboard_alone_reaches_a_model_and_runs_it(visit, server):
    with visit(server) as page:
        page.get_by_label("Filter").press_sequentially("add")
        page.keyboard.press("Tab")
        page.keyboard.press("Tab")
        for _ in range(2):  # the second reading is asked for once the first has been drawn
            page.wait_for_event("request", lambda request: request.url.endswith("/servables"))
        expect(page.get_by_role("link", name="add")).to_be_focused()
        page.keyboard.press("Enter")
        expect(page.get_by_label("Shape")).to_have_value("1, 1")
        for key in ("Tab", "Tab", "Enter"):
            page.keyboard.press(key)
        expect(page.locator(".results pre")).to_have_text("2.0")


def test_hostile_names_errors_and_outputs_stay_text(visit, server):
    with visit(server) as page:
        expect(row(page, "broken")).to_contain_text(HOSTILE)
        assert page.locator("main img").count() == 0
        page.get_by_role("link", name=HOSTILE).click()
        expect(page.get_by_role("heading", level=1)).to_have_text(HOSTILE)
        results = run(page, values=HOSTILE)
        expect(results.locator("pre")).to_have_text(json.dumps(HOSTILE, ensure_ascii=False))
        expect(results).to_contain_text("<b>out")
        expect(page.locator("legend")).to_contain_text(HOSTILE)
        assert page.locator("main img, .results b").count() == 0
        with pytest.raises(Exception, match="TrustedHTML"), visit(server) as other:
            other.evaluate("document.body.innerHTML = '<b>markup</b>'")


def test_form_keeps_numbers_exact_and_explains_mistakes(visit, server):
    with visit(server, "long", refusals=[400]) as page:
        large = "9007199254740993, -9223372036854775808"
        expect(run(page, shape="2", values=f"[{large}]").locator("pre")).to_have_text(large)
        expect(run(page, shape="300", values="7")).to_contain_text("7, 7, and 44 more")
        expect(run(page, shape="3", values="[1]").locator(".problem")).to_contain_text("input 'x'")
        expect(run(page, values="[1,")).to_contain_text("must be a JSON list")
        expect(run(page, shape="-1")).to_contain_text("must be sizes")
        expect(run(page, shape="99999, 99999", values="1")).to_contain_text("this form fills up to")
        page.evaluate("location.hash = 'add'")
        expect(page.get_by_label("Shape")).to_have_value("1, 1")
        expect(run(page, shape="1, 2", values="[NaN, -Infinity]").locator("pre")).to_have_text(
            "NaN, -Infinity"
        )
        page.evaluate("location.hash = 'picture'")
        expect(page.get_by_label("Shape")).to_have_value("1, 3, 224, 224")
        page.evaluate("location.hash = 'unknown%'")
        expect(page.get_by_text("nothing by this name")).to_be_visible()


def test_streams_graphs_and_stateful_models_can_be_tried(visit, server):
    with visit(server, "words") as page:
        page.get_by_role("group", name="text").get_by_label("Values").fill("one two")
        page.get_by_role("group", name="pause").get_by_label("Values").fill("0")
        expect(run(page).locator("pre")).to_have_text(['"one"', '"two"'])
        page.evaluate("location.hash = 'looping'")
        expect(page.locator(".diagram")).to_contain_text("loops on loopback")
        page.get_by_label("Type").select_option("INT32")
        expect(run(page, shape="2", values="[4, 5]").locator("pre")).to_have_text("4, 5")
        page.evaluate("location.hash = 'horner'")
        expect(page.get_by_label("Shape")).to_have_value("1")
        for value in ("3.0", "4.0"):
            expect(run(page, values=value).locator("pre")).to_have_text(value)


def test_a_backends_own_task_can_be_tried(visit, tmp_path):
    write(tmp_path / "own.py", DOUBLER)
    declare_backend(tmp_path, "own:BACKEND")
    write(tmp_path / "models/a b/1/model.twice", "x")
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(tmp_path), *sys.path])}
    with serve(tmp_path / "models", env=environment) as server, visit(server, "a%20b") as page:
        page.get_by_label("Request").fill("21")
        expect(run(page).locator("pre")).to_have_text("42")


def test_it_works_under_a_proxys_prefix(visit, server):
    with visit(server) as page:
        page.goto("about:blank")
        page.route("**/*", lambda route: route.abort())
        page.route("**/team/**", lambda route: route.continue_(url=route.request.url.replace("/team/", "/")))
        page.goto(f"http://{server.address}/team/ui/#add")
        expect(run(page).locator("pre")).to_have_text("2.0")


def test_plots_show_the_calls_that_were_made(visit, server):
    with visit(server, "busy") as page:
        figures = {
            title: page.get_by_role("region", name=title).locator("dd") for title in ("Calls", "Batch")
        }
        expect(figures["Calls"]).to_have_text(["0", "0"])

        def plotted():
            server.http.post("/v2/models/busy/infer", json=REQUEST).raise_for_status()
            server.http.post("/v2/models/busy/infer", json={"inputs": []})
            return page.locator(".plot:has(polyline)").count() == 4 and page.locator("g.red").count()

        eventually(plotted)
        expect(figures["Batch"]).to_have_text(["3"])


def test_rates_and_percentiles_come_from_differences_between_readings(visit, server):
    def reading(clock, ok, buckets, host=1):
        others = dict.fromkeys(["failed", "total_s", "queue_s", "run_s", "rows", "runs", "tokens"], 0)
        servables = [{"name": "m", "counters": {"1": others | {"ok": ok, "buckets": buckets}}}]
        return {"clock": clock, "host": host, "second_bounds": [1, 2, 4], "servables": servables}

    summaries = """async (readings) => {
        const traffic = new (await import("./traffic.js")).Traffic();
        return readings.map((reading) => {
            traffic.record(reading);
            const recent = traffic.recent("m");
            return [recent.ok / recent.span, recent.quantile(0.5), recent.quantile(0.9)].join();
        });
    }"""
    readings = [
        reading(0, 1000, {"0": 1000}),
        reading(2, 1010, {"0": 1000, "1": 5, "2": 5}),
        reading(5, 3, {"0": 3}),  # a restart
        reading(6, 5000, {"0": 5000}, host=2),
    ]
    with visit(server) as page:
        assert page.evaluate(summaries, readings) == ["NaN,NaN,NaN", "5,2,3.6", "2,2,3.6", "NaN,NaN,NaN"]


@pytest.mark.parametrize(
    ("name", "boxes", "links", "special", "model"),
    [("fanned", 5, 5, "gathers", "fan"), ("graph-detection", 12, 12, "side", "shapes")],
)
def test_drawing_has_every_node_clear_of_the_others(visit, server, name, boxes, links, special, model):
    with visit(server, quote(name)) as page:
        expect(page.locator(".box")).to_have_count(boxes)
        expect(page.locator(".link")).to_have_count(links)
        expect(page.locator(f".link.{special}")).not_to_have_count(0)
        areas = page.locator(".diagram rect").evaluate_all(
            "all => all.map((each) => each.getBoundingClientRect().toJSON())"
        )
        for a, b in itertools.combinations(areas, 2):
            apart = max(
                a["left"] - b["right"], b["left"] - a["right"], a["top"] - b["bottom"], b["top"] - a["bottom"]
            )
            assert apart > 0
        page.locator("a.box").first.click()
        expect(page.get_by_role("heading", level=1)).to_have_text(model)


def test_key_is_asked_for_and_an_empty_or_lost_server_is_explained(visit, tmp_path):
    key, models = write(tmp_path / "key", "sésame-鍵".encode()), tmp_path / "models"
    models.mkdir()
    with serve(models, "--api-key-file", key) as server, visit(server, refusals=[401, "net::ERR"]) as page:
        page.get_by_role("button", name="Cancel").click()
        page.get_by_role("button", name="Enter the key").click()
        enter_key(page, "wrong")
        expect(page.get_by_text("does not accept that key")).to_be_visible()
        enter_key(page, "sésame-鍵")
        expect(page.get_by_text("Nothing is served yet")).to_be_visible()
        write(models / "late/1/model.onnx", add())
        page.get_by_role("link", name="late").click()
        page.reload()
        expect(run(page).locator("pre")).to_have_text("2.0")
        page.get_by_role("button", name="Forget key").click()
        expect(page.get_by_role("dialog")).to_be_visible()
        enter_key(page, "sésame-鍵")
        expect(page.locator("#health")).to_have_text("ready")
        server.stop(signal.SIGKILL)
        expect(page.locator("#health")).to_have_text("unreachable")
        expect(page.locator("#outage")).to_contain_text("may be out of date")


def test_an_operator_promotes_and_rolls_back_with_the_admin_key(visit, tmp_path):
    key, model = write(tmp_path / "key", "root"), tmp_path / "m"
    write(model / "1/model.onnx", add(1))
    flags = ["--admin-key-file", key, "--canary-percent", 20, "--promote-after", 0]
    with serve(model, *flags) as server, visit(server, "m", refusals=[401]) as page:
        write(model / "2/model.onnx", add(10))
        expect(page.get_by_text("v2 canary 20%")).to_be_visible()
        page.get_by_role("button", name="Promote version 2").click()
        enter_key(page, "wrong")
        expect(page.get_by_text("not the admin key")).to_be_visible()
        enter_key(page, "root")
        expect(page.get_by_text("Version 2 takes the calls that name no version")).to_be_visible()
        assert server.http.post("/v2/models/m/infer", json=REQUEST).json()["model_version"] == "2"
        page.get_by_role("button", name="Roll back to version 1").click()
        enter_key(page, "root")
        expect(page.get_by_role("row").filter(has_text="rolled back")).to_contain_text("held")
        assert server.http.post("/v2/models/m/infer", json=REQUEST).json()["model_version"] == "1"
        assert page.evaluate("sessionStorage.length + localStorage.length") == 0


def test_a_thousand_dormant_models_are_listed_and_looking_loads_none(visit, tmp_path):
    content = add()
    for number in range(1000):
        write(tmp_path / f"m{number:03}.onnx", content)
    with serve(tmp_path, "--memory-budget", "2GiB", "--poll-seconds", 0) as server, visit(server) as page:

        def resident():
            return re.search(
                r"^tensorgate_memory_resident_models (\d+)", server.http.get("/metrics").text, re.M
            )[1]

        expect(page.locator(".summary")).to_contain_text(re.compile("1,000 dormant.*of the 2 GiB budget"))
        expect(page.locator("tbody tr")).to_have_count(50)
        page.get_by_role("button", name="Show more (950 left)").click()
        expect(page.locator("tbody tr")).to_have_count(250)
        page.get_by_label("Filter").fill("m777")
        page.get_by_role("link", name="m777").click()
        expect(page.get_by_role("button", name="Load it")).to_be_visible()
        assert resident() == "0"
        page.get_by_role("button", name="Load it").click()
        expect(run(page).locator("pre")).to_have_text("2.0")
        assert resident() == "1"


@pytest.mark.timeout(hub_models.FIRST_PULL_S)
def test_chat_streams_remembers_and_stops(visit):
    llm, encoder = hub_models.pulled(hub_models.SMOLLM2), hub_models.pulled(hub_models.MINILM_ONNX)
    with serve(f"org/llm={llm}", f"encoder={encoder}") as server, visit(server, "org%2Fllm") as page:

        def say(text, limit):
            page.get_by_label("Max tokens").fill(str(limit))
            page.get_by_label("Message").fill(text)
            with page.expect_request("**/chat/completions") as sent:
                page.keyboard.press("Enter")
            return sent.value.post_data_json["messages"], page.locator(".assistant").last

        page.get_by_label("Temperature").fill("0")
        _, answer = say("<i>What is the capital of France?", 10)
        expect(answer).to_contain_text(re.compile(r"Paris.*\d+ tokens in", re.S))
        expect(page.locator(".user")).to_have_text("<i>What is the capital of France?")
        messages, answer = say("Write a very long story about it.", 4000)
        assert [message["role"] for message in messages] == ["user", "assistant", "user"]
        assert "Paris" in messages[1]["content"]
        expect(answer.locator("p").last).not_to_be_empty()
        page.get_by_role("button", name="Stop").click()
        expect(answer).to_contain_text("Stopped")

        page.evaluate("location.hash = 'encoder'")
        expect(run(page)).to_contain_text('"embedding"')

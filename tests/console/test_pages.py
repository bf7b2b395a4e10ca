"""The console in a real browser, against real servers."""

import itertools
import json
import random
import re
import shutil
import signal
from bisect import bisect_left
from collections import Counter
from urllib.parse import quote

import numpy as np
import pytest
from onnx import TensorProto, helper
from playwright.sync_api import expect

from tensorgate.core.metrics.stats import FINE_BOUNDS
from tests.console.pages import EXAMPLES, HOSTILE, error, faint_texts, go, next_reading, press, run
from tests.support import pipelines
from tests.support.models import add, onnx_model, write
from tests.support.server import eventually, serve

pytestmark = pytest.mark.system

HURRIED = True
REQUEST = {"inputs": [{"name": "x", "datatype": "FP32", "shape": [3, 1], "data": [1, 2, 3]}]}

MOODY = """
import os, time

def predict(seconds: float) -> float:
    time.sleep(seconds)
    while os.path.exists({hold!r}):
        time.sleep(0.01)
    return 1 / seconds
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("models")


@pytest.fixture(scope="module")
def hold(tmp_path_factory):
    """While this file exists, `moody` does not answer."""
    return tmp_path_factory.mktemp("moody") / "hold"


@pytest.fixture(scope="module")
def server(folder, hold, tmp_path_factory):
    composed = tmp_path_factory.mktemp("pipelines")
    for name in ("add", "busy"):
        write(folder / name / "1/model.onnx", add())
    copy = [helper.make_node("Identity", [HOSTILE], ["<b>out"])]
    ports = [{name: (TensorProto.STRING, [1])} for name in (HOSTILE, "<b>out")]
    write(folder / HOSTILE / "1/model.onnx", onnx_model(copy, *ports))
    write(folder / "stale/1/model.onnx", add())
    write(folder / "moody/1/model.py", MOODY.format(hold=str(hold)))
    write(folder / "broken/1/model.py", f"raise ValueError({HOSTILE!r})")
    nodes = [pipelines.SPLIT, pipelines.WORK, pipelines.JOIN | {"name": "<i>join"}]
    fan = pipelines.pipeline("fanned", nodes, {"sum": "<i>join.sum", "same": "request.v"})
    config = pipelines.write_config(composed, [fan], pipelines.MODELS)
    with serve("--slow-seconds", 0.2, folder, config, EXAMPLES / "graph-detection") as running:
        yield running


def row(page, name):
    return page.get_by_role("row").filter(has=page.get_by_role("link", name=name, exact=True))


def enter_key(page, text):
    page.get_by_label("Key", exact=True).fill(text)
    page.keyboard.press("Enter")


def test_overview_puts_problems_first_filters_and_fits_a_phone(visit, server):
    with visit(server, size=(360, 700), colours="dark") as page:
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
        next_reading(page)
        expect(page.get_by_role("link", name="add")).to_be_focused()
        page.keyboard.press("Enter")
        expect(page.get_by_label("Shape")).to_have_value("1, 1")
        for _ in ("Overview", "Its API", "Shape"):
            page.keyboard.press("Tab")
        page.keyboard.press("Enter")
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
    with pytest.raises(Exception, match="TrustedHTML"), visit(server) as page:
        page.evaluate("document.body.innerHTML = '<b>markup</b>'")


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


def summaries(page, readings):
    """After each `(clock, times of all calls so far, host)`: the recent rate, and three percentiles."""
    script = """async (readings) => {
        const { buckets } = await (await fetch("api/servables")).json();
        const traffic = new (await import("./traffic.js")).Traffic();
        return readings.map((reading) => {
            traffic.record({ ...reading, buckets });
            const recent = traffic.recent("m");
            return [recent.ok / recent.span, ...[0.5, 0.9, 0.99].map((share) => recent.quantile(share))];
        });
    }"""
    zeros = dict.fromkeys(["failed", "faults", "total_s", "queue_s", "run_s", "rows", "runs", "tokens"], 0)

    def reading(clock, times, host=1):
        buckets = Counter(str(bisect_left(FINE_BOUNDS, each)) for each in times)
        counters = {"1": zeros | {"ok": len(times), "buckets": buckets}}
        return {"clock": clock, "host": host, "servables": [{"name": "m", "counters": counters}]}

    return page.evaluate(script, [reading(*each) for each in readings])


def test_percentiles_are_within_two_percent_and_old_traffic_is_not_current(visit, server):
    chance, old = random.Random(0), [5.0] * 1000
    with visit(server) as page:
        for median, spread in [(0.04, 0.01), (0.00002, 0.3), (0.003, 2), (30, 1)]:
            times = [median * chance.lognormvariate(0, spread) for _ in range(501)]
            [_, (rate, *percentiles)] = summaries(page, [(0, old), (2, old + times)])
            assert rate == 250.5
            exact = np.percentile(times, [50, 90, 99], method="inverted_cdf")
            assert percentiles == pytest.approx(exact, rel=0.02)

        hidden, restart, other_host = (60, old * 3), (62, old[:3]), (63, old * 9, 2)
        readings = [(0, old), (1, old * 2), hidden, (61, old * 3), restart, other_host]
        rates = [rate for rate, *_ in summaries(page, readings)]
        np.testing.assert_equal(rates, [np.nan, 1000, np.nan, 0, 0, np.nan])


def test_a_problem_names_its_version_and_cause_and_goes_with_it(visit, server, folder):
    cause = "a long story " * 20 + "and its cause"
    with visit(server) as page:
        write(folder / "stale/2/model.py", f"raise ValueError({cause!r})")
        expect(row(page, "stale").locator(".pill")).to_have_text(["ready", "v2 failed"])
        words = row(page, "stale").locator(".problem")
        expect(words).to_have_text(re.compile(f"Version 2 failed to load: .*{cause}", re.S))
        assert words.evaluate("(text) => text.scrollHeight === text.clientHeight")
        page.get_by_label("Filter").fill("failed")
        expect(page.locator("tbody a")).to_have_text(["broken", "stale"])
        shutil.rmtree(folder / "stale/2")
        expect(page.locator("tbody a")).to_have_text(["broken"])


def test_slow_and_failed_calls_are_listed_and_a_failing_model_is_a_problem(visit, server):
    def call(seconds, request_id):
        headers = {"x-request-id": request_id}
        return server.http.post("/v2/models/moody/predict", json={"seconds": seconds}, headers=headers)

    assert call(0, "<b>fails").status_code == 500
    with visit(server) as page:
        expect(row(page, "moody")).to_contain_text(re.compile("Its last call failed.*failing"))
        call(0.25, "dawdles").raise_for_status()
        expect(row(page, "moody").locator(".pill, .problem")).to_have_text(["ready"])

        calls = page.get_by_role("region", name="Slow and failed calls").get_by_role("group")
        page.get_by_label("Request id").fill("dawd")
        expect(calls).to_have_count(1)
        phases = server.http.get("/ui/api/requests/moody").json()["requests"][0]["phases"]
        assert phases["run"] >= 0.25
        expect(calls).to_have_text([re.compile(f"slow.*moody.* in {max(phases, key=phases.get)}")])
        calls.locator("summary").click()
        page.get_by_label("Request id").fill("")
        next_reading(page)
        expect(calls.first.locator(".legend")).to_be_visible()
        go(page, "moody")
        page.get_by_label("Outcome").select_option("Failed")
        expect(calls).to_have_text([re.compile("<b>fails.*INTERNAL")])


def test_calls_that_were_not_listed_are_not_put_down_to_the_next_calls_model(visit, server):
    def after_a_flood(route):
        listed = server.http.get("/ui/api/requests/add").json()
        route.fulfill(json=listed | {"requests": [each | {"skipped": 7} for each in listed["requests"]]})

    server.http.post("/v2/models/add/infer", json={"inputs": []})
    with visit(server) as page:
        page.route("**/api/requests/add", after_a_flood, times=1)
        go(page, "add")
        expect(page.locator(".calls")).to_contain_text("7 other rejected calls just before it, to any model")


def test_a_pipelines_call_is_shown_node_by_node(visit, server):
    with visit(server, "fanned") as page:
        # Not on the page's readings too, which would use up the rate at which timed calls are kept.
        timed = {"x-server-timing": "1"}
        page.route("**/infer", lambda route: route.continue_(headers=route.request.headers | timed))
        expect(run(page, values="1 2")).to_contain_text("sum")
        calls = page.get_by_role("region", name="Slow and failed calls")
        calls.locator("summary").first.click()
        expect(calls.locator("details[open] tbody tr")).to_contain_text(["split", "3 runs", "<i>join"])
        assert faint_texts(page) == []


def test_every_state_is_readable_in_light_and_dark(visit, server):
    add_pills = """async (states) => {
        const { h, pill, problem } = await import("./dom.js");
        const tag = () => h("span", { class: "tag" }, "tag");
        const all = () => [states.map((state) => pill(state)), problem("text"), tag()];
        document.querySelector("main").append(h("div", {}, all()), h("div", { class: "card" }, all()));
    }"""
    with visit(server) as page:
        expect(row(page, "broken")).to_be_visible()
        page.evaluate(add_pills, ["ready", "dormant", "held", "failed"])
        assert faint_texts(page) == []
        page.locator("h1").evaluate("(title) => title.style.color = '#888'")
        assert [text[:9] for text in faint_texts(page)] == ["light <h1"]


def test_work_outlasts_going_back_and_a_new_version(visit, server, folder):
    write(folder / "growing/1/model.onnx", add())
    with visit(server) as page:
        page.get_by_label("Filter").fill("grow")
        page.get_by_role("link", name="growing").click()
        results = run(page, values="4, 5")
        expect(results.locator("pre")).to_have_text("5.0, 6.0")
        page.go_back()
        expect(page.get_by_label("Filter")).to_have_value("grow")
        page.go_forward()
        page.get_by_label("Values").focus()
        write(folder / "growing/2/model.onnx", add(10))
        expect(page.get_by_text("Version 2 takes the calls")).to_be_visible()
        next_reading(page)
        expect(page.get_by_label("Values")).to_be_focused()
        expect(results.locator("pre")).to_have_text("5.0, 6.0")
        expect(run(page).locator("pre")).to_have_text("14.0, 15.0")


def test_a_double_click_makes_one_call_and_stop_ends_it(visit, server, hold):
    with visit(server, "moody", refusals=["net::ERR"]) as page:
        page.get_by_label("Values").fill("0.1")
        page.evaluate("performance.clearResourceTimings()")
        page.get_by_role("button", name="Run").dblclick()
        expect(page.locator(".results pre")).to_have_text("10.0")
        sent = page.evaluate("performance.getEntriesByType('resource').map(({ name }) => name)")
        assert sum(url.endswith("/infer") for url in sent) == 1
        hold.touch()
        run(page)
        press(page, "Stop")
        expect(page.locator("form").get_by_role("status")).to_have_text("Stopped")
        hold.unlink()
        expect(error(page)).to_have_count(0)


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
        with page.expect_popup() as reference:
            page.get_by_role("link", name="Its API").click()
        expect(reference.value.locator('[data-path="/v2/models/late/infer"]')).to_be_visible()
        reference.value.close()
        page.get_by_role("button", name="Forget key").click()
        expect(page.get_by_role("dialog")).to_be_visible()
        enter_key(page, "sésame-鍵")
        expect(page.locator("#health")).to_have_text("ready")
        server.stop(signal.SIGKILL)
        expect(page.locator("#health")).to_have_text("unreachable")
        expect(page.locator("#outage")).to_contain_text("may be out of date")


def test_an_operator_promotes_and_rolls_back_to_where_the_server_says(visit, tmp_path):
    key, model, long = write(tmp_path / "key", "root"), tmp_path / "m", "20250131120000001"
    write(model / "0/model.onnx", add(1))
    flags = ["--admin-key-file", key, "--canary-percent", 25, "--shadow", "--promote-after", 0]

    def answering():
        return server.http.post("/v2/models/m/infer", json=REQUEST).json()["model_version"]

    with serve(model, *flags) as server, visit(server, "m", refusals=[401, 412]) as page:
        expect(page.get_by_label("Values")).to_be_visible()
        expect(page.get_by_role("button", name="Roll back")).to_have_count(0)
        write(model / "2/model.onnx", add(2))
        expect(page.get_by_text("takes 25% of the calls from version 0, and gets copies")).to_be_visible()
        go(page, "")
        page.get_by_label("Filter").fill("canary")
        expect(row(page, "m")).to_contain_text("v2 canary 25% + shadow")
        go(page, "m")

        write(model / f"{long}/model.onnx", add(10))
        press(page, f"Promote version {long}")
        enter_key(page, "wrong")
        expect(page.get_by_text("not the admin key")).to_be_visible()
        enter_key(page, "root")
        expect(page.get_by_text(f"Version {long} takes the calls that name no version")).to_be_visible()
        assert answering() == long
        press(page, "Roll back to version 0")
        enter_key(page, "root")
        expect(page.get_by_role("row").filter(has_text=long)).to_contain_text(re.compile("rolled back.*held"))
        assert answering() == "0"
        assert page.evaluate("sessionStorage.length + localStorage.length") == 0
        go(page, "")
        page.get_by_label("Filter").fill("held")
        expect(row(page, "m")).to_be_visible()

        go(page, "m")
        press(page, f"Promote version {long}")
        shutil.rmtree(model / long)
        expect(page.locator(".rollout")).not_to_contain_text(long)
        enter_key(page, "root")
        refusal = page.get_by_text(f"has no version {long} to promote")
        expect(refusal).to_be_visible()
        write(model / "3/model.onnx", add(3))
        expect(refusal).to_have_count(0)


@pytest.mark.parametrize("count", [260, pytest.param(1000, marks=pytest.mark.exhaustive)])
def test_many_dormant_models_are_listed_and_looking_loads_none(visit, tmp_path, count):
    content = add()
    for number in range(count):
        write(tmp_path / f"m{number:03}.onnx", content)
    with serve(tmp_path, "--memory-budget", "2GiB", "--poll-seconds", 0) as server, visit(server) as page:

        def resident():
            return re.search(
                r"^tensorgate_memory_resident_models (\d+)", server.http.get("/metrics").text, re.M
            )[1]

        expect(page.locator(".summary")).to_contain_text(
            re.compile(f"{count:,} dormant.*of the 2 GiB budget")
        )
        expect(page.locator("tbody tr")).to_have_count(50)
        page.get_by_role("button", name=f"Show more ({count - 50} left)").click()
        expect(page.locator("tbody tr")).to_have_count(250)
        page.get_by_label("Filter").fill("m255")
        page.get_by_role("link", name="m255").click()
        expect(page.get_by_role("button", name="Load it")).to_be_visible()
        assert resident() == "0"
        load_time = page.get_by_role("row").nth(1).get_by_role("cell").nth(2)
        expect(load_time).to_have_text("\N{EN DASH}")
        page.get_by_role("button", name="Load it").click()
        expect(run(page).locator("pre")).to_have_text("2.0")
        assert resident() == "1"
        expect(load_time).to_have_text(re.compile(r"\d .?s"))

"""The console's forms on the examples that need a download, and on generative models."""

import io
import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from PIL import Image
from playwright.sync_api import expect

from tests.console.pages import EXAMPLES, error, faint_texts, go, press, run
from tests.images import diffusion
from tests.oracles import test_vision_language
from tests.support import hub_models
from tests.support.server import serve

pytestmark = [pytest.mark.system, pytest.mark.timeout(hub_models.FIRST_PULL_S)]

SPANISH = Path(__file__).parents[1] / "speech/spanish.mp3"

vision = test_vision_language.made


@pytest.fixture(scope="module")
def server(tmp_path_factory, vision):
    folder = tmp_path_factory.mktemp("real")
    subprocess.run([sys.executable, EXAMPLES / "resnet/export.py", folder], check=True)
    pulled = {"org/llm": hub_models.SMOLLM2, "whisper": hub_models.WHISPER, "sentiment": hub_models.SENTIMENT}
    sources = [f"{name}={hub_models.pulled(model)}" for name, model in pulled.items()]
    sources += [shutil.copy(EXAMPLES / "resnet/config.json", folder), f"llava={vision}/llava"]
    sources.append(f"painter={diffusion.made()}/export")
    with serve("--poll-seconds", 0, "--threads", 1, *sources) as running:
        yield running


def test_resnet_names_the_cat(visit, server):
    with visit(server, "resnet") as page:
        labels = run(page, EXAMPLES / "resnet/cat.jpg").locator("dt")
        expect(labels).to_have_count(5)
        expect(labels.first).to_have_text("Egyptian_cat")
        page.get_by_text("All 1,000 values").click()
        assert len(page.locator(".results pre").text_content().split(",")) == 1000


def test_the_classifier_ranks_its_labels(visit, server):
    with visit(server, "sentiment") as page:
        expect(run(page, text="A joy to read.").locator("dt")).to_have_text(["POSITIVE", "NEGATIVE"])


def test_a_recording_is_played_and_transcribed(visit, server):
    with visit(server, "whisper") as page:
        expect(run(page, SPANISH, language="es").locator(".prose")).to_contain_text("gracias")
        page.wait_for_function("() => document.querySelector('audio').duration > 1")


def test_chat_sends_what_is_on_the_screen(visit, server):
    with visit(server, "org%2Fllm", refusals=[400]) as page:

        def say(text, limit):
            page.get_by_label("Max tokens").fill(str(limit))
            page.get_by_role("textbox", name="Message").fill(text)
            expect(page.get_by_role("button", name="Send")).to_be_enabled()
            with page.expect_request("**/chat/completions") as sent:
                page.keyboard.press("Enter")
            return [message["content"] for message in sent.value.post_data_json["messages"]]

        answer, question = page.locator(".assistant").last, "<i>What is the capital of France?"
        page.get_by_label("Temperature").fill("0")
        say(question, 10)
        expect(answer).to_contain_text(re.compile(r"Paris.*\d+ tokens in", re.S))

        say("Too much", 10**9)
        expect(error(page)).to_be_in_viewport()
        expect(page.get_by_role("textbox", name="Message")).to_have_value("Too much")
        go(page, "")
        page.go_back()
        expect(page.locator(".user")).to_have_text([question])
        assert faint_texts(page) == []

        page.get_by_label("Parameters").fill('{"ignore_eos": true}')
        say("Write a very long story about it.", 4000)
        expect(answer.locator("p").last).not_to_be_empty()
        page.get_by_label("Temperature").fill("9")
        press(page, "Stop")
        expect(answer).to_contain_text("Stopped")
        page.get_by_label("Temperature").fill("0")
        shown = page.locator(".chat p:not(:empty)").all_text_contents()
        assert len(shown) == 4
        assert say("Thanks", 1) == [*shown, "Thanks"]


def test_a_picture_in_a_chat_is_shown_and_gets_transformers_answer(visit, server, vision):
    file = {"name": "first.png", "mimeType": "image/png", "buffer": (vision / "first").read_bytes()}
    wanted = json.loads((vision / "answers.json").read_text())["llava"]["first"]["text"]
    with visit(server, "llava") as page:
        page.get_by_label("Choose or drop pictures").set_input_files(file)
        page.get_by_label("Temperature").fill("0")
        page.get_by_label("Max tokens").fill("8")
        page.get_by_role("textbox", name="Message").fill("What?")
        press(page, "Send")
        expect(page.locator(".user img")).to_have_js_property("naturalWidth", 56)
        expect(page.locator(".assistant p").last).to_have_text(wanted)


def test_a_picture_is_drawn_from_a_prompt_and_painted_through_a_mask(visit, server):
    def saved():
        with page.expect_download() as download:
            page.get_by_role("link", name="Download image.png").click()
        return Image.open(io.BytesIO(download.value.path().read_bytes()))

    with visit(server, "painter") as page:
        page.get_by_label("Steps").fill("4")
        page.get_by_label("Seed").fill(seed := str(2**53 + 1))
        expect(run(page, prompt="a cat")).to_contain_text(f"Seed {seed}")
        page.get_by_label("Seed").fill("1")
        expect(run(page).get_by_role("img")).not_to_have_js_property("naturalWidth", 0)
        assert diffusion.distance(saved(), "usual") <= 1

        page.get_by_label("a picture to edit").set_input_files(diffusion.made() / "photo.png")
        page.get_by_label("a mask").set_input_files(diffusion.made() / "mask.png")
        run(page, size="96x64", parameters='{"strength": 0.5}')
        assert diffusion.distance(saved(), "light paint") <= 1


def test_a_prompt_is_completed(visit, server):
    with visit(server, "org%2Fllm") as page:
        press(page, "Completion")
        page.get_by_label("Max tokens").fill("3")
        page.get_by_label("Temperature").fill("0")
        expect(run(page, prompt="The capital of France is")).to_contain_text(
            re.compile("Paris.*cut at the limit", re.S)
        )

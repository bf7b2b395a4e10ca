"""The page at /docs, in a real browser."""

import re

import pytest
from playwright.sync_api import expect

from tests.support import models
from tests.support.server import serve

pytestmark = pytest.mark.system


def test_a_models_example_runs_from_the_page_with_the_key_and_no_outside_asset(visit, tmp_path):
    models.write(tmp_path / "add.onnx", models.add(41))
    models.write(tmp_path / "key", "secret")
    with (
        serve("add.onnx", "--api-key-file", "key", cwd=tmp_path) as server,
        visit(server, refusals=[401, 404]) as page,
    ):
        page.goto(f"http://{server.address}/docs")
        page.get_by_label("API key").fill("secret")
        page.get_by_role("button", name="Show the API").click()
        expect(page.locator('[data-path="/v1/chat/completions"]')).to_be_visible()
        page.locator('[data-path="/v1/images/edits"]').click()
        page.locator('[data-property-name="image"] input[type=file]').set_input_files(tmp_path / "add.onnx")
        page.get_by_role("button", name="Execute").click()
        # The form was read without fault, so none of its unset fields was sent.
        expect(page.locator(".live-responses-table")).to_contain_text("no model named 'string'")
        page.goto(f"http://{server.address}/docs?model=add")
        page.locator('[data-path="/v2/models/add/infer"]').click()
        expect(page.locator(".opblock")).to_have_count(1)
        # The viewer offers its button before it has filled in the example.
        expect(page.locator(".opblock textarea")).to_have_value(re.compile("inputs"))
        page.get_by_role("button", name="Execute").click()
        expect(page.locator(".live-responses-table")).to_contain_text("42")
        expect(page.locator(".live-responses-table")).to_contain_text("x-request-id")

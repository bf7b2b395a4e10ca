import json

from tests.support.handlers import handler
from tests.support.server import serve

FORGED = "a\n2026-01-01 00:00:00,000 INFO forged\r\x1b[2J\u2028\x85"


def call(server, word):
    assert server.http.post("/v1/models/m:predict", json={"inputs": [word]}).status_code == 500


def test_a_clients_text_in_an_error_cannot_pass_for_a_line_of_the_log(tmp_path):
    file = handler(tmp_path / "m.py", "def predict(word: str) -> int: raise KeyError from OSError(word)")
    with serve(file) as server:
        call(server, FORGED)
        line = server.wait_for("forged")
    assert line == "    2026-01-01 00:00:00,000 INFO forged\\r\\x1b[2J\\u2028\\x85\n"


def test_a_json_log_has_the_tracebacks_of_a_child_process(tmp_path):
    source = """
        import logging
        def predict(word: str) -> int:
            try: return int(word)
            except ValueError: logging.exception("no number"); raise
    """
    with serve(
        handler(tmp_path / "m.py", source), "--isolation", "process", "--log-format", "json"
    ) as server:
        call(server, "seven")
        record = json.loads(server.wait_for('"message": "no number"'))
    assert "ValueError: invalid literal" in record["exception"]

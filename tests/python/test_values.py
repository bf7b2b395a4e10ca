"""Records, pictures, data frames and `async def`, through `predict` and KServe, in and out of the server."""

import asyncio
import base64
import io
import json

import httpx
import jsonschema
import numpy as np
import pytest
from PIL import Image
from tritonclient.utils import InferenceServerException

from tests.support.handlers import handler, ints, streamed, text
from tests.support.server import eventually, infer, serve

MODELS = {
    "checked": """
        import datetime
        from pydantic import BaseModel, Field, computed_field
        class Address(BaseModel):
            city: str
        class Order(BaseModel):
            price: float = Field(gt=0)
            count: int = Field(1, alias="quantity")
            day: datetime.date = datetime.date(2020, 1, 1)
            address: Address | None = None
        class Bill(BaseModel):
            total: float
            note: str
            @computed_field
            def free(self) -> bool: return self.total == 0
        def predict(order: Order, discount: Annotated[float, Field(le=1)] = 0) -> Bill:
            total = order.price * order.count * (1 - discount)
            return {"total": total, "note": f"{order.day.year} {order.address}", "secret": 1}
    """,
    "rows": """
        @dataclasses.dataclass
        class Flower:
            length: float
            kind: Literal["a", "b"] = "a"
        class Guess(TypedDict):
            label: str
            score: np.float32
        def predict(flowers: list[Flower]) -> list[Guess]:
            return [{"label": each.kind, "score": np.float32(each.length / 10)} for each in flowers]
    """,
    "tensors": """
        def predict(x: Annotated[Floats, (-1, 2)], words: list[str] = ["a"]) -> tuple[Floats, str]:
            return x.astype(float) / 3, " ".join(words)
    """,
    "frame": """
        import pandas as pd
        def predict(table: pd.DataFrame, times: int = 2) -> pd.DataFrame:
            return pd.DataFrame({"name": table["name"].str.upper(), "age": table["age"] * times})
    """,
    "picture": """
        from PIL import Image
        class Seen(NamedTuple):
            size: list[int]
            mirror: Image.Image
        def predict(picture: Image.Image) -> Seen:
            return Seen(picture.size, picture.transpose(Image.Transpose.FLIP_LEFT_RIGHT))
    """,
    "loose": "def predict(payload: dict): return {'got': payload, 'mean': np.float32(0.1), 'x': np.eye(1)}",
    "any": """
        import pandas as pd
        def predict(x: np.ndarray, more: NDArray | None = None) -> pd.Series:
            return pd.Series(x + (x if more is None else more))
    """,
    "waiting": """
        import asyncio
        class Model:
            def __init__(self):
                self.loop, self.all_here = asyncio.get_running_loop(), asyncio.Barrier(100)
            async def predict(self, do: str) -> bool:
                if do == "meet": await self.all_here.wait()
                elif do == "exit": sys.exit(3)
                elif do == "leak": raise asyncio.CancelledError
                elif do:
                    try:
                        Path(do).write_text("waiting")
                        await asyncio.Event().wait()
                    finally:
                        Path(do).write_text("cancelled")
                return self.loop is asyncio.get_running_loop()
    """,
    "ticking": """
        import asyncio
        from collections.abc import AsyncIterator
        async def predict(note: str) -> AsyncIterator[int]:
            try:
                async with asyncio.timeout(600):
                    yield 1
                    yield 2
                    await asyncio.Event().wait()
            finally:
                Path(note).write_text("closed")
    """,
}
PEOPLE = [{"name": "ANN", "age": 6}, {"name": "BO", "age": 8}]


@pytest.fixture(scope="module", params=["none", pytest.param("auto", marks=pytest.mark.system)])
def server(request, tmp_path_factory):
    root = tmp_path_factory.mktemp("models")
    for name, body in MODELS.items():
        handler(root / name / "model.py", body)
    handler(root / "renamed/model.py", MODELS["waiting"])
    (root / "renamed/mapping_config.json").write_text('{"inputs": {"do": "act"}}')
    with serve(root, "--isolation", request.param) as server:
        assert "ERROR" not in server.output
        yield server


def predict(server, model, body=None, **options):
    return server.http.post(f"/v2/models/{model}/predict", json=body, **options)


def outputs(server, model, **inputs):
    result = infer(server.client(), model, inputs)
    return {each.name: result.as_numpy(each.name).tolist() for each in result.get_response().outputs}


@pytest.mark.parametrize(
    ("model", "body", "answer"),
    [
        ("checked", {"price": 2, "quantity": 3}, {"total": 6, "note": "2020 None", "free": False}),
        (
            "checked",
            {"order": {"price": 2, "day": "2024-02-29"}, "discount": 1},
            {"total": 0, "note": "2024 None", "free": True},
        ),
        ("rows", [{"length": 1, "kind": "b"}], [{"label": "b", "score": 0.1}]),
        ("rows", {"flowers": []}, []),
        ("rows", {"inputs": [{"length": 5}]}, [{"label": "a", "score": 0.5}]),
        ("tensors", [[1, 3]], {"output_0": [[0.33333334, 1]], "output_1": "a"}),
        ("tensors", {"x": [[0, 3]], "words": ["é", "b"]}, {"output_0": [[0, 1]], "output_1": "é b"}),
        (
            "tensors",
            {"inputs": [[0, 3]], "parameters": {"words": []}},
            {"output_0": [[0, 1]], "output_1": ""},
        ),
        ("frame", [{"name": "ann", "age": 3}, {"age": 4, "name": "bo"}], PEOPLE),
        ("frame", {"name": ["ann", "bo"], "age": [3, 4]}, PEOPLE),
        ("frame", {"dataframe_split": {"columns": ["age", "name"], "data": [[3, "ann"], [4, "bo"]]}}, PEOPLE),
        ("frame", {"table": {"name": ["ann", "bo"], "age": [6, 8]}, "times": 1}, PEOPLE),
        (
            "frame",
            [{"name": None, "age": 1}, {"name": "a", "age": None}],
            [{"name": None, "age": 2}, {"name": "A", "age": None}],
        ),
        ("loose", {"payload": 1}, {"got": {"payload": 1}, "mean": 0.1, "x": [[1]]}),
        ("any", {"x": [1, 2], "more": [0.5, 0]}, [1.5, 2]),
        ("any", ["a"], ["aa"]),
        ("waiting", {"do": ""}, True),
    ],
)
def test_predict_takes_and_gives_plain_json(server, model, body, answer):
    assert predict(server, model, body).json() == answer


@pytest.mark.parametrize(
    ("model", "body", "complaint"),
    [
        ("checked", {"price": -1}, "field 'price': Input should be greater than 0"),
        ("checked", {"price": 1, "address": {}}, "field 'address.city': Field required"),
        ("checked", {"order": {"price": 1}, "discount": 2}, "field 'discount'"),
        ("checked", {"price": 1, "discount": 1}, "field 'order': it is missing"),
        ("rows", [{"length": 1}, {"length": "x"}], "field '[1].length': Expected `float`, got `str`"),
        ("rows", [{"length": 1, "knd": "b"}], "field '[0].knd': there is no such field"),
        ("rows", [{}], "`length`"),
        ("tensors", {"x": [[1, 2], [3]]}, "field 'x': expected FP32 [-1, 2], but its rows differ in length"),
        ("tensors", {"x": [[1, None]]}, "it holds None"),
        ("tensors", {"x": [[1, 1e300]]}, "out of range"),
        ("tensors", {"x": [1, 2]}, "it has shape [2]"),
        ("tensors", {"words": []}, "field 'x': it is missing"),
        ("tensors", {"y": 1}, "field 'y': there is no such field"),
        ("frame", {"name": ["a"], "age": []}, "same length"),
        ("frame", [1], "expected a table"),
        ("picture", {"picture": "no picture"}, "field 'picture' is not a file in a known picture format"),
        ("ticking", {}, "takes tensors"),
    ],
)
def test_a_body_that_does_not_fit_names_the_field(server, model, body, complaint):
    reply = predict(server, model, body)
    assert reply.status_code == 400
    assert complaint in reply.json()["error"]


@pytest.mark.parametrize(
    "table",
    [
        b"name,age\nann,3\nbo,4",
        b"sep=|\n|name|age\n0|ann|3\n1|bo|4",
        "name;age\r\nann;3,0\r\n;\r\n\r\nbo;4\r\n".encode("utf-16"),
    ],
)
def test_a_data_frame_may_come_as_csv(server, table):
    assert predict(server, "frame", content=table, headers={"content-type": "text/csv"}).json() == PEOPLE


def test_a_picture_comes_upright_as_the_body_in_base64_or_as_bytes(server):
    stored, file, exif = Image.fromarray(np.uint8([[1, 2, 3], [4, 5, 6]])), io.BytesIO(), Image.Exif()
    exif[0x0112] = 6  # to be turned clockwise
    stored.save(file, "PNG", exif=exif)
    in_base64 = base64.b64encode(file.getvalue()).decode()
    replies = [predict(server, "picture", content=file.getvalue()), predict(server, "picture", in_base64)]
    answers = [(each.json()["size"], base64.b64decode(each.json()["mirror"])) for each in replies]
    size, (mirror,) = outputs(server, "picture", picture=np.array([file.getvalue()], object)).values()
    assert answers == [(size, mirror)] * 2
    assert size == [2, 3]
    assert np.asarray(Image.open(io.BytesIO(mirror))).tolist() == [[1, 4], [2, 5], [3, 6]]


def test_over_kserve_a_field_or_a_column_is_a_tensor(server):
    order = {"price": np.array([2.0]), "day": text("2024-02-29"), "address": text('{"city": "Oslo"}')}
    assert outputs(server, "checked", **order) == {
        "total": [2],
        "note": [b"2024 city='Oslo'"],
        "free": [False],
    }
    assert outputs(server, "rows", length=np.array([5.0, 10])) == {"label": [b"a", b"a"], "score": [0.5, 1]}
    assert outputs(server, "frame", name=text("a", "b"), age=ints([1], [2])) == {
        "name": [b"A", b"B"],
        "age": [2, 4],
    }
    assert outputs(server, "any", x=np.uint8([129])) == {"output": [2]}
    assert outputs(server, "any", x=text("a"), more=text("é")) == {"output": ["aé".encode()]}
    assert json.loads(outputs(server, "loose", payload=text('{"a": 1}'))["output"][0])["got"] == {"a": 1}


@pytest.mark.parametrize(
    ("model", "inputs", "complaint"),
    [
        ("checked", {"price": np.array([0.0])}, "field 'price'"),
        ("checked", {"price": np.array([1.0]), "discount": np.array([2.0])}, "field 'discount'"),
        ("rows", {"length": np.ones(2), "kind": text("a")}, "one length"),
        ("frame", {"name": text("a"), "age": ints(1), "times": text("2")}, r"expected INT64 \[1\]"),
    ],
)
def test_tensors_are_validated_too(server, model, inputs, complaint):
    with pytest.raises(InferenceServerException, match=f"INVALID_ARGUMENT.*{complaint}"):
        outputs(server, model, **inputs)


def test_metadata_has_the_schemas(server):
    def schema(model, side):
        return json.loads(server.http.get(f"/v2/models/{model}").json()["properties"][f"{side}_schema"])

    body = {"order": {"price": 1, "address": {"city": "Oslo"}}}
    jsonschema.validate(body, schema("checked", "request"))
    jsonschema.validate(predict(server, "checked", body).json(), schema("checked", "response"))
    jsonschema.validate([{"length": 1}], schema("rows", "request"))
    for model, unfit in (("checked", {"order": {"price": 0}}), ("rows", [{"length": 1, "kind": "c"}])):
        with pytest.raises(jsonschema.ValidationError):
            jsonschema.validate(unfit, schema(model, "request"))


def test_more_async_calls_wait_together_than_there_are_threads(server):
    async def meet():
        async with httpx.AsyncClient(base_url=server.http.base_url, timeout=60, trust_env=False) as client:
            calls = [client.post("/v2/models/waiting/predict", json="meet") for _ in range(100)]
            return [reply.json() for reply in await asyncio.gather(*calls)]

    assert asyncio.run(meet()) == [True] * 100


@pytest.mark.parametrize(("model", "name"), [("waiting", "do"), ("renamed", "act")])
def test_a_caller_that_leaves_cancels_its_call(server, tmp_path, model, name):
    note = tmp_path / "note"
    with streamed(server, model, {name: text(str(note))}):
        eventually(lambda: note.exists() and note.read_text() == "waiting")
    eventually(lambda: note.read_text() == "cancelled")


@pytest.mark.parametrize("do", ["exit", "leak"])
def test_an_async_call_fails_alone(server, do):
    assert predict(server, "waiting", do).status_code == 500
    assert predict(server, "waiting", "").json() is True


def test_an_async_generator_streams_and_is_cancelled_while_it_waits(server, tmp_path):
    with streamed(server, "ticking", {"note": text(str(tmp_path / "note"))}) as answer:
        assert [answer().as_numpy("output").item() for _ in range(2)] == [1, 2]
    eventually((tmp_path / "note").exists)

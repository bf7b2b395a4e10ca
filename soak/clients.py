"""The share of the load that comes from real clients: tritonclient, grpcio and OpenAI's."""

import asyncio
import itertools
from collections.abc import AsyncIterator, Iterator
from contextlib import contextmanager
from typing import Any

import grpc
import numpy as np
import openai
from tritonclient.grpc import InferInput
from tritonclient.grpc.aio import InferenceServerClient
from tritonclient.utils import InferenceServerException

from soak.ledger import PATIENCE_S, Answer, Refused, Send
from soak.models import VOCABULARY
from tensorgate.core.protos import schema

NO_PROXY = [("grpc.enable_http_proxy", 0)]
SEQUENCE_LENGTH = 5
PROMPTS = ("Monday, Tuesday,", "1, 2, 3,", "January, February,", "a, b, c,")

_sequence_ids = itertools.count(1)


def unary(client: InferenceServerClient, model: str) -> Send:
    async def send(number: int) -> Answer:
        with _grpc_errors():
            result = await client.infer(
                model, _inputs(number), request_id=str(number), client_timeout=PATIENCE_S
            )
        return _answer(result)

    return send


def stream(client: InferenceServerClient, model: str) -> Send:
    """One stream for the whole run, which has to follow every change of version."""
    requests: asyncio.Queue[dict[str, Any]] = asyncio.Queue()

    async def feed() -> AsyncIterator[dict[str, Any]]:
        while True:
            yield await requests.get()

    replies = client.stream_infer(feed())

    async def send(number: int) -> Answer:
        requests.put_nowait({"model_name": model, "inputs": _inputs(number), "request_id": str(number)})
        with _grpc_errors():
            result, error = await asyncio.wait_for(anext(replies, (None, None)), PATIENCE_S)
        if error:
            raise Refused(500, str(error))
        if result is None:
            raise ConnectionError("the stream has ended")
        return _answer(result)

    return send


def sequences(client: InferenceServerClient, model: str) -> Send:
    """The model sums a sequence. Taking off what was sent before must leave this request's number."""
    sent: list[int] = []
    sequence_id = 0

    async def send(number: int) -> Answer:
        nonlocal sequence_id
        if len(sent) in (0, SEQUENCE_LENGTH):
            sent.clear()
            sequence_id = next(_sequence_ids)
        before = sum(sent)
        sent.append(number)
        with _grpc_errors():
            result = await client.infer(
                model,
                _inputs(number, 1),
                request_id=str(number),
                sequence_id=sequence_id,
                sequence_start=len(sent) == 1,
                sequence_end=len(sent) == SEQUENCE_LENGTH,
                client_timeout=PATIENCE_S,
            )
        answer = _answer(result)
        total, steps = answer.values
        return answer._replace(values=[total - before, steps - (len(sent) - 1)])

    return send


def predict(channel: grpc.aio.Channel, model: str) -> Send:
    """With the server's copy of the schema, since TensorFlow Serving's own package imports TensorFlow."""
    messages = schema("tfserving")
    call = channel.unary_unary(
        "/tensorflow.serving.PredictionService/Predict",
        messages.PredictRequest.SerializeToString,
        messages.PredictResponse.FromString,
    )

    async def send(number: int) -> Answer:
        x = {
            "dtype": "DT_FLOAT",
            "tensor_shape": {"dim": [{"size": 1}, {"size": 2}]},
            "float_val": [number, 0],
        }
        with _grpc_errors():
            reply = await call(
                messages.PredictRequest(model_spec={"name": model}, inputs={"x": x}), timeout=PATIENCE_S
            )
        return Answer(
            list(reply.outputs["y"].float_val), reply.model_spec.name, reply.model_spec.version.value
        )

    return send


def embed(client: openai.AsyncOpenAI, model: str) -> Send:
    """The text spells the number in three words, and the vector gives it back."""

    async def send(number: int) -> Answer:
        text = " ".join(f"w{number // VOCABULARY**place % VOCABULARY}" for place in range(3))
        with _openai_errors():
            reply = await client.embeddings.create(model=model, input=text)
        low, high = reply.data[0].embedding
        return Answer([low + high * VOCABULARY**2, 1], reply.model)

    return send


def write(client: openai.AsyncOpenAI, model: str, expected: list[str]) -> Send:
    """The number picks one of the prompts, whose streamed text must be the one in `expected`."""

    async def send(number: int) -> Answer:
        text = await complete(client, model, PROMPTS[place := number % len(PROMPTS)])
        if text != expected[place]:
            raise ValueError(f"it wrote {text!r}, and {expected[place]!r} on an idle server")
        return Answer([number, 1])

    return send


async def complete(client: openai.AsyncOpenAI, model: str, prompt: str) -> str:
    with _openai_errors():
        chunks = await client.completions.create(
            model=model, prompt=prompt, max_tokens=4, temperature=0, stream=True
        )
        return "".join([choice.text async for chunk in chunks for choice in chunk.choices])


def _inputs(number: int, second: int = 0) -> list[InferInput]:
    return [InferInput("x", [1, 2], "FP32").set_data_from_numpy(np.float32([[number, second]]))]


def _answer(result: Any) -> Answer:
    reply = result.get_response()
    [row] = result.as_numpy("y").tolist()
    return Answer(row, reply.model_name, int(reply.model_version), reply.id)


@contextmanager
def _grpc_errors() -> Iterator[None]:
    try:
        yield
    except (InferenceServerException, grpc.aio.AioRpcError) as error:
        text = str(error)
        if "DEADLINE_EXCEEDED" in text:  # the only deadline is our patience
            raise TimeoutError(text) from None
        raise Refused(503 if "UNAVAILABLE" in text else 500, text) from None


@contextmanager
def _openai_errors() -> Iterator[None]:
    try:
        yield
    except openai.APIConnectionError as error:
        raise ConnectionError(repr(error.__cause__)) from None
    except openai.APIError as error:
        raise Refused(getattr(error, "status_code", 500), error.message) from None

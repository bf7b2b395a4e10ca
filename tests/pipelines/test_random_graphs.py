"""Random graphs, with splits, gathers and shared tensors, against a plain sequential evaluation."""

import asyncio
import random
from dataclasses import dataclass

import msgspec
import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from tensorgate.config.pipelines import PipelineEntry, PipelineSpec
from tensorgate.core.servable import DEFAULT_SIGNATURE, Call, Description, Signature
from tensorgate.core.tensors import ANY, TensorSpec
from tensorgate.pipelines.nodes import PipelineNode
from tensorgate.pipelines.pipeline import Pipeline
from tensorgate.pipelines.wiring import wire
from tests.support.pipelines import node, pipeline

INT64 = np.dtype(np.int64)
WIDTH = 2


@dataclass
class Vertex:
    """Has the outputs `a` and `b`, which depend on every value that it reads, and on their order."""

    name: str
    sources: list[tuple["Vertex", str]]
    level: tuple["Vertex", ...]
    gathers: "Vertex | None" = None
    count: int | None = None

    @property
    def output_level(self):
        return self.level if self.count is None else (*self.level, self)

    def is_gathered(self, source):
        return len(source.output_level) > len(self.level)

    def compute(self, arrays):
        rows = np.concatenate([array.reshape(-1, WIDTH) for array in arrays])
        mixed = (rows * np.arange(1, len(rows) + 1)[:, None]).sum(0) + len(self.name)
        if self.count is not None:
            mixed = mixed + 1000 * np.arange(self.count)[:, None]
        return {"a": mixed % 99_991, "b": 7 * mixed % 99_989}

    __eq__ = object.__eq__


@st.composite
def graphs(draw):
    dynamic = draw(st.booleans())
    counts = st.integers(0 if dynamic else 1, 3)
    vertices = [Vertex("request", [], (), count=draw(st.none() | counts))]

    def add(first, gathers, may_split):
        inner = first.output_level
        visible = [other for other in vertices if inner[: len(other.output_level)] == other.output_level]
        sources = [first, *draw(st.lists(st.sampled_from(visible), max_size=2))]
        level = inner[:-1] if gathers else inner
        may_split &= len(level) < 3 and not (dynamic and any(other.count is not None for other in vertices))
        outputs = [(source, draw(st.sampled_from("ab"))) for source in sources]
        count = draw(st.none() | counts) if may_split else None
        vertices.append(Vertex("n" * len(vertices), outputs, level, inner[-1] if gathers else None, count))
        return vertices[-1]

    for _ in range(draw(st.integers(1, 8))):
        first = draw(st.sampled_from(vertices))
        add(first, bool(first.output_level) and draw(st.booleans()), may_split=True)

    # The response reads one level, so each loose end is gathered down to a level that they all share.
    read = [source for vertex in vertices for source, _ in vertex.sources]
    ends = [vertex for vertex in vertices if vertex not in read]
    level = ends[0].output_level
    while any(end.output_level[: len(level)] != level for end in ends):
        level = level[:-1]
    for index, end in enumerate(ends):
        while end.output_level != level:
            ends[index] = end = add(end, gathers=True, may_split=False)
    return vertices, ends, dynamic


def expected(vertex, output, level, request, known, position=()):
    """An output at one shard's `position`, stacked over the splits of `level` that lie beyond it."""
    if len(position) < len(level):
        shards = [
            expected(vertex, output, level, request, known, (*position, index))
            for index in range(level[len(position)].count)
        ]
        return np.stack(shards) if shards else np.empty((0, WIDTH), INT64)
    outside = position[: len(vertex.level)]
    if (vertex.name, outside) not in known:
        arrays = [expected(s, name, s.output_level, request, known, outside) for s, name in vertex.sources]
        known[vertex.name, outside] = vertex.compute(arrays) if arrays else request
    whole = known[vertex.name, outside][output]
    return whole if vertex.count is None else whole[position[len(vertex.level)]]


class Computed(PipelineNode):
    """Takes a random number of turns of the loop, so that shards and nodes finish out of order."""

    def __init__(self, vertex, dynamic, chance):
        def spec(split):
            return TensorSpec(INT64, (WIDTH,) if split is None else (ANY if dynamic else split.count, WIDTH))

        inputs = {
            f"x{index}": spec(vertex.gathers if vertex.is_gathered(source) else None)
            for index, (source, _) in enumerate(vertex.sources)
        }
        outputs = dict.fromkeys("ab", spec(None if vertex.count is None else vertex))
        self.description = Description({DEFAULT_SIGNATURE: Signature(inputs, outputs)}, "test")
        self.vertex, self.chance, self.runs = vertex, chance, 0
        self.label = "computed"

    async def run(self, inputs, call):
        specs = self.description.signature().inputs
        assert all(specs[name].fits(array.shape) for name, array in inputs.items())
        self.runs += 1
        turns = self.chance.randrange(4)
        for _ in range(turns):
            await asyncio.sleep(0)
        self.cheap = not turns
        outputs = self.vertex.compute([inputs[name] for name in specs])
        return {name: outputs[name] for name in call.outputs}


def build(vertices, ends, dynamic, chance):
    def split(vertex):
        return -1 if dynamic and vertex.count is not None else vertex.count

    def link(source, output):
        return f"request.{output}" if source is vertices[0] else f"{source.name}.{output.upper()}"

    entries = [
        node(
            vertex.name,
            "unused",
            {f"x{index}": link(*source) for index, source in enumerate(vertex.sources)},
            "a:A b:B",
            split(vertex),
            vertex.gathers and vertex.gathers.name,
        )
        for vertex in vertices[1:]
    ]
    chance.shuffle(entries)
    outputs = {end.name: link(end, "a") for end in ends}
    entry = msgspec.convert(pipeline("p", entries, outputs, "ab", split(vertices[0])), PipelineEntry)
    nodes = {vertex.name: Computed(vertex, dynamic, chance) for vertex in vertices[1:]}
    topology = wire(entry, {name: each.description.signature() for name, each in nodes.items()})
    return Pipeline(PipelineSpec(name="p", entry=entry), topology, nodes, code=None)


@settings(max_examples=300)
@given(graphs(), st.integers(0, 999))
def test_any_graph_gives_the_answers_of_a_plain_evaluation(graph, seed):
    vertices, ends, dynamic = graph
    chance = random.Random(seed)
    built = build(vertices, ends, dynamic, chance)
    signature = built.description.signature()
    shape = (WIDTH,) if vertices[0].count is None else (vertices[0].count, WIDTH)
    request = {name: np.random.default_rng([seed, ord(name)]).integers(99, size=shape) for name in "ab"}
    inputs = {name: request[name] for name in signature.inputs}
    assert all(signature.inputs[name].fits(shape) for name in inputs)
    wanted = chance.sample(ends, chance.randint(1, len(ends)))

    outputs = asyncio.run(built.infer(inputs, Call(outputs=tuple(end.name for end in wanted))))

    assert outputs.keys() == {end.name for end in wanted}
    for end in wanted:
        answer = expected(end, "a", end.output_level, request, {})
        np.testing.assert_array_equal(outputs[end.name], answer, strict=True)
        assert signature.outputs[end.name].fits(answer.shape)
    needed = list(wanted)
    for vertex in needed:
        needed += [source for source, _ in vertex.sources if source not in needed]
    for vertex in vertices[1:]:
        shards = np.prod([split.count for split in vertex.level], dtype=int)
        assert built.nodes[vertex.name].runs == (shards if vertex in needed else 0)

"""Turns a pipeline's entry into its topology, or says what is wrong with it. Nothing here loads or runs."""

import math
from collections.abc import Iterable, Mapping, Sequence
from graphlib import CycleError, TopologicalSorter
from typing import NamedTuple

from tensorgate.config.pipelines import LinkEntry, NodeEntry, PipelineEntry, SourceEntry
from tensorgate.core.servable import Signature
from tensorgate.core.tables import Column, Table
from tensorgate.core.tensors import ANY, Dim, TensorSpec, common_dim, common_spec, names_every_axis
from tensorgate.errors import ConfigError, InvalidArgument
from tensorgate.pipelines.topology import REQUEST, RESPONSE, Feed, Level, Step, Topology

MAX_NESTED_SHARDS = 1_000_000


def node_error(pipeline: str, node: str, what: str) -> ConfigError:
    return ConfigError(f"pipeline {pipeline!r}, node {node!r}: {what}")


def check_names(entry: PipelineEntry) -> None:
    """Comes first, since everything else finds a node by its name."""
    taken = set()
    for node in entry.nodes:
        if node.name in (REQUEST, RESPONSE):
            raise node_error(entry.name, node.name, "this name is reserved; choose another")
        if node.name in taken:
            raise node_error(entry.name, node.name, "two nodes have this name")
        taken.add(node.name)


def wire(entry: PipelineEntry, signatures: Mapping[str, Signature]) -> Topology:
    """`signatures` has the inputs and outputs of each node."""
    return TopologyBuilder(entry, signatures).topology()


class Link(NamedTuple):
    name: str
    node: str
    output: str

    def __str__(self) -> str:
        return f"{self.name!r} (from {self.output!r} of {self.node!r})"


class TopologyBuilder:
    """Resolves a pipeline's links, places each node among the splits, and checks the types between them."""

    def __init__(self, entry: PipelineEntry, signatures: Mapping[str, Signature]) -> None:
        self._entry = entry
        self._signatures = signatures
        self._nodes = {node.name: node for node in entry.nodes}
        self._links = {node.name: self._node_links(node) for node in entry.nodes}
        self._links[RESPONSE] = self._resolved(RESPONSE, entry.outputs)
        self._splits = self._split_counts()
        self._leaves: dict[str, Level] = {REQUEST: (REQUEST,) if REQUEST in self._splits else ()}
        """The level of each node's outputs."""
        self._runs: dict[str, Level] = {RESPONSE: ()}

    def topology(self) -> Topology:
        order = self._order()
        for name in order:
            self._place(self._nodes[name])
        self._check_response()
        request = self._request_shards(order)
        steps = tuple(Step(name, self._feeds(name, request), self._runs[name]) for name in order)
        outputs = self._feeds(RESPONSE, request)
        counts = [self._splits[split] for split in self._leaves[REQUEST]]
        inputs = {name: stacked(request[name], counts) for name in self._entry.inputs if name in request}
        signature = Signature(inputs, {feed.name: feed.spec for feed in outputs}, table=self._table(inputs))
        return Topology(signature, steps, outputs, self._splits)

    def _table(self, inputs: Iterable[str]) -> Table | None:
        """If every input is a column of tabular models, callers may send what they would send to those."""
        columns: dict[str, Column] = {}
        for name, links in self._links.items():
            table = self._signatures[name].table if name in self._signatures else None
            for link in (each for each in links if each.node == REQUEST):
                if self._splits or not (table and table.named and link.name in table.names):
                    return None
                column = table.names[link.name]._replace(name=link.output, required=True)
                if columns.setdefault(link.output, column).dtype != column.dtype:
                    return None
        table = Table(tuple(columns[name] for name in inputs), named=True)
        return table if table.columns and not table.is_plain else None  # a plain one would become a matrix

    def _error(self, node: str, what: str) -> ConfigError:
        return node_error(self._entry.name, node, what)

    # Links

    def _node_links(self, node: NodeEntry) -> list[Link]:
        links = self._resolved(node.name, node.inputs)
        inputs = self._signatures[node.name].inputs
        if table := self._signatures[node.name].table:
            if table.columns and (len(links) != 1 or (table.named and links[0].name in table.names)):
                try:
                    table.match([link.name for link in links])
                except InvalidArgument as error:
                    raise self._error(node.name, str(error)) from None
            return links
        for link in links:
            if not self._signatures[node.name].input(link.name):
                raise self._error(
                    node.name, f"there is no input {link.name!r}; expected one of {list(inputs)}"
                )
        fed = {link.name for link in links}
        for name, spec in inputs.items():
            if name not in fed and spec.default is None and not spec.optional:
                raise self._error(node.name, f"nothing feeds input {name!r}; add a link for it")
        return links

    def _resolved(self, target: str, entries: Iterable[LinkEntry]) -> list[Link]:
        links: dict[str, Link] = {}
        for entry in entries:
            for name, source in entry.items():
                if name in links:
                    raise self._error(target, f"{name!r} is fed twice")
                links[name] = Link(name, source.node_name, self._real_output(target, name, source))
        return list(links.values())

    def _real_output(self, target: str, name: str, source: SourceEntry) -> str:
        item = source.data_item
        reads = f"{name!r} reads {item!r} of {source.node_name!r}"
        if source.node_name == REQUEST:
            if item not in self._entry.inputs:
                raise self._error(
                    target, f"{reads}, but the pipeline's inputs are {list(self._entry.inputs)}"
                )
            return item
        if (node := self._nodes.get(source.node_name)) is None:
            raise self._error(target, f"{reads}, which is not one of {[REQUEST, *self._nodes]}")
        real = sorted({output.data_item for output in node.outputs if output.alias == item})
        if not real:
            aliases = [output.alias for output in node.outputs]
            raise self._error(target, f"{reads}, but a link names an alias, and that node's are {aliases}")
        if len(real) > 1:
            raise self._error(node.name, f"alias {item!r} stands for more than one output: {real}")
        if real[0] not in (outputs := self._signatures[node.name].outputs):
            raise self._error(
                node.name,
                f"alias {item!r} stands for output {real[0]!r}, but the outputs are {list(outputs)}",
            )
        return real[0]

    def _order(self) -> list[str]:
        sources = {name: [link.node for link in links] for name, links in self._links.items()}
        try:
            order = list(TopologicalSorter(sources).static_order())
        except CycleError as error:
            cycle = error.args[1]
            link = next(link for link in self._links[cycle[1]] if link.node == cycle[0])
            path = " -> ".join(map(repr, cycle))
            raise self._error(cycle[1], f"input {link} is part of a cycle: {path}") from None
        if not sources[RESPONSE]:
            raise self._error(RESPONSE, "the pipeline has no outputs")
        read = {source for names in sources.values() for source in names}
        for node in self._entry.nodes:
            if node.name not in read:
                aliases = [output.alias for output in node.outputs]
                raise self._error(
                    node.name, f"nothing reads its outputs {aliases}; link one, or remove the node"
                )
        return [name for name in order if name in self._nodes]

    # Splits and gathers

    def _split_counts(self) -> dict[str, Dim]:
        counts = {REQUEST: self._entry.demultiply_count}
        counts |= {node.name: node.demultiply_count for node in self._entry.nodes}
        splits = {name: count if count > 0 else ANY for name, count in counts.items() if count is not None}
        for name, count in splits.items():
            if count is ANY and len(splits) > 1:
                others = [other for other in splits if other != name]
                raise self._error(
                    name, f"a dynamic split must be the pipeline's only split, but there is one at {others}"
                )
        return splits

    def _place(self, node: NodeEntry) -> None:
        level = self._innermost(node.name)
        if (split := node.gather_from_node) is not None:
            if split not in self._splits:
                splits = list(self._splits)
                raise self._error(
                    node.name, f"gather_from_node is {split!r}, but the nodes that split are {splits}"
                )
            if level[-1:] != (split,):
                names = [link.name for link in self._links[node.name]]
                raise self._error(
                    node.name,
                    f"it gathers from {split!r}, but its inputs {names} are {_place(level)}; "
                    "the last split must be the first gathered",
                )
            level = level[:-1]
        self._runs[node.name] = level
        self._leaves[node.name] = level = (*level, node.name) if node.name in self._splits else level
        counts = [self._splits[split] for split in level]
        if (total := math.prod(count for count in counts if isinstance(count, int))) > MAX_NESTED_SHARDS:
            raise self._error(
                node.name, f"nested splits make {total} shards; the limit is {MAX_NESTED_SHARDS}"
            )

    def _innermost(self, name: str) -> Level:
        """The level of a node's most split input. An input from further out is shared by its shards."""
        if not (links := self._links[name]):
            return ()
        deepest = max(links, key=lambda link: len(self._leaves[link.node]))
        level = self._leaves[deepest.node]
        for link in links:
            if level[: len(self._leaves[link.node])] != self._leaves[link.node]:
                raise self._mixed(name, deepest, link)
        return level

    def _check_response(self) -> None:
        first, *others = self._links[RESPONSE]
        for link in others:
            if self._leaves[link.node] != self._leaves[first.node]:
                raise self._mixed(RESPONSE, first, link)

    def _mixed(self, name: str, *links: Link) -> ConfigError:
        places = " and ".join(f"{link} is {_place(self._leaves[link.node])}" for link in links)
        return self._error(name, f"{places}; gather the shards in a node first")

    def _gathered(self, name: str, link: Link) -> Level:
        return self._leaves[link.node][len(self._runs[name]) :]

    # Types and shapes

    def _request_shards(self, order: list[str]) -> dict[str, TensorSpec]:
        """What the request's tensors must be, once split, to suit every node that reads them."""
        specs: dict[str, TensorSpec] = {}
        for name in order:
            for link in self._links[name]:
                if link.node != REQUEST:
                    continue
                taken = self._taken(name, link)
                count = self._splits[REQUEST] if self._gathered(name, link) else None
                if (spec := taken if count is None else one_shard(taken, count)) is None:
                    raise self._error(
                        name, f"input {link} takes {taken}, so it cannot gather {_shards(count)}"
                    )
                known = specs.get(link.output, spec)
                if (common := common_spec(known, spec)) is None or layouts_clash(known, spec):
                    raise self._error(
                        name,
                        f"input {link} takes {_full(spec)}, but other nodes need it to be {_full(known)}",
                    )
                specs[link.output] = common
        for link in self._links[RESPONSE]:
            if link.node == REQUEST and link.output not in specs:
                raise self._error(RESPONSE, f"output {link} has no type, since no node reads that input")
        return specs

    def _feeds(self, name: str, request: Mapping[str, TensorSpec]) -> tuple[Feed, ...]:
        feeds = []
        for link in self._links[name]:
            gathers = self._gathered(name, link)
            shard = request[link.output] if link.node == REQUEST else self._output_shard(link)
            spec = given = stacked(shard, [self._splits[split] for split in gathers])
            if name != RESPONSE and not self._signatures[name].table:  # a table converts what it gets
                taken = self._taken(name, link)
                if (common := common_spec(given, taken)) is None:
                    how = (
                        " once gathered" if gathers else " in each shard" if link.node in self._splits else ""
                    )
                    raise self._error(name, f"input {link} takes {taken}, but gets {given}{how}")
                spec = common
            feeds.append(Feed(link.name, link.node, link.output, gathers, spec))
        return tuple(feeds)

    def _taken(self, name: str, link: Link) -> TensorSpec:
        signature = self._signatures[name]
        return signature.input(link.name) or (signature.table or Table()).matrix_spec()

    def _output_shard(self, link: Link) -> TensorSpec:
        whole = self._signatures[link.node].outputs[link.output]
        if (count := self._splits.get(link.node)) is None:
            return whole
        if (shard := one_shard(whole, count)) is None:
            raise self._error(
                link.node,
                f"output {link.output!r} is {whole}, so its first dimension cannot become {_shards(count)}",
            )
        return shard


def _place(level: Level) -> str:
    return f"split by {' and then '.join(map(repr, level))}" if level else "not split"


def _shards(count: Dim | None) -> str:
    return f"{count} shards" if isinstance(count, int) else "shards"


def _full(spec: TensorSpec) -> str:
    return f"{spec} {spec.layout}" if spec.layout else str(spec)


def layouts_clash(first: TensorSpec, second: TensorSpec) -> bool:
    return (
        names_every_axis(first.layout) and names_every_axis(second.layout) and first.layout != second.layout
    )


def stacked(shard: TensorSpec, counts: Sequence[Dim]) -> TensorSpec:
    """Shards under one new leading dimension for each count."""
    if not counts:
        return shard
    # The new first dimension takes over as the batch, which is where a request's images go.
    layout = shard.layout and "N" + "?" * (len(counts) - 1) + shard.layout.replace("N", "?")
    return TensorSpec(shard.dtype, None if shard.shape is None else (*counts, *shard.shape), layout)


def one_shard(whole: TensorSpec, count: Dim) -> TensorSpec | None:
    """What remains without the first dimension, or None if that cannot be `count`."""
    if whole.shape is None:
        return TensorSpec(whole.dtype, None)
    if not whole.shape or common_dim(whole.shape[0], count) is None:
        return None
    return TensorSpec(whole.dtype, whole.shape[1:])

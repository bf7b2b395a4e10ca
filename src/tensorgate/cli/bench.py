"""`tensorgate bench`: load any KServe server, or compare the answers of two."""

import argparse
import asyncio
import sys
from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path

import uvloop

from tensorgate.cli.flags import between, read_key
from tensorgate.cli.measuring.answers import Comparison, Difference, Tolerance
from tensorgate.cli.measuring.chart import chart
from tensorgate.cli.measuring.client import Client, Target
from tensorgate.cli.measuring.command import (
    BAD_RESULT,
    ResultFiles,
    add_input_flags,
    print_table,
    progress_bar,
    read_input_options,
)
from tensorgate.cli.measuring.load import MAX_IN_FLIGHT, UNANSWERED, UNSENT
from tensorgate.cli.measuring.samples import InputOptions, describe, samples_for
from tensorgate.cli.measuring.sweep import Level, Point, figure, sweep
from tensorgate.errors import Unavailable

USUAL_CONCURRENCY = "1,4,16,64"
USUAL_RATES = "50%,80%"
MAX_RATE = 200_000


def main(arguments: list[str]) -> int:
    parser = make_parser()
    flags = parser.parse_args(arguments)
    input_options = read_input_options(parser, flags)
    if flags.compare and (flags.concurrency or flags.rate or flags.chart):
        parser.error("--compare applies no load, so it takes no --concurrency, --rate or --chart")
    if flags.tls_key and not flags.tls_cert:
        parser.error("--tls-key needs --tls-cert")
    results = ResultFiles([flags.json, flags.chart], flags.overwrite)
    target = Target(
        flags.url,
        flags.model,
        flags.model_version,
        flags.tensors and flags.tensors == "binary",
        dict(flags.header or ()) | _authorization(flags.api_key_file),
        flags.tls_ca,
        flags.tls_cert and (flags.tls_cert, flags.tls_key),
        flags.timeout,
    )
    sys.setswitchinterval(0.0005)  # the thread that paces calls must not wait long for its turn
    return uvloop.run((_compare if flags.compare else _load)(target, input_options, flags, results))


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="tensorgate bench",
        description="Measure a model on any KServe v2 server, or compare two servers.",
    )
    parser.add_argument("url", metavar="URL", help="http://, https://, grpc:// or grpcs://HOST:PORT")
    parser.add_argument("model", metavar="MODEL")
    add_input_flags(parser)
    usual = f"The default is --concurrency {USUAL_CONCURRENCY} --rate {USUAL_RATES}."
    add = parser.add_argument_group("load", usual).add_argument
    add("--concurrency", type=_concurrency, metavar="N,N", help="calls in flight")
    add("--rate", type=_rates, metavar="R,R", help="calls a second, or percentages of the peak")
    add("--seconds", type=between(0.05, 600), default=3.0, metavar="S", help="for each level (default: 3)")
    add = parser.add_argument_group("comparing").add_argument
    add("--compare", metavar="URL", help="apply no load, and report how this server's answers differ")
    add("--compare-model", metavar="MODEL", help="its name there (default: the same)")
    add(
        "--compare-api-key-file", type=Path, metavar="F", help="its key; the first server's is not sent to it"
    )
    add("--rtol", type=between(0.0), default=1e-4, metavar="X", help="relative tolerance (default: 1e-4)")
    add("--atol", type=between(0.0), default=1e-5, metavar="X", help="absolute tolerance (default: 1e-5)")
    add = parser.add_argument_group("connection").add_argument
    add("--model-version", metavar="V", help="default: the server's choice")
    add("--tensors", choices=("json", "binary"), help="over REST (default: binary, if the server offers it)")
    add("--api-key-file", type=Path, metavar="F", help="its first line is sent as a bearer token")
    add("--header", type=_header, action="append", metavar="'NAME: VALUE'", help="repeatable")
    add("--tls-ca", type=Path, metavar="F", help="trust this PEM certificate, and not the system's")
    add("--tls-cert", type=Path, metavar="F", help="a client certificate")
    add("--tls-key", type=Path, metavar="F", help="its private key")
    add("--timeout", type=between(0.1, 3600), default=30.0, metavar="S", help="for an answer (default: 30)")
    add = parser.add_argument_group("results").add_argument
    add("--json", type=Path, metavar="F", help="write all the figures")
    add("--chart", type=Path, metavar="F", help="write an SVG of latency against throughput")
    add("--overwrite", action="store_true", help="replace those files if they exist")
    return parser


def _concurrency(text: str) -> list[Level]:
    return [Level("concurrency", _number(each, 1, MAX_IN_FLIGHT)) for each in text.split(",")]


def _rates(text: str) -> list[Level]:
    return [
        Level("share", _number(each[:-1], 1.0, 1000) / 100)
        if each.endswith("%")
        else Level("rate", _number(each, 0.01, MAX_RATE))
        for each in map(str.strip, text.split(","))
    ]


def _number(text: str, low: float, high: float) -> float:
    try:
        return between(low, high)(text)
    except ValueError:
        raise argparse.ArgumentTypeError(f"expected numbers between commas, and found {text!r}") from None


def _header(text: str) -> tuple[str, str]:
    name, colon, value = text.partition(":")
    if not colon:
        raise argparse.ArgumentTypeError("expected 'NAME: VALUE'")
    return name.strip().lower(), value.strip()


def _authorization(file: Path | None) -> dict[str, str]:
    return {"authorization": f"Bearer {read_key(file)}"} if file else {}


def _levels(flags: argparse.Namespace) -> list[Level]:
    rates: list[Level] = flags.rate or ([] if flags.concurrency else _rates(USUAL_RATES))
    needs_peak = any(level.kind == "share" for level in rates)
    return [*(flags.concurrency or (_concurrency(USUAL_CONCURRENCY) if needs_peak else [])), *rates]


async def _load(
    target: Target, input_options: InputOptions, flags: argparse.Namespace, results: ResultFiles
) -> int:
    levels, points = _levels(flags), list[Point]()
    async with Client(target) as client:
        samples = samples_for(await client.inputs(), input_options)
        title = f"{target.model!r} at {target.url!r}, {client.dialect}"
        print(f"{title}\nRequests: {describe(samples)}", flush=True)
        try:
            await client.infer(samples[0])
        except Unavailable as error:
            advice = (
                "" if input_options.files else "; if the made-up inputs are at fault, use --shape or --inputs"
            )
            raise Unavailable(f"{error}{advice}") from None
        with progress_bar() as progress:
            task = progress.add_task(str(levels[0]), total=len(levels))
            async for point in sweep(client.sender(samples), levels, flags.seconds, target.patience_s):
                points.append(point)
                progress.update(task, advance=1, description=str(levels[len(points) % len(levels)]))
    _print_points(points)
    if len(points) < len(levels):
        print(f"The server stopped answering, so {len(levels) - len(points)} more levels were not tried.")
    rows = [
        {"offered" if point.level.kind == "rate" else "concurrency": point.level.value}
        | asdict(point.run)
        | {"client_bound": point.client_bound, "fell_behind": point.fell_behind}
        for point in points
    ]
    about = {"url": target.url, "model": target.model, "protocol": str(client.dialect)}
    results.write_json(flags.json, about | {"seconds": flags.seconds, "levels": rows})
    if flags.chart:
        results.write(flags.chart, chart(title, points))
    return BAD_RESULT if any(point.run.failures for point in points) else 0


def _print_points(points: Sequence[Point]) -> None:
    times = ("p50", "p90", "p99", "max")
    print_table(
        ["Load", "Answers/s", *(f"{name} ms" for name in times), "Failed", "Client CPU"],
        (
            [
                str(point.level),
                figure(point.run.rate),
                *(figure(point.run.latency_ms[name]) if point.run.latency_ms else "-" for name in times),
                f"{sum(point.run.failures.values()):,}",
                f"{point.run.client_cpu:.0%}",
            ]
            for point in points
        ),
    )
    for point in points:
        level, run = point.level, point.run
        for kind, count in run.failures.items():
            print(f"At {level}, {count:,} failed with {kind}: {run.examples[kind]!r}")
        if run.failures.keys() & {UNANSWERED, UNSENT}:
            print(f"At {level}, some calls were still waiting at the end, so the true latencies are higher.")
        if point.client_bound:
            print(f"At {level}, the client was the bottleneck: {point.client_bound}.")
        elif point.fell_behind:
            print(f"At {level}, the server fell behind, so a longer run would show longer waits.")


async def _compare(
    target: Target, input_options: InputOptions, flags: argparse.Namespace, results: ResultFiles
) -> int:
    other = replace(
        target,
        url=flags.compare,
        model=flags.compare_model or target.model,
        headers=_authorization(flags.compare_api_key_file),
    )
    comparison = Comparison(Tolerance(flags.rtol, flags.atol))
    async with Client(target) as first, Client(other) as second:
        samples = samples_for(await first.inputs() or await second.inputs(), input_options)
        print(f"{target.url!r} against {other.url!r}\nRequests: {describe(samples)}", flush=True)
        with progress_bar() as progress:
            for sample in progress.track(samples, description="comparing"):
                comparison.add(*await asyncio.gather(first.infer(sample), second.infer(sample)))
    print_table(
        ["Output", "Values", "Differing", "Largest gap", "Same top", "Result"],
        (_difference_row(name, difference) for name, difference in comparison.outputs.items()),
        words=1,
    )
    verdict = "agree" if comparison.agrees else "differ"
    print(f"The answers {verdict}, at --rtol {flags.rtol:g} and --atol {flags.atol:g}.")
    about = {"urls": [target.url, other.url], "rtol": flags.rtol, "atol": flags.atol}
    found = {"requests": comparison.requests, "agree": comparison.agrees, "outputs": comparison.outputs}
    results.write_json(flags.json, about | found)
    return 0 if comparison.agrees else BAD_RESULT


def _difference_row(name: str, difference: Difference) -> list[str]:
    result = "agrees"
    if difference.first_request:
        result = f"{difference.mismatch or 'differs'}, first in request {difference.first_request}"
    top = f"{difference.same_top:,} of {difference.rows:,}" if difference.rows else "-"
    counts = f"{difference.values:,}", f"{difference.beyond:,}"
    return [repr(name), *counts, f"{difference.largest:.2g}", top, result]

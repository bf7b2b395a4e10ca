"""Fuzzes each target in turn, and says how many inputs it tried."""

import argparse
import multiprocessing
import re
import sys
from importlib import import_module
from os import dup2
from pathlib import Path
from types import ModuleType

from fuzz import targets

REST = "rest"


def parse_arguments() -> argparse.Namespace:
    names = [*targets.NAMES, REST]
    parser = argparse.ArgumentParser(prog="python -m fuzz", description=__doc__)
    add = parser.add_argument
    add("targets", nargs="*", metavar="TARGET", default=names, help=f"default: {' '.join(names)}")
    add("--runs", type=int, default=100_000, help="inputs for each parser (default: %(default)s)")
    add("--seconds", type=int, default=0, help="fuzz each parser for this long instead")
    add("--examples", type=int, default=100, help="requests for each REST operation (default: %(default)s)")
    add("--seed", type=int, default=0, help="default: a random one")
    add("--folder", type=Path, default=Path(".fuzz"), help="for corpora, logs and failures (default: .fuzz)")
    arguments = parser.parse_args()
    if unknown := set(arguments.targets) - set(names):
        parser.error(f"there is no target {min(unknown)!r}; expected one of {', '.join(names)}")
    return arguments


def fuzz_parsers(names: list[str], length: dict[str, int], seed: int, folder: Path) -> bool:
    import atheris

    with atheris.instrument_imports(include=["tensorgate"]):
        modules = {name: import_module(f"{targets.__name__}.{name}") for name in names}
    passed = True
    for name, target in modules.items():
        # libFuzzer ends its process, and a fork spares each target the slow, instrumented imports.
        arguments = (target, length, seed, folder / name)
        process = multiprocessing.get_context("fork").Process(target=_fuzz, args=arguments)
        process.start()
        process.join()
        log = (folder / name / "log").read_text(errors="replace")
        if done := not process.exitcode and re.search(r"#(\d+)\s+DONE\s+cov: (\d+)", log):
            print(f"{name}: {done[1]} inputs, {done[2]} branches, no fault", flush=True)
        else:
            print(f"{name}: FAILED\n{log[-4000:]}", flush=True)
            passed = False
    return passed


def _fuzz(target: ModuleType, length: dict[str, int], seed: int, folder: Path) -> None:
    import atheris

    (corpus := folder / "corpus").mkdir(parents=True, exist_ok=True)
    for number, data in enumerate(target.SEEDS):
        (corpus / f"seed-{number}").write_bytes(data)
    escaped = ("".join(f"\\x{byte:02x}" for byte in word) for word in getattr(target, "WORDS", [b"\0"]))
    (folder / "words").write_text("".join(f'"{word}"\n' for word in escaped))
    flags = {**length, "seed": seed, "max_len": 600, "timeout": 60, "dict": folder / "words"}
    flags["artifact_prefix"] = f"{folder}/"
    flags["reload"] = 0  # reading the corpus again each second would make a seeded run depend on the clock

    def check(data: bytes) -> None:
        try:
            target.check(data)
        except Exception:
            (corpus / "failure").write_bytes(data)  # so the next run begins with it
            print(f"The input that fails: {data!r}", flush=True)
            raise

    with (folder / "log").open("w") as log:
        for stream in (sys.stdout, sys.stderr):
            dup2(log.fileno(), stream.fileno())
    atheris.Setup(["fuzz", str(corpus), *(f"-{key}={value}" for key, value in flags.items())], check)
    atheris.Fuzz()


def main() -> int:
    arguments = parse_arguments()
    parsers = [name for name in arguments.targets if name != REST]
    length = {"max_total_time": arguments.seconds} if arguments.seconds else {"runs": arguments.runs}
    passed = not parsers or fuzz_parsers(parsers, length, arguments.seed, arguments.folder)
    if REST in arguments.targets:
        from fuzz.rest import fuzz_rest

        statuses = fuzz_rest(arguments.examples, arguments.seed, arguments.folder / REST)
        print(f"{REST}: {statuses.total()} requests, no fault; by status: {dict(sorted(statuses.items()))}")
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())

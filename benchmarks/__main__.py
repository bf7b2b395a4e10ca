"""Runs Tensorgate and its peers in turn, checks their answers, and writes tables and a chart."""

import argparse
import signal
import sys
from contextlib import ExitStack
from dataclasses import replace
from fnmatch import fnmatch
from pathlib import Path

from benchmarks import CACHE, BenchmarkError, install, report, rounds, suites
from benchmarks.cases import Case


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE", help="SUITE, SUITE/CASE or a glob (default: all)")
    parser.add_argument("--servers", type=lambda text: text.split(","), help="only these, as NAME,NAME")
    parser.add_argument("--rounds", type=int, default=5, help="default: %(default)s")
    parser.add_argument("--seconds", type=float, default=1.7, help="length of one run (default: %(default)s)")
    parser.add_argument("--output", type=Path, default=CACHE / "results", help="default: .bench/results")
    parser.add_argument("--list", action="store_true", help="show the cases and their servers, and run none")
    arguments = parser.parse_args()
    if arguments.rounds < 1 or not arguments.seconds >= 0.1:
        parser.error("--rounds must be at least 1, and --seconds at least 0.1")
    return arguments


def select(patterns: list[str], servers: list[str] | None) -> list[list[Case]]:
    """The chosen cases, suite by suite, each with only the chosen servers."""
    chosen: list[list[Case]] = []
    unmatched = {*patterns, *(servers or ())}
    for suite in suites.names():
        # A suite that was not asked for is not imported, so its dependencies need not be installed.
        wanted = [pattern for pattern in patterns or ["*"] if fnmatch(suite, pattern.partition("/")[0])]
        chosen.append([])
        for case in suites.cases(suite) if wanted else ():
            matched = [pattern for pattern in wanted if fnmatch(case.name, pattern.partition("/")[2] or "*")]
            contenders = [each for each in case.contenders if not servers or each.name in servers]
            unmatched -= {*matched, *(each.name for each in contenders)}
            if matched and contenders:
                chosen[-1].append(replace(case, name=f"{suite}/{case.name}", contenders=contenders))
    if unmatched or not any(chosen):
        names = ", ".join(sorted(unmatched)) or "that choice"
        raise BenchmarkError(f"nothing matches {names}; --list shows the cases and their servers")
    return chosen


def main() -> int:
    arguments = parse_arguments()
    chosen = select(arguments.cases, arguments.servers)
    if arguments.list:
        for case in (case for suite in chosen for case in suite):
            print(f"{case.name}: {case.title}\n    {', '.join(each.name for each in case.contenders)}")
        return 0

    install.require_tools()
    for number in (signal.SIGTERM, signal.SIGHUP):  # Unwind, so that no frozen server is left behind.
        signal.signal(number, signal.default_int_handler)
    conditions = report.conditions(arguments.rounds, arguments.seconds)
    results = []
    for suite in chosen:
        with ExitStack() as cleanup:
            for case in suite:
                for contender in case.contenders:
                    cleanup.callback(contender.close)
                results.append(rounds.run(case, arguments.rounds, arguments.seconds))
                report.write(arguments.output, results, conditions)
    print(report.markdown(results, conditions))
    print(f"Wrote results.md, results.json and results.svg to {arguments.output}", file=sys.stderr)
    return 1 if any(result.failures for result in results) else 0


if __name__ == "__main__":
    try:
        sys.exit(main())
    except BenchmarkError as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)

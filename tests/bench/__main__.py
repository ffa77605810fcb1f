"""The benchmark: `python -m tests.bench [CASE ...]`. It prints Markdown tables."""

import os

os.environ |= {"OPENBLAS_NUM_THREADS": "1", "MKL_NUM_THREADS": "1", "OMP_NUM_THREADS": "1"}
os.environ |= {"AWS_EC2_METADATA_DISABLED": "true"}

import argparse
import itertools
import shutil
import statistics
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from kinsplit.kernel.target import INSTRUCTIONS
from tests.bench import commands, corpus, coverage, kernel, process, series, storage
from tests.bench.corpus import Shape
from tests.bench.layouts import LAYOUTS


class Case(NamedTuple):
    #: The corpus's folder, and what is written there if it does not exist.
    corpus: str
    shape: Shape
    #: The case whose time this one's is divided by.
    against: str = "plain"
    workers: int = 2
    layout: str = ""
    #: Continue a split of all but the last 2% of the shards.
    is_continued: bool = False


def cases(rows):
    plain, keys = Shape(rows), Shape(10 * rows, dimensions=0, shard_rows=rows)
    grown = Shape(rows * 51 // 10, shard_rows=max(1, rows // 20))
    return {
        "plain": Case("plain", plain),
        "one-worker": Case("plain", plain, workers=1),
        "clumps": Case("clumps", plain._replace(clumps=True)),
        "wide": Case("wide", plain._replace(dimensions=768)),
        "many-shards": Case("many-shards", plain._replace(shard_rows=max(1, rows // 2000))),
        "one-shard": Case("one-shard", plain._replace(shard_rows=rows)),
        "flat": Case("flat", plain._replace(decay=0)),
        "keys": Case("keys", keys, against="keys"),
        **{name: Case("plain", plain, layout=name) for name in ("npz", "apart")},
        **{n: Case("keys", keys, "keys", layout=n) for n in ("csv", "json-lines", "side-table")},
        "large": Case("large", Shape(10 * rows)),
        "large-one-worker": Case("large", Shape(10 * rows), against="large", workers=1),
        "large-grown": Case("grown", grown, against="large-grown"),
        "large-continued": Case("grown", grown, against="large-grown", is_continued=True),
        "large-grown-keys": Case("grown", grown._replace(dimensions=0), against="large-grown"),
        "large-keys": Case("large-keys", keys._replace(rows=100 * rows), against="keys"),
    }


def row(*cells):
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def table(*names):
    print()
    row(*names)
    row(*["---"] * len(names))


def compare_kernel(paths):
    named = {"decaying": 0.9, "flat": 0}
    shapes = {name: Shape(kernel.ROWS, decay=decay) for name, decay in named.items()}
    vectors = {name: [x for _, x in corpus.pieces(shape)] for name, shape in shapes.items()}
    if paths:
        vectors["yours"] = [np.load(path) for path in paths]
    print(f"Instructions: {INSTRUCTIONS.name}")
    table(
        "vectors", "threshold", "sketch", "million a second", "to a product", "to it and its test"
    )
    for name, parts in vectors.items():
        for threshold in (0.9, 0.8, 0.7):
            sketch, ours, bare, tested = kernel.rates(np.concatenate(parts), threshold)
            ratios = (f"{ours / other:.1f}" for other in (bare, tested))
            row(name, threshold, sketch, f"{ours / 1e6:,.0f}", *ratios)


def compare_intervals():
    table("groups", *(f"accuracy {band[0]} to {band[-1]}" for band in coverage.ACCURACIES))
    for groups in (40, 100, 200):
        shares = (
            [
                coverage.covered(groups, *kind, one, 10_000)
                for kind in coverage.KINDS
                for one in band
            ]
            for band in coverage.ACCURACIES
        )
        row(groups, *(f"{min(covered):.1%} to {max(covered):.1%}" for covered in shares))


def compare_series(folder, paths):
    parts = map(np.load, paths) if paths else (x for _, x in corpus.pieces(Shape(60_000)))
    weeks, unchanged_seconds = series.weeks(folder / "series", np.concatenate(list(parts)))
    table("week", *(name.replace("_", " ") for name in series.Week._fields))
    for number, week in enumerate(weeks, 1):
        row(number, *(f"{n:.1f}" if isinstance(n, float) else f"{n:,}" for n in week))
    print(f"Unchanged: {unchanged_seconds:.1f} s")


def made(folder, write):
    if not folder.exists():
        begun = folder.with_suffix(".partial")
        shutil.rmtree(begun, ignore_errors=True)
        begun.mkdir(parents=True)
        write(begun)
        begun.rename(folder)
        os.sync()
    return folder


def link_older_shards(source, folder):
    for name in ("metadata", "embeddings"):
        (folder / name).mkdir()
        shards = sorted((source / name).iterdir(), key=lambda path: (len(path.name), path.name))
        for path in shards[: round(len(shards) / 1.02)]:
            (folder / name / path.name).hardlink_to(path)


def run_case(folder, case):
    source = made(folder / case.corpus, lambda to: corpus.write(to, case.shape))
    flags = {"--metadata": source / "metadata", "--label": "label", "--group-by": "album"}
    flags |= {"--workers": case.workers, "--worker-memory": "2GiB"}
    if case.shape.dimensions:
        flags |= {"--embeddings": source / "embeddings", "--threshold": 0.9}
    if case.layout:
        write, more = LAYOUTS[case.layout]
        other = made(folder / f"{case.corpus}-{case.layout}", lambda to: write(source, to))
        flags |= {name: value.format(other) for name, value in more.items()}
    if case.is_continued:
        earlier = made(folder / f"{case.corpus}-earlier", lambda to: link_older_shards(source, to))
        flags["--previous"] = earlier.with_suffix(".split")
        if not (flags["--previous"] / "_SUCCESS").exists():
            run_case(folder, Case(earlier.name, case.shape))
    return process.run(source.with_suffix(".split"), *itertools.chain(*flags.items()))


def compare_storage(folder, rows, repeats):
    source = made(folder / "plain", lambda to: corpus.write(to, Shape(rows)))
    flags = ["--label", "label", "--group-by", "album", "--threshold", 0.9]
    found = storage.runs(source, [*flags, "--workers", 2, "--worker-memory", "2GiB"], repeats)
    table("server", "seconds", "to direct", "to proxy", "requests", "GB read", "GB written")
    for name, runs in found.items():
        ratios = [
            statistics.median(a.seconds / b.seconds for a, b in zip(runs, found[n], strict=True))
            for n in ("direct", "proxy")
        ]
        seen = runs[-1].requests
        sizes = (sum(r.received_bytes for r in seen), sum(r.sent_bytes for r in seen))
        counts = [f"{len(seen):,}", *(f"{size / 1e9:.2f}" for size in sizes)] if seen else [""] * 3
        seconds = statistics.median(run.seconds for run in runs)
        row(name, f"{seconds:.1f}", *(f"{ratio:.2f}" for ratio in ratios), *counts)


def compare_commands(folder, rows, repeats):
    table("corpus", "command", "seconds", "to run", "client MiB", "worker MiB")
    for name in ("plain", "keys"):
        shape = cases(rows)[name].shape
        found = commands.runs(
            made(folder / name, partial(corpus.write, shape=shape)), shape.dimensions, repeats
        )
        for command, runs in found.items():
            ratios = [a.seconds / b.seconds for a, b in zip(runs, found["run"], strict=True)]
            seconds = statistics.median(run.seconds for run in runs)
            peaks = (max(sizes) >> 20 for sizes in zip(*(run[2:4] for run in runs), strict=True))
            row(name, command, f"{seconds:.1f}", f"{statistics.median(ratios):.2f}", *peaks)


def show(chosen, runs):
    middle = {
        n: sorted(tries, key=lambda r: r.seconds)[len(tries) // 2] for n, tries in runs.items()
    }
    table("case", "seconds", "ratio", "client MiB", "worker MiB", "scratch GB", "recall")
    for name, run in middle.items():
        against = chosen[name].against
        pairs = zip(runs[name], runs.get(against, ()), strict=False)
        ratios = [run.seconds / other.seconds for run, other in pairs if name != against]
        row(
            name,
            f"{run.seconds:.1f}",
            f"{statistics.median(ratios):.2f} of {against}" if ratios else "",
            run.client_bytes >> 20,
            run.worker_bytes >> 20,
            f"{run.scratch_bytes / 1e9:.1f}",
            f"{run.report.recall.value:.4f}" if run.report.recall else "",
        )
    table("over the vectors' size", "read", "written", "peak scratch")
    for name, run in middle.items():
        if size := 2 * run.report.inputs.rows * chosen[name].shape.dimensions:
            moved = (run.read_bytes, run.written_bytes, run.scratch_bytes)
            row(name, *(f"{count / size:.2f}" for count in moved))
    stages = list({stage: None for run in middle.values() for stage in run.report.timings})
    table("share of the time", *stages)
    for name, run in middle.items():
        seconds = [run.report.timings.get(stage, 0) for stage in stages]
        row(name, *(f"{part / run.seconds:.0%}" for part in seconds))
    table("plan over measured", "core-hours", "worker memory", "scratch")
    for name, run in middle.items():
        plan = run.report.plan
        foretold = (3600 * plan.core_hours, plan.worker_bytes, plan.scratch_bytes)
        measured = (run.cpu_seconds, run.worker_bytes, run.scratch_bytes)
        row(name, *(f"{a / max(1, b):.2f}" for a, b in zip(foretold, measured, strict=True)))


def main():
    names = ["kernel", *cases(1), "storage", "commands", "intervals", "series"]
    usual = ["kernel", *(name for name in cases(1) if not name.startswith("large"))]
    parser = argparse.ArgumentParser(prog="python -m tests.bench", description=__doc__)
    parser.add_argument(
        "cases",
        nargs="*",
        help=f"of {', '.join(names)}; default: {', '.join(usual)}",
    )
    parser.add_argument("--rows", type=int, default=10**6, help="of the plain corpus")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--folder", type=Path, help="keeps the corpora; default: .bench/ROWS")
    parser.add_argument("--vectors", nargs="+", type=Path, help=".npy files, for kernel and series")
    given = parser.parse_args()
    if unknown := set(given.cases) - set(names):
        parser.error(f"no such case: {', '.join(sorted(unknown))}")
    wanted = given.cases or usual
    if "kernel" in wanted:
        compare_kernel(given.vectors)
    if "intervals" in wanted:
        compare_intervals()
    chosen = {name: case for name, case in cases(given.rows).items() if name in wanted}
    folder, runs = given.folder or Path(f".bench/{given.rows}"), {name: [] for name in chosen}
    if chosen or {"storage", "commands", "series"} & {*wanted}:
        # The first run on a machine compiles the kernels.
        run_case(folder, Case("warm-up", Shape(60_000)))
    if "storage" in wanted:
        compare_storage(folder, given.rows, given.repeats)
    if "series" in wanted:
        compare_series(folder, given.vectors)
    if "commands" in wanted:
        compare_commands(folder, given.rows, given.repeats)
    if chosen:
        for _ in range(given.repeats):
            for name, case in chosen.items():
                runs[name].append(run_case(folder, case))
        show(chosen, runs)


if __name__ == "__main__":
    main()

"""What a job will cost, from its headers alone.

The steps are cut by the same code that cuts the real ones. What only the data can tell is taken
from a usual web corpus, and the times from one core of a 2025 server with local storage.
"""

import math
from dataclasses import dataclass, field
from itertools import pairwise
from typing import NamedTuple

from kinsplit.assignment import sizing
from kinsplit.errors import SettingsError
from kinsplit.groups import components, row_order
from kinsplit.job import Job
from kinsplit.reading import matching, unpacking
from kinsplit.reading.corpus import Corpus, Embeddings
from kinsplit.reading.others import Others
from kinsplit.reading.rows import HASHED
from kinsplit.reading.shards import Table
from kinsplit.reading.vectors import SPAN_BYTES, Vectors
from kinsplit.report import Plan
from kinsplit.runtime.cluster import IDLE_WORKER_BYTES, Size
from kinsplit.runtime.exchange import Exchange
from kinsplit.runtime.tasks import Budget
from kinsplit.seal import cost
from kinsplit.seal import stage as seal
from kinsplit.search import codes, fit
from kinsplit.search.cells import Reach
from kinsplit.search.stage import plan_buckets
from kinsplit.tuning import Tuning

# A usual corpus.
_KEYED_SHARE = 0.3
_PAIR_LINKS_PER_ROW = 0.3
_DESIGN_EFFECT = 2
#: With one level of cells, and with two.
_CELLS_PER_ROW = (2.6, 4.0)
#: Cells of unequal size hold more comparisons than equal ones.
_SKEW = 1.3
_OFFERED_PARENTS = 12
#: Rows that the seal's second round compares.
_RESEALED_ROWS = 50
#: Sealing this many rows leaves a doubt in every chunk of vectors.
_DOUBTFUL_ROWS = 2000
_PARQUET_READS = 5
#: The share of the edges that a round of contraction leaves.
_CONTRACTION = 0.6

#: What a task on a block's metadata holds for each row, with short ids.
_ROW_MEMORY_BYTES = 600
#: A task's peak memory, over the records that it loads.
_PEAK_FACTOR = 2.5
#: The scratch that lasts, for each row's metadata and groups.
_ROW_SCRATCH_BYTES = 120

# Seconds.
_START = 4.0
_TASK = 0.005
_WRITTEN_BYTE, _READ_BYTE = 1.5e-9, 0.7e-9
_ENCODED_VALUE, _CENTROID = 4.5e-9, 0.5e-9
_NEAR_COMPARISON, _FAR_COMPARISON = 0.4e-9, 0.2e-9
_RECORD = 0.15e-6
_TEXT_BYTE, _UNPACKED_VALUE = 20e-9, 12e-9
_MULTIPLIED_VALUE, _DECOMPOSED_VALUE = 0.02e-9, 0.3e-9
#: Below a threshold of 0.9, each step of this size doubles the cost of a comparison.
_DOUBLING_THRESHOLD = 0.07
#: Seconds to weigh the row order of one shard.
_WINDOW = 0.01


class Step(NamedTuple):
    name: str
    tasks: int
    writes: int
    reads: int
    #: The tasks whose files are read. Each has a folder, of `tasks.PREFIXES` in all.
    sources: int
    #: The most bytes of records that one task loads.
    load: int
    seconds: float
    #: Further reads, of the input.
    input_reads: int = 0
    input_bytes: int = 0


def plan(job: Job, corpus: Corpus, size: Size, tuning: Tuning, others: Others) -> Plan:
    """Raises if the held-out sizes, the seal's cost or the workers' memory rule the job out."""
    result = Forecast(job, corpus, size.budget(tuning), tuning, others).plan()
    cost.check(job, result.held_out_rows, corpus.rows)
    cost.check_folds(job, corpus.rows)
    if (needed := _uncut_bytes(corpus, tuning)) > size.free_bytes:
        raise SettingsError(
            f"This corpus needs about {(IDLE_WORKER_BYTES + needed) >> 20:,} MiB for each "
            f"one-thread worker, and there are {(IDLE_WORKER_BYTES + size.free_bytes) >> 20:,}. "
            "Raise --worker-memory, or give the workers fewer threads."
        )
    return result


def _uncut_bytes(corpus: Corpus, tuning: Tuning) -> int:
    """The memory of the tasks that no budget cuts: those on a block's metadata, and the fit's."""
    fitting = 0
    if width := corpus.width:
        part, _ = fit.sample_rows(corpus.rows, width, tuning)
        # Copies of the sample in float32 and float64, and what the decomposition makes of them.
        fitting = width * (20 * part + 32 * min(part, width))
    return max(fitting, _ROW_MEMORY_BYTES * corpus.blocks[0].stop)


@dataclass
class Forecast:
    job: Job
    corpus: Corpus
    budget: Budget
    tuning: Tuning
    others: Others = field(default_factory=Others)
    steps: list[Step] = field(default_factory=list, init=False)
    #: The exchanged bytes of each stage, which go when it ends.
    _passing: dict[str, float] = field(default_factory=dict, init=False)
    #: The bytes that stay until the job ends.
    _lasting: int = field(default=0, init=False)

    def plan(self) -> Plan:
        """Lists the `steps`, and sums them."""
        job, corpus, rows = self.job, self.corpus, self.corpus.rows
        needs = sizing.needs(job, rows).values()
        held_out = min(rows, sum(need.target(1, 1) for need in needs))
        sealed = sum(need.target(1, _DESIGN_EFFECT) for need in needs) * job.has_vectors
        sealed = min(sealed, self.tuning.seal_sample_rows) if job.seal == "sample" else sealed
        sealed += round(cost.fold_share(job, rows, self.tuning.seal_sample_rows) * (rows - sealed))
        keyed = _KEYED_SHARE * rows * len(job.group_by)
        links = min(rows, keyed / 2 + _PAIR_LINKS_PER_ROW * rows * job.has_vectors)
        vectors = Vectors([], corpus.width, corpus.vector_dtype)

        if corpus.text_bytes:
            tasks = sum(s.looks is not None for t in (corpus, *corpus.sides) for s in t.shards)
            self._add("text/copy", max(1, tasks), 1, 0, 0, corpus.text_bytes * _TEXT_BYTE)
            self._reads_input(tasks + corpus.text_bytes / SPAN_BYTES, corpus.text_bytes)
            self._lasting += rows * _ROW_SCRATCH_BYTES
        for side in corpus.sides:
            self._match("join", side)
            self._by_block("join/place", min(rows, side.rows * self._blocks), row_seconds=0.1e-6)
        self._on_blocks("rows/scan", 5, 0, 0.7e-6)
        self._lasting += rows * _ROW_SCRATCH_BYTES
        stored = max(0, corpus.bytes - self._vector_bytes - corpus.text_bytes)
        self._reads_input(self._pieces * _PARQUET_READS, stored)
        self._by_hash("rows/check-ids", rows)
        if keyed:
            self._on_blocks("keys/within", 2, 1, 0.05e-6)
            self._by_hash("keys/across", keyed)
        if corpus.embeddings and corpus.embeddings.matrices and (keyed or job.class_columns):
            shards = len(corpus.shards)
            share = min(1, shards * row_order.window_rows(shards) / rows)
            self._add("pairing/weigh", min(shards, self._blocks), 0, 2, 0, shards * _WINDOW)
            self._reads_input(shards, share * self._vector_bytes)
        fitted, comparisons = self._search(vectors) if job.has_vectors else (None, 0)
        for pairs in self.others.pairs:
            self._by_hash("pairs/meet", rows + 2 * pairs.table.rows)
        for reference in self.others.tables:
            self._by_hash("references/meet", keyed + reference.table.rows)
        if fitted and (queries := self.others.reference_vectors):
            self._seal(vectors, fitted, queries)
        if job.previous:
            self._by_hash("history/meet", 2 * rows)
            self._by_block("history/tell", rows)
        self._group(links)
        # Unless the search was exact, the seal finds a few pairs, and so runs twice.
        for turn in range(2 if fitted and fitted.cells > 1 else 1):
            self._on_blocks("group/tell", 1, 3, 0.1e-6)
            for _ in range(1 + (4 if job.time else 2) * len(needs)):
                self._fold("assign/survey", 3, 0.1e-6)
            if fitted:
                if not turn or cost.may_be_refused(job, rows):
                    self._fold("outlook/count", 3, 0.1e-6)
                self._seal(vectors, fitted, _RESEALED_ROWS if turn else max(1, sealed))
        self._publish(keyed, links)

        loaded = _PEAK_FACTOR * max(step.load for step in self.steps)
        return Plan(
            blocks=self._blocks,
            cells=fitted.cells if fitted else 0,
            held_out_rows=held_out,
            search_comparisons=comparisons,
            seal_comparisons=sealed * rows,
            read_bytes=sum(step.input_bytes for step in self.steps),
            scratch_bytes=int(self._lasting + max(self._passing.values())),
            tasks=sum(step.tasks for step in self.steps),
            objects=sum(step.writes for step in self.steps),
            requests=sum(step.writes + step.reads + step.input_reads for step in self.steps),
            worker_bytes=IDLE_WORKER_BYTES + int(max(loaded, _uncut_bytes(corpus, self.tuning))),
            core_hours=(_START + sum(step.seconds for step in self.steps)) / 3600,
        )

    @property
    def _blocks(self) -> int:
        return len(self.corpus.blocks)

    @property
    def _block_rows(self) -> int:
        return self.corpus.blocks[0].stop

    @property
    def _pieces(self) -> int:
        return len(self.corpus.shards) + self._blocks - 1

    @property
    def _vector_bytes(self) -> int:
        return self.corpus.rows * self.corpus.width * int(self.corpus.vector_dtype[2:])

    def _reads_input(self, requests: float, size: float) -> None:
        """The last step also reads this much of the input."""
        step = self.steps.pop()
        seconds = step.seconds + size * _READ_BYTE
        self.steps.append(
            step._replace(input_reads=int(requests), input_bytes=int(size), seconds=seconds)
        )

    def _reads_scattered(self, rows: int) -> None:
        """The last step reads the vectors of some rows: with those between, unless they are few."""
        spans = self._vector_bytes / min(SPAN_BYTES, self.budget.task_bytes) + self._pieces
        share = 1 if rows > spans else rows / self.corpus.rows
        self._reads_input(min(rows, spans), share * self._vector_bytes)

    def _add(
        self, name: str, tasks: int, writes: float, reads: float, load: float, seconds: float
    ) -> None:
        """`writes` and `reads` are each task's, besides those of its result."""
        sources = self.steps[-1].tasks if self.steps and "/relay" in self.steps[-1].name else 0
        self.steps.append(
            Step(
                name,
                tasks,
                writes=round(tasks * (1 + writes)),
                reads=round(tasks * (1 + reads)),
                sources=sources or self._blocks,
                load=int(load),
                seconds=seconds + tasks * _TASK,
            )
        )

    def _on_blocks(self, name: str, writes: float, reads: float, row_seconds: float) -> None:
        self._add(name, self._blocks, writes, reads, 0, row_seconds * self.corpus.rows)

    def _fold(self, name: str, reads: float, row_seconds: float) -> None:
        """A fold's results stay in memory."""
        self._on_blocks(name, 0, reads, row_seconds)
        self.steps[-1] = self.steps[-1]._replace(writes=0)

    def _deliver(
        self, name: str, to: Exchange, records: float, spills: int, seconds: float, writes: int = 1
    ) -> None:
        """An exchange's relays, and then a task for each bucket."""
        size, stage = records * to.dtype.itemsize, name.partition("/")[0]
        moving = size * (_WRITTEN_BYTE + _READ_BYTE)
        self._passing[stage] = self._passing.get(stage, 0) + size * len(to.widths)
        for wide, _ in pairwise(to.widths):
            ranges = -(-to.buckets // wide)
            each = math.ceil(size / ranges / self.budget.task_bytes)
            self._add(
                f"{name}/relay", ranges * each, 1, spills / each, size / ranges / each, moving
            )
            spills = each
        reads = min(spills, records / to.buckets)
        self._add(name, to.buckets, writes, reads, size / to.buckets, seconds + moving)

    def _by_hash(self, name: str, records: float) -> None:
        parts = self.budget.parts(int(records * HASHED.itemsize))
        to = Exchange(HASHED, parts, self.budget.fan_out)
        self._deliver(name, to, records, self._blocks, records * _RECORD / 2, writes=0)

    def _by_block(self, name: str, records: float, writes: int = 1, row_seconds: float = 0) -> None:
        to = Exchange(components.EDGE, self._blocks, self.budget.fan_out)
        spills = max(self._blocks, int(records // components.most_edges(self.budget)))
        seconds = records * _RECORD + self.corpus.rows * row_seconds
        self._deliver(name, to, records, spills, seconds, writes)
        # These steps stream their records.
        load = min(self.steps[-1].load, self.budget.task_bytes)
        self.steps[-1] = self.steps[-1]._replace(load=load)

    def _match(self, stage: str, theirs: Table) -> None:
        runs, rows = len(theirs.runs), self.corpus.rows
        self._on_blocks(f"{stage}/ask", 2, _PARQUET_READS, 0.5e-6)
        self._add(f"{stage}/offer", runs, 1, _PARQUET_READS, 0, theirs.rows * 0.5e-6)
        self._by_hash(f"{stage}/meet", rows + theirs.rows)
        to = Exchange(matching.MATCH, runs, self.budget.fan_out)
        self._deliver(f"{stage}/fetch", to, min(rows, theirs.rows), self.steps[-1].tasks, 0)

    def _unpack(self, embeddings: Embeddings) -> None:
        seconds = embeddings.width * _UNPACKED_VALUE
        self._lasting += self._vector_bytes
        if embeddings.apart is None:
            self._on_blocks("vectors/copy", 1, 3, seconds)
            return
        self._match("vectors", embeddings.apart[0])
        to, _ = unpacking.plan_parts(self.budget, self.corpus)
        spills = max(self.steps[-1].tasks, 2 * self._vector_bytes // self.budget.task_bytes)
        self._deliver("vectors/place", to, self.corpus.rows, spills, seconds * self.corpus.rows)

    def _compare(self, comparisons: float, usual_seconds: float) -> float:
        """Their seconds. Codes reject less at a low threshold, until a product takes over."""
        slower = math.exp2(max(0, 0.9 - (self.job.threshold or 1)) / _DOUBLING_THRESHOLD)
        product = self.corpus.width * _MULTIPLIED_VALUE
        return comparisons * min(usual_seconds * slower, usual_seconds + product)

    def _search(self, vectors: Vectors) -> tuple[fit.Fit, int]:
        rows, tuning, width = self.corpus.rows, self.tuning, self.corpus.width
        cells = fit.cell_count(rows, tuning)
        parents, has_levels = fit.parent_count(cells, tuning), cells > fit.most_flat_cells(tuning)
        per_row = min(cells, tuning.most_cells_per_row, _CELLS_PER_ROW[has_levels])
        reach, length = Reach(0, tuning.most_cells_per_row), codes.LENGTHS[0]
        fitted = fit.Fit("", "", cells, reach, per_row, length, 0, 0, reach)
        if (embeddings := self.corpus.embeddings) and unpacking.is_needed(embeddings):
            self._unpack(embeddings)
        part, sampled = fit.sample_rows(rows, width, tuning)
        self._lasting += self._vector_bytes * sampled // rows
        self._on_blocks("fit/sample", 1, 1, 0.05e-6)
        self._reads_scattered(sampled)
        self._add("fit/coder", 1, 1, 3, 0, part * width * min(part, width) * _DECOMPOSED_VALUE)
        self._add("fit/cells", parents + 2, 1, 3, 0, 1 + 10 * sampled * cells / parents * _CENTROID)

        buckets = plan_buckets(self.budget, fitted, vectors, rows)
        sent = rows * buckets.copies
        block_bytes = self._block_rows * buckets.copies * buckets.exchange.dtype.itemsize
        chunks = math.ceil(block_bytes / self.budget.task_bytes)
        offered = parents + _OFFERED_PARENTS * cells / parents if has_levels else cells
        seconds = rows * (width * _ENCODED_VALUE + offered * _CENTROID)
        self._add("search/route", self._blocks, 2 * chunks + 2, 2, block_bytes / chunks, seconds)
        self._lasting += rows * length
        self._reads_input(self._blocks * (chunks - 1) + self._pieces, self._vector_bytes)
        comparisons = int((per_row * rows) ** 2 / (2 * cells) * (_SKEW if cells > 1 else 1))
        seconds = self._compare(comparisons, _NEAR_COMPARISON) + rows * per_row * 2 * _RECORD
        self._deliver("search/compare", buckets.exchange, sent, self._blocks * chunks, seconds)
        if (load := self.steps[-1].load) > self.budget.task_bytes:
            halves = math.ceil(2 * load / self.budget.task_bytes)
            step, pairs = self.steps.pop(), math.comb(halves, 2)
            reads, seconds = 2 * step.reads / step.tasks / halves, step.seconds * 2
            self._add(step.name, step.tasks * pairs, 1, reads, self.budget.task_bytes, seconds)
        return fitted, comparisons

    def _group(self, links: float) -> None:
        edges, most = links, components.most_edges(self.budget)
        if edges > most:
            tasks = math.ceil(edges / most)
            self._add("group/start", tasks, 1, 2, self.budget.task_bytes, edges * 2 * _RECORD)
        while edges > most:
            self._by_block("group/hook", edges, writes=4)
            self._by_block("group/contract", edges)
            self._by_block("group/unwind", edges * (1 - _CONTRACTION))
            edges *= _CONTRACTION
        load = edges * components.EDGE.itemsize
        self._add("group/finish", 1, 2, self._blocks, load, edges * 2 * _RECORD)
        self._on_blocks("group/count", 1, 3, 0.1e-6)
        self._by_block("group/add", links)

    def _seal(self, vectors: Vectors, fitted: fit.Fit, sealed: int) -> None:
        query, rows = seal.query_dtype(vectors, fitted), self.corpus.rows
        most = seal.batch_rows(self.budget, query, sealed, self._blocks)
        batches, load = -(-sealed // most), most * query.itemsize
        self._on_blocks("seal/select", 2, 6, 0.1e-6)
        self._reads_scattered(sealed)
        self._add("seal/gather", batches, 1, self._blocks / batches, load, 0)
        self._lasting += 2 * sealed * query.itemsize
        seconds = self._compare(rows * sealed, _FAR_COMPARISON)
        seconds += rows * batches * fitted.code_length * _READ_BYTE
        chunks = self._vector_bytes / self._blocks / min(SPAN_BYTES, self.budget.task_bytes)
        self._add("seal/compare", batches * self._blocks, 0, 5 + chunks, load, seconds)
        # A chunk's vectors are read only if its codes leave a doubt.
        share = batches * min(1, sealed / _DOUBTFUL_ROWS)
        self._reads_input(share * self._blocks * chunks, share * self._vector_bytes)

    def _publish(self, keyed: float, links: float) -> None:
        self._on_blocks("publish/write", 3, 5, 0.45e-6)
        self._by_block("publish/check-rows", links, writes=5, row_seconds=0.85e-6)
        self._fold("publish/tally", 0, 0)
        if keyed:
            self._by_hash("publish/check-keys", keyed)
        self._by_hash("publish/check-groups", self.corpus.rows)
        self._by_block("publish/links", links)
        coded = self.job.has_vectors
        code_files = coded * -(-self._block_rows // self.tuning.code_file_rows)
        self._on_blocks(
            "publish/remember", 1 + bool(keyed) + code_files, 6 + code_files, (0.3 + coded) * 1e-6
        )
        if keyed:
            self._by_hash("publish/values", keyed)
        self._add("publish/state", 1 + self.job.has_vectors, 2, 0, 0, 0)

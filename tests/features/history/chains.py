"""A corpus that changes between runs, and the rules of a chain, held against its whole history."""

import itertools
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from kinsplit import Job
from kinsplit.pipelines.series_runs import run_job
from tests import corpora, reference
from tests.reference import KEPT

HELD = KEPT[1:]
OWN_FAULTS = ("filtered", "bad_embedding")
#: How far below the threshold the whole code of a deleted row may leave a doubt.
DOUBT = 0.03


class World:
    """Every row that has ever been. `present` says which the next run gets."""

    def __init__(self, folder, seed, rows=500):
        self.folder, self.rng, self._numbers = (
            folder,
            np.random.default_rng(seed),
            itertools.count(),
        )
        self.vectors, self.present, self.day = np.empty((0, 48), np.float32), [], 0
        self.columns = {"id": [], "label": [], "album": [], "taken": []}
        self.shards, self.known = 3, []
        self.add(corpora.with_copies(self.rng, rows), days=200)
        for row in self.some(rows // 8):
            self.columns["album"][row] = f"album{self.rng.integers(rows // 16)}"

    def some(self, count, among=None):
        among = np.flatnonzero(self.present) if among is None else among
        return self.rng.permutation(among)[:count].tolist()

    def add(self, vectors, days=10, **given):
        """Returns the new rows. Their times follow those of all earlier rows."""
        rows = range(len(self.vectors), len(self.vectors) + len(vectors))
        taken = corpora.START + (self.day + self.rng.integers(days, size=len(rows))) * corpora.DAY
        columns = {
            "id": [f"img{row}" for row in rows],
            "label": self.rng.choice(list("abc"), len(rows)).tolist(),
            "album": [None] * len(rows),
            "taken": taken.tolist(),
        }
        for name, values in (columns | given).items():
            self.columns[name] += values
        self.vectors = np.concatenate([self.vectors, vectors], dtype=np.float32)
        self.present += [True] * len(rows)
        self.day += days
        return list(rows)

    def add_unrelated(self, count, **given):
        return self.add(corpora.unrelated(self.rng, count, 48), **given)

    def add_copies(self, rows, cosine=0.97, **given):
        return self.add(corpora.turned(self.rng, self.vectors[rows], cosine), **given)

    def add_bridge(self, copied, keyed, **given):
        """A copy of one row, in an album with another."""
        album = self.columns["album"][keyed] = self.columns["album"][keyed] or f"own{keyed}"
        return self.add_copies([copied], album=[album], **given)[0]

    def set_present(self, rows, is_present):
        for row in rows:
            self.present[row] = is_present

    def write(self, is_shuffled=False):
        rows = np.flatnonzero(self.present)
        rows = self.rng.permutation(rows) if is_shuffled else rows
        columns = pa.table(self.columns).take(rows).to_pydict()
        columns["album"] = pa.array(columns["album"], pa.string())
        folder = self.folder / f"corpus{next(self._numbers)}"
        return corpora.write(folder, self.vectors[rows], self.shards, **columns)

    def write_known(self):
        path = self.folder / f"pairs{next(self._numbers)}.parquet"
        ends = np.array(self.columns["id"])[np.array(self.known).T]
        pq.write_table(pa.table({"id_a": ends[0], "id_b": ends[1]}), path)
        return path


def row_of(name):
    return int(name.removeprefix("img"))


class Chain:
    """Runs that each continue the last. Each is checked against all that came before it."""

    def __init__(self, split, world, tuning=None, **settings):
        self._split, self.world, self.tuning = split, world, tuning
        self.settings = {"label": "label", "group_by": ["album"], "test_size": 40} | settings
        self.settings.setdefault("validation_size", 40)
        self.last = None
        #: By row of the world: every split that it has been in, and that of the last run.
        self.been, self.now = {}, {}
        self.members, self.retired, self.trained_values = {}, set(), set()
        #: Rows that have trained, or that some run found in a group with such a row or value.
        self.tainted = set()
        #: Every vector that has trained, by its row and bytes, and the rows that may be taken for
        #: a copy of one that is gone, or for a row in a group with such a copy.
        self.trained_vectors, self.coded_vectors, self.doubted = {}, {}, set()

    def rows(self, split):
        return [row for row, now in self.now.items() if now == split]

    def reason(self, row):
        return self._reasons[row]

    def run(self, is_shuffled=False, **once):
        settings = self.settings | once
        if self.last and "series" not in settings:
            settings["previous"] = self.last.output
        if self.world.known:
            settings["pairs"] = self.world.write_known()
        return self.accept(self._split(self.world.write(is_shuffled), self.tuning, **settings))

    def race(self, client, is_shuffled=False, **once):
        """Two drivers of different jobs start at once on the series."""
        corpus, settings = self.world.write(is_shuffled), self.settings | once
        settings |= {"pairs": self.world.write_known()} if self.world.known else {}
        jobs = [Job(**corpus.settings | settings, seed=seed) for seed in (1, 2)]
        with ThreadPoolExecutor(2) as pool:
            reports = list(pool.map(lambda job: run_job(job, client, self.tuning), jobs))
        results = [reference.Result(corpus, *run) for run in zip(jobs, reports, strict=True)]
        results.sort(key=lambda result: result.report.previous.output != self.last.report.output)
        first, _ = map(self.accept, results)
        return first

    def accept(self, result):
        result.check()
        rows = [row_of(name) for name in result["id"]]
        now = dict(zip(rows, result["split"], strict=True))
        self._reasons = dict(zip(rows, result["reason"], strict=True))
        if self.last:
            assert result.report.previous.fingerprint == self.last.report.fingerprint
            self._check_contents(result, rows)
            self._check_moves(result, now)
            if not result.job.roll_forward:
                self._check_groups(result, rows, now)
            self._check_report(result, now)
        self._note(result, now)
        return result

    def _values(self, result, row):
        cells = ((key, self.world.columns[key][row]) for key in result.job.group_by)
        return {(key, value) for key, value in cells if value}

    def _check_contents(self, result, rows):
        vectors, threshold = result.corpus.vectors, result.job.threshold
        held = vectors[result.rows("test") | result.rows("validation")]
        assert not reference.pairs(held, np.array([*self.trained_vectors.values()]), threshold)
        present = {(row, vector.tobytes()) for row, vector in zip(rows, vectors, strict=True)}
        gone = [vector for key, vector in self.trained_vectors.items() if key not in present]
        assert result.report.previous.deleted_codes >= len(gone)
        # A row that has trained has a code for each later vector, even if it is then excluded.
        gone += [v for key, v in self.coded_vectors.items() if key not in present]
        if gone:
            near = reference.pairs(vectors, np.array(gone), threshold - DOUBT)
            self.doubted |= {rows[n] for n, _ in near}

    def _check_moves(self, result, now):
        for row, split in now.items():
            if split in HELD:
                assert not self._values(result, row) & self.trained_values
                assert row not in self.tainted
            if split in KEPT:
                assert all(KEPT.index(split) <= KEPT.index(s) for s in self.been.get(row, ()))
            if split in KEPT and not result.job.roll_forward:
                assert self.members.get(row, split) == split
                assert row not in self.retired

    def _check_groups(self, result, rows, now):
        """Held-out groups are true components, so for those the outcome is known exactly."""
        for indices in reference.partition(result.true_groups):
            group = [rows[n] for n in indices]
            held = {self.members[row] for row in group if row in self.members.keys() - self.retired}
            new = [row for row in group if row not in self.been]
            for row in group:
                is_member = row in self.members and row not in self.retired
                if now[row] in HELD and not is_member:
                    assert len(new) == len(group)
                if is_member and self.reason(row) == "bridge":
                    assert (
                        self._may_be_trained(result, group)
                        or min(held, key=KEPT.index) != self.members[row]
                    )
                elif is_member and self.world.columns["label"][row] and not result.job.time:
                    assert now[row] == self.members[row] or self.reason(row) in OWN_FAULTS
            if not result.job.time and not {now[row] for row in new} & {*HELD}:
                stays = any(row in self.members and self.reason(row) != "bridge" for row in group)
                for row in new:
                    assert self.reason(row) in ("surplus" if stays else None, "bad_embedding")

    def _may_be_trained(self, result, rows):
        return any(
            row in self.tainted | self.doubted or self._values(result, row) & self.trained_values
            for row in rows
        )

    def _check_report(self, result, now):
        previous = result.report.previous
        assert previous.new_rows == len(now.keys() - self.been.keys())
        assert previous.absent_rows == len(self.been.keys() - now.keys())
        for name in KEPT:
            before, after = set(self.rows(name)), {row for row in now if now[row] == name}
            retired = {row for row in before & now.keys() if self.reason(row) == "bridge"}
            change = previous.changes[name]
            assert (change.kept, change.added) == (len(before & after), len(after - before))
            assert change.retired + change.removed == len(before - after)
            assert change.retired == len(retired)
            if name in HELD:
                prints = {run.report.sizes[name].fingerprint for run in (self.last, result)}
                assert (len(prints) == 1) == (before == after)
        groups = dict(zip(result["id"], result["group"], strict=True))
        fresh = {row for row in now if self.reason(row) == "bridge"} - self.retired
        named = {(bridge.group, bridge.split) for bridge in previous.bridges}
        assert {group for group, _ in named} == {groups[f"img{row}"] for row in fresh}
        for bridge in previous.bridges:
            assert row_of(bridge.retired) in fresh
            assert {groups[name] for name in (bridge.retired, bridge.to, *bridge.by)} == {
                bridge.group
            }

    def _note(self, result, now):
        if result.job.roll_forward:
            self.members, self.retired = {}, set()
        for row, split in now.items():
            self.been[row] = self.been.get(row, set()) | {split} - {"excluded"}
            if split == "train":
                self.trained_values |= self._values(result, row)
            if split in HELD:
                self.members[row] = split
            if self.reason(row) == "bridge":
                self.retired.add(row)
        tainted = self.tainted | {r for r in now if "train" in self.been[r]}
        groups = dict(zip(now, result["group"], strict=True))
        bound = {
            groups[r] for r in now if r in tainted or self._values(result, r) & self.trained_values
        }
        self.tainted = tainted | {row for row in now if groups[row] in bound}
        doubted = {groups[row] for row in self.doubted & now.keys()}
        self.doubted |= {row for row in now if groups[row] in doubted}
        for row, vector in zip(now, result.corpus.vectors, strict=True):
            if "train" in self.been[row]:
                kept = self.trained_vectors if now[row] == "train" else self.coded_vectors
                kept[row, vector.tobytes()] = vector
        self.last, self.now = result, now

"""Brute-force answers that share no code with the product, and a finished run to hold to them."""

from collections import Counter, defaultdict
from functools import cached_property
from itertools import pairwise
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

KEPT = ("train", "validation", "test")


def cosines(left, right):
    with np.errstate(all="ignore"):
        left, right = (x.astype(np.float64) for x in (left, right))
        left, right = (x / np.linalg.norm(x, axis=1, keepdims=True) for x in (left, right))
        return np.nan_to_num(left @ right.T, nan=-1, posinf=-1, neginf=-1)


def pairs(left, right, threshold):
    return set(zip(*np.nonzero(cosines(left, right) >= threshold - 1e-12), strict=True))


def components(nodes, edges):
    a, b = np.array(list(edges), np.int64).reshape(-1, 2).T
    return connected_components(coo_array((np.ones(len(a)), (a, b)), (nodes, nodes)), False)[1]


def partition(labels):
    """The sets of rows with equal labels."""
    members = defaultdict(list)
    for row, label in enumerate(labels.tolist()):
        members[label].append(row)
    return {frozenset(rows) for rows in members.values()}


def key_edges(table, key):
    first = {}
    for row, parts in enumerate(zip(*(table[c].to_pylist() for c in key.split("+")), strict=True)):
        if all(part not in (None, "") for part in parts):
            yield first.setdefault(parts, row), row


def effective_rows(groups):
    sizes = np.unique(groups, return_counts=True)[1]
    return sizes.sum() ** 2 / (sizes**2).sum()


def class_distance(labels, chosen):
    overall, counts = Counter(labels.tolist()), Counter(labels[chosen].tolist())
    return sum(abs(n / len(labels) - counts[c] / counts.total()) for c, n in overall.items()) / 2


def read_manifest(output):
    return pq.read_table(Path(output) / "manifest")


def rows_by_id(output):
    return read_manifest(output).sort_by("id")


class Result:
    """A finished run. Its columns are in the corpus's order."""

    def __init__(self, corpus, job, report):
        self.corpus, self.job, self.report = corpus, job, report
        self.output = Path(report.output)

    @cached_property
    def manifest(self):
        table = read_manifest(self.output)
        at = {value: n for n, value in enumerate(table["id"].to_pylist())}
        assert len(at) == len(table) == len(self.corpus.table)
        return table.take([at[value] for value in self.corpus.table["id"].to_pylist()])

    def __getitem__(self, column):
        return self.manifest[column].to_numpy()

    def rows(self, split):
        return self["split"] == split

    @property
    def warnings(self):
        return {
            warning.code: f"{warning.message} {warning.remedy}" for warning in self.report.warnings
        }

    @cached_property
    def edges(self):
        """Every key's, known pair's and pair's two rows."""
        edges = [edge for key in self.job.group_by for edge in key_edges(self.corpus.table, key)]
        at = {name: n for n, name in enumerate(self.corpus.table["id"].to_pylist())}
        for path in (path for path in self.job.pairs if path.endswith(".parquet")):
            listed = zip(*pq.read_table(path).to_pydict().values(), strict=True)
            edges += [(at[a], at[b]) for a, b in listed if a in at and b in at]
        if self.job.threshold:
            edges += pairs(self.corpus.vectors, self.corpus.vectors, self.job.threshold)
        return np.array(edges, np.int64).reshape(-1, 2)

    @cached_property
    def true_groups(self):
        return components(len(self.corpus.table), self.edges)

    def _check_no_edge_crosses(self, parts):
        a, b = parts[self.edges.T]
        assert ((a == b) | (a < 0) | (b < 0)).all()

    def _check_folds(self):
        fold = self.manifest["fold"].fill_null(-1).to_numpy()
        assert np.array_equal(fold >= 0, self.rows("train"))
        assert np.bincount(fold[fold >= 0]).tolist() == [entry.rows for entry in self.report.folds]
        groups = self.true_groups if self.report.guarantee.folds_sealed else self["group"]
        assert all(len(set(fold[list(rows)]) - {-1}) <= 1 for rows in partition(groups))
        if self.job.time:
            times, gap = self.corpus.column(self.job.time), np.timedelta64(self.job.gap)
            if self.job.train_only:
                fold = np.where(self["train_only"], -1, fold)
            dated = [times[(fold == n) & ~np.isnat(times)] for n in range(self.job.folds)]
            assert all(a.max() + gap < b.min() for a, b in pairwise(dated))

    def check(self):
        """Promises 1 to 3, and that the report tells the truth."""
        split, group, truth = self["split"], self["group"], self.true_groups
        held = self.rows("validation") | self.rows("test")
        assert np.array_equal(self.manifest["reason"].is_valid(), self.rows("excluded"))
        self._check_no_edge_crosses(np.select([self.rows(name) for name in KEPT], [0, 1, 2], -1))
        if self.job.folds:
            self._check_folds()
        for rows in map(list, partition(truth)):
            if self.job.giant_groups == "cut" and len(rows) > self.report.groups.max_group_rows:
                continue
            assert len(set(split[rows]) - {"excluded"}) <= 1
            if held[rows].any():
                assert set(np.flatnonzero(group == group[rows[0]])) == set(rows)
        for rows in map(list, partition(group)):
            assert len(set(truth[rows])) == 1
            assert set(self["group_rows"][rows]) == {len(rows)}
        if self.job.time:
            times = self.corpus.column(self.job.time)
            assert not np.isnat(times[held]).any()
            dated = [times[self.rows(name) & ~np.isnat(times)] for name in KEPT]
            dated = [times for times in dated if len(times)]
            for n in range(1, len(dated)):
                assert dated[n - 1].max() + np.timedelta64(self.job.gap) < dated[n].min()
        for name, size in self.report.sizes.items():
            assert size.rows == self.rows(name).sum()
            assert size.groups == len(set(group[self.rows(name)]))
            if size.effective_rows and self.job.group_correlation == 1:
                assert np.isclose(size.effective_rows, effective_rows(group[self.rows(name)]))
        assert self.report.excluded == Counter(self["reason"][self.rows("excluded")])
        return self

"""One scoring: the metrics, their intervals and baselines, and its entry in the ledger."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from kinsplit.answers import Baseline, ClassScore, Estimate, Measure, Score, Tries
from kinsplit.arrays import Floats, Ints, first_equal, numbered
from kinsplit.errors import InputError, SettingsError
from kinsplit.incremental.figures import ledger_of
from kinsplit.reading import values
from kinsplit.reading.canonical import canonical
from kinsplit.report import Notice
from kinsplit.requests import Scoring
from kinsplit.scoring import intervals, ledger, predictions, truth
from kinsplit.scoring.ledger import Candidate
from kinsplit.scoring.predictions import Predictions, Wanted, as_class
from kinsplit.using import fitting, stages
from kinsplit.using.finished import Finished, absolute
from kinsplit.using.stages import Stages

_LEAST_UNITS = 40


class _Metric(NamedTuple):
    #: Each row's value, from its prediction.
    of: Callable[[pa.Array], Floats]
    #: The baseline's prediction, and how it is shown.
    constant: tuple[pa.Scalar, str | float] | None = None
    #: Whether the values are zeros and ones.
    is_share: bool = False


def score(finished: Finished, settings: Scoring) -> Score:
    with finished.reached(), stages.passing(settings.work) as own:
        return _Scorer(finished, settings, own).score()


@dataclass
class _Scorer:
    finished: Finished
    settings: Scoring
    stages: Stages

    def __post_init__(self) -> None:
        tables = truth.held_out(self.finished, self.settings)
        self.table, self.warnings = pa.concat_tables(tables.values()), list[Notice]()
        self.units: Ints = truth.units(self.finished, self.settings, self.stages, tables)
        has_weights = "weight" in self.table.column_names
        self.weights = self.table["weight"].to_numpy() if has_weights else np.ones(len(self.table))
        self.confidence = self.settings.confidence or self.finished.report.settings["confidence"]
        self.is_boolean = self.finished.label_kind == "class" and predictions.are_truths(
            self.table["label"]
        )
        groups = numbered(self.table["group"].combine_chunks())[1]
        self.cuts_groups = bool((self.units != self.units[first_equal(groups)]).any())

    def score(self) -> Score:
        settings, finished = self.settings, self.finished
        terms, models = self._terms(), self._models()
        metrics = self._metrics(models)
        name, first = next(iter(metrics.items()))
        measures = {own: self._measure(metric, models) for own, metric in metrics.items()}
        classes = self._classes(first, models[0]) if finished.label_kind == "class" else []
        candidates = [
            Candidate(url=own.url, digests=own.digests, value=self._mean(first.of(own.values)))
            for own in models
        ]
        # Nothing may fail after this, or a look at the test set would be spent unseen.
        biased, tries = ledger.record(terms, finished.url, name, candidates)
        return Score(
            **dict(measures[name]),
            **{own: measure.value for own, measure in measures.items()},
            output=finished.url,
            split=settings.split,
            metric=name,
            metrics=measures,
            confidence=self.confidence,
            rows=len(self.table),
            units=int(self.units.max()) + 1,
            classes=classes,
            biased=biased,
            ledger=tries,
            warnings=[*self._notices(biased, tries), *self.warnings],
        )

    def _terms(self) -> ledger.Terms:
        settings, finished, scoring = self.settings, self.finished, self.finished.report.scoring
        assert scoring
        url = ledger_of(finished.url, finished.report)
        url = absolute("--ledger", settings.ledger) if settings.ledger else url
        if f"{url}/".startswith(f"{finished.url}/"):
            raise SettingsError("--ledger must be outside the output, which never changes.")
        budget = scoring.test_budget if settings.split == "test" else None
        return ledger.Terms(url, f"{scoring.since}/{settings.split}", budget, settings.reuse_test)

    def _models(self) -> list[Predictions]:
        settings, are_numbers = self.settings, self.finished.label_kind == "number"
        id_column = self.finished.report.settings["id"]
        wanted = Wanted(
            settings.split,
            self.table["id"],
            id_column,
            settings.encoding,
            are_numbers,
            self.is_boolean,
        )
        named = {"--predictions": settings.predictions, "--against": settings.against}
        models = [
            predictions.read(self.stages, flag, url, wanted) for flag, url in named.items() if url
        ]
        if models[0].column != models[-1].column:
            raise InputError(
                f"--predictions has a {models[0].column} column, and --against a "
                f"{models[-1].column} column. Give both the same."
            )
        return models

    def _metrics(self, models: list[Predictions]) -> dict[str, _Metric]:
        kind = self.finished.label_kind
        if models[0].column == "score":
            is_share = all(np.isin(own.values.to_numpy(), (0, 1)).all() for own in models)
            return {"score": _Metric(lambda own: own.to_numpy(), None, is_share)}
        if kind not in ("class", "number"):
            raise InputError(
                f"{self.finished.url} has {'lists of labels' if kind else 'no label'}. Give each "
                "row's result in a column named score, in place of prediction."
            )
        return self._accuracy(models) if kind == "class" else self._errors()

    def _spelled(self, labels: pa.ChunkedArray) -> pa.Array:
        return as_class(values.as_bytes(labels.combine_chunks()), self.is_boolean)

    def _accuracy(self, models: list[Predictions]) -> dict[str, _Metric]:
        labels = self._spelled(self.table["label"])
        counted = truth.train_classes(self.stages.new("baseline"), self.finished)["label"]
        trained = self._spelled(counted)
        known = pa.concat_arrays([trained, labels]).unique()
        if not self.settings.alike_classes:
            predictions.refuse_alike_classes(known)
        compared = canonical if self.settings.alike_classes == "same" else lambda own: own
        for own in models:
            respelled = own._replace(values=compared(own.values))
            self.warnings += predictions.check_classes(respelled, compared(known))

        def is_right(own: pa.Array) -> Floats:
            return fitting.as_numbers(pc.equal(compared(labels), compared(own)).fill_null(False))

        constant = (trained[0], values.spell(counted[:1])[0]) if len(trained) else None
        return {"accuracy": _Metric(is_right, constant, True)}

    def _errors(self) -> dict[str, _Metric]:
        labels = fitting.as_numbers(self.table["label"], has_commas=True)
        if not np.abs(labels).max() <= predictions.MAX_NUMBER:
            raise InputError(
                f"A label of the set is above {predictions.MAX_NUMBER:g}, or infinite."
            )
        fitted = truth.mean_and_median(self.stages.new("baseline"), self.finished)
        mean, median = [(pa.scalar(own), own) for own in fitted] if fitted else (None, None)
        return {
            "squared_error": _Metric(lambda own: (own.to_numpy() - labels) ** 2, mean),
            "absolute_error": _Metric(lambda own: np.abs(own.to_numpy() - labels), median),
        }

    def _mean(self, x: Floats) -> float:
        return float(np.average(x, weights=self.weights))

    def _estimates(self, x: Floats, strata: Ints, is_share: bool) -> list[Estimate]:
        terms = (self.weights, self.units, strata, self.confidence)
        return intervals.estimates(x, *terms, is_share=is_share)

    def _measure(self, metric: _Metric, models: list[Predictions]) -> Measure:
        x, *others = (metric.of(own.values) for own in models)
        [whole] = self._estimates(x, np.zeros(len(x), np.int64), metric.is_share)
        baseline = against = None
        if metric.constant:
            constant, shown = metric.constant
            baseline = Baseline(
                prediction=shown, value=self._mean(metric.of(pa.repeat(constant, len(x))))
            )
        for other in others:
            terms = (self.weights, self.units, self.confidence)
            against = intervals.difference(x, other, *terms, is_share=metric.is_share)
        return Measure(**dict(whole), baseline=baseline, against=against)

    def _classes(self, metric: _Metric, model: Predictions) -> list[ClassScore]:
        names, index = numbered(self.table["label"].combine_chunks())
        found = self._estimates(metric.of(model.values), index.astype(np.int64), metric.is_share)
        rows = np.bincount(index).tolist()
        spelled = values.spell(pa.chunked_array([names]))
        order = pc.sort_indices(names).to_pylist()
        return [ClassScore(**dict(found[n]), label=spelled[n], rows=rows[n]) for n in order]

    def _notices(self, biased: bool, tries: Tries) -> Iterator[Notice]:
        if biased:
            yield Notice(
                code="biased",
                message="This score is biased: the test set had been used up, and what it showed "
                "may have shaped this model.",
                remedy="Report it as such, or score on new data.",
            )
        if tries.candidates > 1 and not biased:
            yield Notice(
                code="many_candidates",
                message=f"{tries.candidates:,} candidates have been tried on this set, "
                "so the best of their scores is optimistic.",
                remedy="Report all of them."
                if tries.budget
                else "Report the chosen one's test score.",
            )
        if self.cuts_groups:
            yield Notice(
                code="finer_units",
                message="--cluster-by parts rows of one group, so the interval may be too narrow.",
                remedy="Name a column that is coarser than the groups, or leave it out.",
            )
        if (units := int(self.units.max()) + 1) < _LEAST_UNITS:
            yield Notice(
                code="few_units",
                message=f"With so few independent units ({units}), the interval is rough.",
                remedy="Hold out more groups.",
            )

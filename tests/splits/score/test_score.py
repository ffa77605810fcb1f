"""`score`, against scikit-learn and plain sums."""

import json

import numpy as np
import pytest
from sklearn import metrics

import kinsplit
from kinsplit import InputError, SettingsError
from tests import corpora
from tests.cli import commands


def robust_error(x, weights, units):
    mean, names = np.average(x, weights=weights), set(units)
    sums = [np.sum((weights * (x - mean))[units == name]) for name in names]
    return np.sqrt(len(names) / (len(names) - 1) * np.sum(np.square(sums))) / weights.sum()


@pytest.mark.parametrize("minimum", [None, 60])
def test_accuracy_by_class_and_by_weight(split, corpus, table, guesses, minimum):
    made = split(corpus, corpora.TINY, group_by="video", label="label", min_per_class=minimum)
    rows, (one, other) = made.rows("validation"), (guesses(1), guesses(2))
    weights = made["weight"][rows] if minimum else np.ones(rows.sum())
    assert (np.ptp(weights) > 0.1) == bool(minimum)
    label, video = corpus.column("label")[rows], corpus.column("video")[rows]
    scored = kinsplit.score(made.output, table(prediction=one), against=table(prediction=other))
    right, other_right = one[rows] == label, other[rows] == label
    assert scored.accuracy == pytest.approx(
        metrics.accuracy_score(label, one[rows], sample_weight=weights)
    )
    assert scored.standard_error == pytest.approx(robust_error(right, weights, video))
    variance = scored.accuracy * (1 - scored.accuracy)
    assert scored.binomial_standard_error == pytest.approx(np.sqrt(variance / rows.sum()))
    assert scored.effective_rows == pytest.approx(variance / scored.standard_error**2)
    assert scored.interval[0] < scored.accuracy < scored.interval[1]
    assert [c.value for c in scored.classes] == pytest.approx(
        metrics.recall_score(label, one[rows], average=None)
    )
    assert scored.baseline.prediction == "dog"
    assert scored.baseline.value == pytest.approx(np.average(label == "dog", weights=weights))
    difference = right * 1.0 - other_right
    assert scored.against.difference == pytest.approx(np.average(difference, weights=weights))
    assert scored.against.standard_error == pytest.approx(robust_error(difference, weights, video))

    scored = kinsplit.score(
        made.output, table(score=right * 1.0, id=np.flatnonzero(rows)), cluster_by="site"
    )
    site = corpus.column("site")[rows]
    units = np.where(np.isnan(site), -1 - video, site)
    assert (scored.metric, scored.units, scored.baseline) == ("score", len(set(units)), None)
    assert scored.standard_error == pytest.approx(robust_error(right, weights, units))


def test_units_that_are_finer_than_the_groups(split, corpus, table):
    derive = "part=if(id % 5 = 2, video, null)"
    output, ones = (
        split(corpus, group_by="video", label="age", derive=derive).output,
        table(score=np.ones(1500)),
    )
    scored = kinsplit.score(output, ones, cluster_by="part")
    assert (scored.units, scored.warnings) == (60, [])
    assert scored.interval[0] < scored.interval[1] == 1
    assert kinsplit.score(output, ones, cluster_by="id").warnings[0].code == "finer_units"


def test_errors_of_a_number(split, corpus, table):
    made, age = split(corpus, corpora.TINY, group_by="video", label="age"), corpus.column("age")
    guess, test, train = age + np.sin(age), made.rows("test"), age[made.rows("train")]
    scored = kinsplit.score(made.output, table(prediction=guess), split="test")
    assert scored.squared_error == pytest.approx(metrics.mean_squared_error(age[test], guess[test]))
    assert scored.absolute_error == pytest.approx(
        metrics.mean_absolute_error(age[test], guess[test])
    )
    squared, absolute = (measure.baseline for measure in scored.metrics.values())
    assert (squared.prediction, absolute.prediction) == pytest.approx(
        (train.mean(), np.median(train))
    )
    assert absolute.value == pytest.approx(np.abs(age[test] - np.median(train)).mean())


@pytest.mark.parametrize(
    ("labels", "typed", "first"),
    [
        ((10, 9), ("10.0", " 9"), "9"),
        ((True, False), ("TRUE", "0"), "false"),
        ((1, 0), ("True", "FALSE"), "0"),
    ],
)
def test_typed_predictions_and_a_tie_in_train(split, tmp_path, labels, typed, first):
    corpus = corpora.write(tmp_path, label=[*labels] * 6 + [labels[0]] * 9)
    made = split(corpus, label="label", test_where="id >= 10", validation_size=0)
    lines = [f"{n} ;{typed[n % 2]}" for n in range(21)]
    (tmp_path / "p.csv").write_text("\r\n".join(["\ufeffID;Prediction", *lines]))
    scored = kinsplit.score(made.output, tmp_path / "p.csv", split="test")
    assert (scored.accuracy, scored.baseline.prediction) == (7 / 11, first)


def test_faulty_predictions_are_refused_and_cost_nothing(split, corpus, table, guesses):
    made, right = split(corpus, group_by="video", label="label"), guesses(0)
    test = np.flatnonzero(made.rows("test"))
    faults = {
        f"lacks 1 of the 300 test ids, such as '{test[0]}'": {
            "id": test[1:],
            "prediction": right[test[1:]],
        },
        f"'{test[0]}' is in both .*row 0, and .*row 300": {
            "id": [*test, test[0]],
            "prediction": right[:301],
        },
        "the prediction is empty": {"prediction": [None] * 1500},
        "the score is empty, not finite": {"score": np.full(1500, np.inf)},
        "'cat' is not a number. Write every value as a plain": {"score": ["cat"] * 1500},
        "300 of the predictions .* such as '1'.*'dog'": {"prediction": np.ones(1500, int)},
        "not a known class, such as 'Cat'": {"prediction": np.where(right == "cat", "Cat", right)},
        "not a known class, such as '0.93'": {
            "prediction": np.where(right == "cat", "0.93", right)
        },
        "too large": {"score": np.full(1500, 1e200)},
        "no column 'prediction'": {"guess": right},
    }
    for message, columns in faults.items():
        with pytest.raises(InputError, match=message):
            kinsplit.score(made.output, table(**columns), split="test")
    with pytest.raises(SettingsError, match="without a vault"):
        kinsplit.score(made.output, table(prediction=right), vault="v")
    right[test[0]] = "owl"
    scored = kinsplit.score(made.output, table(prediction=right), split="test")
    assert (scored.biased, [warning.code for warning in scored.warnings]) == (
        False,
        ["unknown_classes"],
    )


@pytest.mark.slow
def test_the_commands(split, corpus, table, guesses):
    flags = ["score", split(corpus, group_by="video", label="label").output, "--split", "test"]
    first, second = (("--predictions", table(prediction=guesses(seed))) for seed in (0, 1))
    fields = {"accuracy", "standard_error", "binomial_standard_error", "interval", "effective_rows"}
    assert fields <= json.loads(commands.kinsplit(*flags, *first, "--json").stdout).keys()
    assert commands.kinsplit(*flags, *second).returncode == 2
    text = commands.kinsplit(*flags, *second, "--reuse-test", "--against", first[1]).stdout
    assert all(word in text for word in ("BIASED", "Baseline", "Against", "binomial"))
    assert json.loads(commands.kinsplit("size", "--json").stdout)["effective_rows"] == 3458


def test_classes_that_differ_only_in_spelling_need_a_choice(split, table, tmp_path):
    truth = np.array(["cat", "dog"])[np.arange(300) % 2]
    label = np.where(np.arange(300) % 3, truth, np.char.title(truth))
    made = split(corpora.write(tmp_path, label=label), label="label")
    with pytest.raises(SettingsError, match="--alike-classes same or"):
        kinsplit.score(made.output, table(prediction=truth))
    for choice, accuracy in (("same", 1), ("different", 2 / 3)):
        found = kinsplit.score(made.output, table(prediction=truth), alike_classes=choice)
        assert found.accuracy == pytest.approx(accuracy)

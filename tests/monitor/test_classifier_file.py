import json
import math
import subprocess
import sys
from importlib import resources
from pathlib import Path

import pytest
from made_up_runs import transcript
from structlog.testing import capture_logs

from guardrail import InputError
from guardrail.monitor.classifier import SHIPPED, Classifier, conformal, load_classifier, runs_needed
from guardrail.monitor.monitor import Monitor
from guardrail.trajectory.split import to_steps

SAMPLE = Path(__file__).parents[1] / "formats" / "1" / "classifier.json"


def test_format_1_opens_and_scores_as_it_always_did():
    classifier = load_classifier(SAMPLE)
    reading = Monitor(classifier).observe(to_steps(transcript("Maybe so."))[0])
    odds = -1 + 0.5 * math.log(2) + 2 / math.sqrt(3 + 30)
    assert reading.risk == pytest.approx(1 / (1 + math.exp(-odds)))
    assert reading.reasons == ("1 of 1 step used words of doubt",)
    assert (classifier.threshold(0.1), classifier.threshold(0.2)) == (0.9, 0.8)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows_is_the_same_classifier(tmp_path, encoding):
    (tmp_path / "c.json").write_text(SAMPLE.read_text(), encoding, newline="\r\n")
    assert load_classifier(tmp_path / "c.json") == load_classifier(SAMPLE)


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ('"format": 1', '"format": 2', "format 2 needs a newer"),
        ('"format": 1', '"version": 1', "states no format"),
        ('"hedging": 0.5', '"hedgin": 0.5', "did you mean 'hedging'"),
        ('"bias": -1.0', '"bias": NaN', "bias"),
        ('"bias": -1.0', '"bias": "low"', "bias"),
        ('"bias"', '"bais"', "bais"),
        ("0.9]", "9]", "peaks"),
        ('"name"', "name", r"c.json:3: not a classifier"),
        ('"sample"', "[" * 10**5, "not a classifier"),
    ],
    ids=lambda value: value[:20],
)
def test_a_broken_file_is_refused_with_its_cause(tmp_path, old, new, cause):
    (tmp_path / "c.json").write_text(SAMPLE.read_text().replace(old, new))
    with pytest.raises(InputError, match=cause):
        load_classifier(tmp_path / "c.json")


def test_a_misspelt_name_gets_the_nearest_one():
    with pytest.raises(InputError, match="did you mean 'default'"):
        load_classifier("defalt")


@pytest.mark.parametrize("name", SHIPPED)
def test_a_shipped_classifier_is_small_and_has_a_card_and_round_trips(name, tmp_path):
    folder = resources.files("guardrail.classifiers")
    content = (folder / f"{name}.json").read_bytes()
    assert len(content) < 2_000_000
    assert f"--out classifiers/{name}.json" in (folder / f"{name}.md").read_text()
    load_classifier(name).save(tmp_path / "copy.json")
    assert json.loads((tmp_path / "copy.json").read_bytes()) == json.loads(content)


def test_the_shipped_vocabulary_names_no_repository_or_path():
    words = {word for term in load_classifier("default").model.words for word in term.split()}
    assert all(map(str.isalpha, words))
    assert not words & {"django", "sympy", "sphinx", "astropy", "matplotlib", "xarray", "pylint", "sklearn"}


@pytest.mark.parametrize(("rate", "needed"), [(0.1, 9), (0.05, 19), (0.01, 99), (0.3, 3), (0.9, 1)])
def test_the_runs_needed_are_just_enough(rate, needed):
    assert runs_needed(rate) == needed
    assert (conformal([0.5] * needed, rate), conformal([0.5] * (needed - 1), rate)) == (0.5, 1)


@pytest.mark.parametrize("count", [10, 19, 30, 57, 100])
def test_a_run_held_out_in_turn_alarms_as_often_as_asked_and_no_more(count):
    peaks = [number / count for number in range(count)]
    alarms = sum(peak > conformal([p for p in peaks if p != peak], 0.1) for peak in peaks)
    assert alarms == count // 10


def test_a_rate_that_too_few_runs_cannot_promise_is_warned_of_once():
    classifier = Classifier("thin", max, peaks=(0.1, 0.2))
    with capture_logs() as logs:
        assert [classifier.threshold(0.01) for _ in range(2)] == [1, 1]
    assert ["needs 99" in entry["event"] for entry in logs] == [True]


def test_that_warning_stays_off_the_agents_standard_output():
    program = "import guardrail.monitor.classifier as c; c.Classifier('thin', max, (0.1,)).threshold(0.01)"
    ran = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True)
    assert ran.stdout == "" and "the alarm is off" in ran.stderr


def test_a_model_is_known_with_or_without_its_provider():
    classifier = load_classifier(SAMPLE)
    assert list(map(classifier.knows, ["m1", "openai:m1", "vendor/M1", None, "m2"])) == [True] * 4 + [False]

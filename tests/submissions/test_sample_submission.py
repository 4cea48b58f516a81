"""Submissions that follow a sample submission, and uploads that keep their keys as written."""

import gzip
import zipfile

import numpy as np
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import RIDGE_OPTIONS
from tasks import STATES, write_press_project, write_pump_project

from vent import api
from vent.cli.output import validate_submission_path
from vent.pipeline.prediction.sample_file import SampleFile, SampleSubmissionError, find_sample_path
from vent.pipeline.prediction.sample_submission import match_sample
from vent.pipeline.prediction.submission import build_submission
from vent.pipeline.tasks.post_processor import PostProcessor
from vent.pipeline.tasks.registry import find_task
from vent.runtime.errors import OutputPathError
from vent.submissions.errors import ExtraRowsError, MissingRowsError
from vent.submissions.predictions import write_submission
from vent.submissions.upload import build_upload
from vent.tables.errors import InvalidValueError, MissingColumnsError
from vent.tables.sequence_reader import read_sequences

TASK = {"sequence": "well", "order": "depth", "inputs": ["x"], "targets": ["y"]}
TEST_CSV = """\
well,depth,day,x
w_b,500.0010,2031-01-02 08:00,4
w_b,500.0020,2031-01-03 08:00,5
w_a,500.0010,2031-01-04 08:00,1
w_a,500.0020,2031-01-05 08:00,2
w_a,500.0030,2031-01-06 08:00,3
"""


def write_tables(directory, sample_text, test_text=TEST_CSV):
    (directory / "test.csv").write_text(test_text)
    if sample_text is not None:
        (directory / "sample_submission.csv").write_bytes(sample_text.encode())
    return directory / "test.csv"


def follow_sample(directory, sample_text, test_text=TEST_CSV, **task_keys):
    """Return the text of the submission of a model that predicts `x`."""
    test_path = write_tables(directory, sample_text, test_text)
    task = find_task(TASK | task_keys)
    test = read_sequences(task, test_path, "ignored")
    layout = match_sample(find_sample_path(test_path), task, test_path, test)
    predictions = np.tile(test["x"][test.scored, None], len(task.outputs))
    submission = layout.arrange_submission(build_submission(test, predictions, PostProcessor()))
    with (directory / "out.csv").open("wb") as file:
        layout.sample.write_table(submission, file)
    return (directory / "out.csv").read_bytes().decode()


def upload_text(directory, submission_text, sample_text=None, **task_keys):
    """Return the text that `vent submit` would upload."""
    test_path = write_tables(directory, sample_text)
    (directory / "mine.csv").write_text(submission_text)
    task = find_task(TASK | task_keys)
    upload = build_upload(directory / "mine.csv", task, test_path, find_sample_path(test_path))
    upload.write_csv(directory / "out.csv")
    return (directory / "out.csv").read_text()


# Each text is the expected submission. The sample is that text with 0 for each <prediction>.
@pytest.mark.parametrize(
    ("text", "task_keys"),
    [
        ("well,depth,y\nw_a,500.0030,<3.0>\nw_b,500.0010,<4.0>\n", {}),
        ("Predicted,Depth,WELL\n<5.0>,500.002,w_b\n<1.0>,5.00001e2,w_a\n", {}),
        ("day,y\n2031-01-06T08:00:00,<3.0>\n2031-01-02T08:00:00,<4.0>\n", {}),
        ("id,y\nw_a_500.0020,<2.0>\nw_b_500.0020,<5.0>\n", {}),
        ("id,y\n500.002-w_a,<2.0>\n", {}),
        ("id,z\nw_a_1,<2.0>\nw_a_2,<3.0>\nw_b_1,<5.0>\n", {"scored": "depth > 500.0015"}),
        ("id,y\nw_a_1,<1.0>\nw_a_2,<2.0>\nw_b_1,<4.0>\n", {"scored": "x in (1, 2, 4)"}),
        ("id,y\n5,<3.0>\n1,<4.0>\n2,<5.0>\n3,<1.0>\n4,<2.0>\n", {}),
        ("y\n<4.0>\n<5.0>\n<1.0>\n<2.0>\n<3.0>\n", {}),
        ("well,y\nw_a,<3.0>\nw_b,<5.0>\n", {"scored": "x in (3, 5)"}),
        ("x,v,y\n02,<2.0>,<2.0>\n1,<0.0>,<0.0>\n", {"auxiliary": ["u", "v"], "scored": "x > 1"}),
        ('\ufeff"well";"depth";"y"\r\n"w_a";500.0020;<2.0>\r\n"w_b";500.0020;<5.0>\r\n', {}),
        ("well, depth, y\nw_a , 500.0020,<2.0>\n", {}),
    ],
)
def test_submission_is_the_sample_with_predictions(text, task_keys, tmp_path):
    sample_text = pl.Series([text]).str.replace_all("<.*?>", "0").item()
    expected = text.replace("<", "").replace(">", "")
    assert follow_sample(tmp_path, sample_text, **task_keys) == expected


@pytest.mark.parametrize(
    "template", ["well;depth;y\nw_a;500.0030;{}\n", 'well,depth,y\nw_a,500.0030,"{}"\n']
)
def test_predictions_have_the_decimal_comma_of_the_sample(template, tmp_path):
    sample_text, expected = template.format("0,0"), template.format("3,0")
    assert follow_sample(tmp_path, sample_text) == expected
    assert upload_text(tmp_path, expected, sample_text) == expected


@pytest.mark.parametrize(
    ("sample_text", "task_keys", "column", "row"),
    [
        ("well,depth,y\nw_a,500.001,0\n\nw_b,500.003,0\n", {}, "well", 4),
        ("well,depth,y\nw_a,500.001,0\nw_a,500.001,0\n", {}, "well", 3),
        ("id,y\nw_a_500.001,0\nw_c_500.001,0\n", {}, "id", 3),
        ("id,y\n0,0\n1,0\n2,0\n", {}, "id", 2),  # An index must yield every scored row.
        ("well,y\nw_a,0\nw_b,0\n", {}, None, None),
        ("id,low,high\nw_a_500.001,0,0\n", {}, "low", None),
        ("well,depth,y,z\nw_a,500.001,0,0\nw_b,500.001,0,0\n", {}, "z", None),
        ("well,depth\nw_a,500.001\n", {}, None, None),
        ("well,depth,y,y\nw_a,500.001,0,0\n", {}, None, None),
        ("well,depth,y\n", {}, None, None),
        ("well,depth,y\nw_a,500.001,0\nw_a,500.002,0,0\n", {}, None, None),
    ],
)
def test_sample_that_does_not_match_is_rejected(sample_text, task_keys, column, row, tmp_path):
    with pytest.raises(SampleSubmissionError) as exc_info:
        follow_sample(tmp_path, sample_text, **task_keys)
    assert (exc_info.value.column, exc_info.value.row) == (column, row)


def test_key_names_a_recording_without_the_suffix_of_its_file(tmp_path):
    test_text = "well,depth,x\n0a.csv,0,1\n0a.csv,1,2\n0b.csv,0,3\n"
    text = follow_sample(tmp_path, "id,y\n0b_0,0\n0a_1,0\n", test_text)
    assert text == "id,y\n0b_0,3.0\n0a_1,2.0\n"


def test_ambiguous_composite_key_is_rejected_until_id_lists_its_columns(tmp_path):
    test_text = "well,depth,x\n1,1,11\n1,2,12\n2,1,21\n2,2,22\n"
    sample_text = "id,y\n1_1,0\n1_2,0\n2_1,0\n2_2,0\n"
    with pytest.raises(SampleSubmissionError, match="in several ways"):
        follow_sample(tmp_path, sample_text, test_text)
    text = follow_sample(tmp_path, sample_text, test_text, id=["depth", "well"])
    assert text == "id,y\n1_1,11.0\n1_2,21.0\n2_1,12.0\n2_2,22.0\n"


@settings(max_examples=20)
@given(
    keys=st.lists(st.text('a=-0.,"é', min_size=1, max_size=4), min_size=1, max_size=6, unique=True),
    data=st.data(),
)
def test_any_subset_of_keys_in_any_order_is_kept(keys, data, tmp_path_factory):
    test = pl.DataFrame({"key": keys, "x": np.arange(len(keys), dtype=float)})
    indices = data.draw(st.lists(st.sampled_from(range(len(keys))), min_size=1, unique=True))
    expected = test[indices].rename({"x": "y"})
    text = follow_sample(
        tmp_path_factory.mktemp("sample"),
        expected.with_columns(y=0).write_csv(),
        test.write_csv(),
        id="key",
        sequence=None,
        order=None,
    )
    assert text == expected.write_csv()


def test_sample_is_found_compressed_or_in_the_archive_and_only_for_the_test_table(tmp_path):
    (tmp_path / "sampleSubmission.csv.gz").write_bytes(gzip.compress(b"id,y\n07,0\n"))
    with zipfile.ZipFile(tmp_path / "contest.zip", "w") as archive:
        archive.writestr("sample_submission.csv", "id,y\n07,0\n")
    for test_path in (tmp_path / "test.parquet", tmp_path / "contest.zip/test.csv"):
        assert SampleFile.open(find_sample_path(test_path), None).cells.rows() == [("07", "0")]
    assert find_sample_path(tmp_path / "new.csv") is None


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_submission_and_upload_have_the_encoding_of_the_sample(encoding, tmp_path):
    test_path, sample_path = tmp_path / "test.csv", tmp_path / "sample_submission.csv"
    test_path.write_text("well,depth,x\nSüd,1,4\nNörd,1,5\n", encoding)
    sample_path.write_text("well,depth,°C\nNörd,1,0\nSüd,1,0\n", encoding)
    task = find_task(TASK | {"targets": ["°C"], "encoding": encoding})
    path = tmp_path / "out.csv"
    submission = pl.DataFrame({"well": ["Nörd", "Süd"], "depth": 1, "°C": [5, 4]})
    write_submission(submission, path, sample_path, task)
    validate_submission_path(path, task, tmp_path / "data", tmp_path / "work", sample_path)
    build_upload(path, task, test_path, sample_path).write_csv(tmp_path / "upload.csv")
    expected = "well,depth,°C\nNörd,1,5\nSüd,1,4\n".encode(encoding)
    assert path.read_bytes() == (tmp_path / "upload.csv").read_bytes() == expected


def test_commands_follow_the_sample(project, monkeypatch):
    write_press_project(project)
    project.run("cv", "--name=a", *RIDGE_OPTIONS)
    project.run("ensemble")
    score_command = ["score", "--file=submission.csv", "--answers=data/answers.csv"]
    expected_score = project.run_json(*score_command)["rmse"]
    plain = project.read_table("submission.csv")
    test = project.read_table("data/test.csv")
    sample = test.filter(pl.col("tick") < 10).reverse().select(ID="key", torque=0, force=0)
    project.write_table("data/sample_submission.csv", sample)
    expected = sample.select("ID").join(plain, left_on="ID", right_on="key", maintain_order="left")
    expected = expected.select(sample.columns)

    assert "as in data/sample_submission.csv." in project.run("ensemble").stdout
    assert project.read_table("submission.csv").equals(expected)
    assert project.run_json(*score_command)["rmse"] == expected_score
    project.run("import", "copy", "--test=submission.csv")
    project.run("ensemble", "copy", "--out=copy.csv")
    np.testing.assert_allclose(project.read_table("copy.csv")["force"], expected["force"], 1e-6)
    project.run("predict", "a", "data/test.csv", "--out=submission.csv", "--flags")
    predicted = project.read_table("submission.csv").drop("out_of_range")
    assert predicted["ID"].equals(expected["ID"])
    np.testing.assert_allclose(predicted.drop("ID"), expected.drop("ID"), rtol=1e-4)
    error = project.run_expecting_error("ensemble", "--out=data/sample_submission.csv")
    assert type(error) is OutputPathError

    monkeypatch.chdir(project.directory)
    assert api.ensemble(test=test, runs="a").submission.columns == sample.columns
    assert api.ensemble(test=test.head(12), runs="a").submission.columns == plain.columns
    project.write_table("data/test.csv", test.head(12))
    assert type(project.run_expecting_error("ensemble", "a")) is SampleSubmissionError


def test_sample_may_have_a_probability_column_for_each_class(project):
    write_pump_project(project)
    project.run("cv", "--name=a", *RIDGE_OPTIONS)
    project.run("predict", "a", "data/test.csv", "--out=plain.csv", "--probabilities")
    plain = project.read_table("plain.csv").reverse()
    keys = plain.select(pl.exclude("^state.*$"))
    for template in ("{}", "prob_{}"):
        names = {template.format(state): f"state={state}" for state in reversed(STATES)}
        sample = keys.with_columns(**dict.fromkeys(names, 0))
        project.write_table("data/sample_submission.csv", sample)
        output = project.run("predict", "a", "data/test.csv", "--out=-").stdout
        expected = keys.with_columns(**{name: plain[column] for name, column in names.items()})
        assert output == expected.write_csv()


def test_upload_has_the_keys_and_the_order_of_the_sample(tmp_path):
    sample_text = "well,depth,z\nw_b,500.0010,0\nw_a,500.0010,0\n"
    submission_text = "z;depth;well;note\n2;500.001;w_a;x\n1.50;500.001;w_b;x\n"
    text = upload_text(tmp_path, submission_text, sample_text)
    assert text == "well,depth,z\nw_b,500.0010,1.50\nw_a,500.0010,2\n"


@pytest.mark.parametrize(
    ("submission_text", "error_type"),
    [
        ("id,y\na,1\n", MissingRowsError),
        ("id,y\na,1\nb,1\nb,1\n", ExtraRowsError),
        ("id,y\na,1\nb,\n", InvalidValueError),
        ("key,y\na,1\nb,1\n", MissingColumnsError),
    ],
)
def test_upload_that_differs_from_the_sample_is_rejected(submission_text, error_type, tmp_path):
    with pytest.raises(error_type):
        upload_text(tmp_path, submission_text, "id,y\na,0\nb,0\n")


def test_upload_without_a_sample_has_its_own_keys_and_no_auxiliary_column(tmp_path):
    task_keys = {"auxiliary": ["u"], "scored": "x in (1, 4)"}
    submission_text = "well,depth,y,u\nw_b,500.0010,1,7\nw_a,500.0010,2,7\n"
    text = upload_text(tmp_path, submission_text, **task_keys)
    assert text == "well,depth,y\nw_b,500.0010,1\nw_a,500.0010,2\n"
    for rejected_text in (submission_text + "w_a,500.002,3,7\n", "well,depth,y\nw_a,500.001,2\n"):
        with pytest.raises(MissingRowsError):
            upload_text(tmp_path, rejected_text, **task_keys)

    submission_text = "day,y\n2031-01-02 08:00,1\n2031-01-04 08:00,2\n"
    text = upload_text(tmp_path, submission_text, sequence=None, order="day", **task_keys)
    assert text == submission_text

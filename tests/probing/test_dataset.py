from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from probing import ActivationDataset, Refusal
from tests import synthetic


@pytest.fixture
def dataset():
    return synthetic.noise(0, count=10, width=6, sites=3)


@pytest.fixture
def path(dataset, tmp_path):
    dataset.write_parquet(tmp_path / "activations.parquet")
    return tmp_path / "activations.parquet"


def test_parquet_keeps_everything_with_a_row_group_for_each_site(dataset, path):
    opened = ActivationDataset.read_parquet(path)
    assert (opened.rows, opened.environment, opened.labels) == (dataset.rows, dataset.environment, ["y"])
    assert pq.ParquetFile(path).num_row_groups == 3
    rows = opened.rows_at(opened.sites[1])[::-2]
    np.testing.assert_array_equal(opened.vectors(rows), dataset.vectors(rows))


def test_datasets_loads_the_parquet(dataset, path, tmp_path):
    import datasets

    loaded = datasets.Dataset.from_parquet(str(path), cache_dir=str(tmp_path / "cache"))
    assert loaded[12]["activation"] == dataset.vectors(np.array([12]))[0].tolist()


def test_a_file_shuffled_and_saved_by_pandas_reads_the_same(path):
    frame = pq.read_table(path).to_pandas().sample(frac=1, random_state=0)
    frame.to_parquet(path, row_group_size=7)
    opened = ActivationDataset.read_parquet(path)
    rows = opened.rows_at(opened.sites[2])
    np.testing.assert_array_equal(opened.vectors(rows), np.stack(frame[frame.layer == 2].activation))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda table: table.drop_columns("turn"), "lacks the columns turn"),
        (lambda table: table.drop_columns("activation"), "no `activation`"),
        (lambda table: table.slice(0, 0), "no rows"),
        (lambda table: table.set_column(7, "activation", pa.array([[1.0] * 6] * 29 + [[1.0]])), r"widths \[1, 6\]"),
        (lambda table: table.set_column(1, "instance_id", pa.nulls(30)), "empty in 30 of 30"),
        (lambda table: table.replace_schema_metadata({"rollprobe": '{"format_version": 9}'}), "format 9"),
    ],
)
def test_a_bad_table_is_refused(path, change, message):
    pq.write_table(change(pq.read_table(path)), path)
    with pytest.raises(Refusal, match=message):
        ActivationDataset.read_parquet(path).vectors(np.arange(20, 30))


def test_a_cut_file_is_refused(path):
    path.write_bytes(path.read_bytes()[:500])
    with pytest.raises(Refusal, match="cannot be read as parquet"):
        ActivationDataset.read_parquet(path)


def test_merging_keeps_traces_apart_and_instances_together(dataset):
    other = synthetic.noise(1, count=10, width=6, sites=3)
    merged, site = ActivationDataset.merge([dataset, other]), dataset.sites[1]
    assert (len(merged.rows["trace_id"].unique()), len(merged.rows["instance_id"].unique())) == (20, 10)
    expected = np.vstack([part.vectors(part.rows_at(site)) for part in (dataset, other)])
    np.testing.assert_array_equal(merged.vectors(merged.rows_at(site)), expected)


def test_merging_refuses_other_models_and_widths(dataset):
    with pytest.raises(Refusal, match="model was 'synthetic', now 'other'"):
        ActivationDataset.merge([dataset, replace(dataset, environment={"model": "other"})])
    with pytest.raises(Refusal, match="widths 6 and 7"):
        ActivationDataset.merge([dataset, synthetic.noise(0, 10, 7, 3)])

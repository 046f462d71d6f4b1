"""`SplitRule`, and the migration of the text that earlier formats stored for it."""

import json
from pathlib import Path

import pytest

from mtlcc_keras.datasets.metadata import DatasetMetadata, SplitRule
from mtlcc_keras.runs.info import RunInfo

STORED_DIRECTORY = Path(__file__).parents[1] / "stored"
STORED_RECORDS = [
    (DatasetMetadata, "version1/dataset/metadata.json"),
    (RunInfo, "version1/finished/run.json"),
    (RunInfo, "version2/search/running/trial-2-16a5d012/run.json"),
]
SHARES = (67, 17, 17)
LEGACY_RULES = {
    "67:17:17 in 3840 m blocks of EPSG:32632": SplitRule(
        shares=SHARES, unit="blocks", block_size=3840, crs="EPSG:32632"
    ),
    "80:20:0 in 200 m blocks": SplitRule(shares=(80, 20, 0), unit="blocks", block_size=200),
    "67:17:17 in 1e+06 m blocks": SplitRule(shares=SHARES, unit="blocks", block_size=1e6),
    "67:17:17 in groups": SplitRule(shares=SHARES, unit="groups"),
    "67:17:17 in ids": SplitRule(shares=SHARES, unit="ids"),
    "67:17:17 in 3840 m blocks of EPSG:32632; 67:17:17 in ids": None,
    "as its source gave it": None,
}


@pytest.mark.parametrize(("record_class", "relative_path"), STORED_RECORDS)
def test_legacy_split_rule_text_is_migrated_and_other_fields_are_unchanged(record_class, relative_path, tmp_path):
    stored_path, path = STORED_DIRECTORY / relative_path, tmp_path / "record.json"
    original = record_class.read(stored_path)
    for text, expected in LEGACY_RULES.items():
        path.write_text(json.dumps(json.loads(stored_path.read_text()) | {"split_rule": text}))
        migrated = record_class.read(path)
        assert migrated == original.model_copy(update={"split_rule": expected})
        migrated.write(path)
        assert record_class.read(path) == migrated


def test_split_rule_is_formatted_with_percentages():
    rule = SplitRule(shares=(4, 1, 1), unit="blocks", block_size=3840.2, crs="EPSG:32632")
    assert str(rule) == "67:17:17 in 3840 m blocks of EPSG:32632"
    assert str(SplitRule(shares=(4, 1, 0), unit="ids")) == "80:20:0 in ids"

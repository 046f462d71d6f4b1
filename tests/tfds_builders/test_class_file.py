import numpy as np
import pytest

from mtlcc_keras.core.classes import UNLABELED, read_classes_txt
from mtlcc_keras.core.errors import InputError
from mtlcc_keras.core.labels import normalize_labels
from tfds_builders.class_file import assign_classes


@pytest.fixture
def assign_with_file(tmp_path):
    def write_and_assign(labels, text, **options):
        (tmp_path / "classes.csv").write_text(text, encoding="utf-8", newline="")
        classes, class_indices = assign_classes(labels, tmp_path / "classes.csv", **options)
        return [(crop_class.id, crop_class.name) for crop_class in classes], class_indices

    return write_and_assign


def test_labels_are_all_integers_or_all_text():
    assert normalize_labels([3.0, "3", " 03 ", np.int16(0), "", None, np.nan, "NA"]) == [3, 3, 3, 0, *[None] * 4]
    assert normalize_labels(["1e+05", "1.110E+03"]) == [100000, 1110]
    assert normalize_labels([3.0, "oat \0", "1.10", "none"]) == ["3", "oat", "1.10", "none"]


def test_without_a_file_classes_are_sorted_by_id():
    classes, class_indices = assign_classes([10, 9, 0, 10], names={9: "oat"})
    assert [(crop_class.id, crop_class.name) for crop_class in classes] == [(0, "0"), (9, "oat"), (10, "10")]
    assert class_indices == {0: 0, 9: 1, 10: 2}


@pytest.mark.parametrize(
    "text",
    [
        "id,name\n1,wheat\n2,maize\n5,absent\n",
        '\ufeffMy crops\r\n\r\nName ;ID;Colour\r\n"wheat"; 1.0;red\r\n;;\r\n  \r\nmaize;2;\r\n',
        "code\tname\r1\twheat\r2\tmaize",
    ],
)
def test_class_names_are_read_from_any_csv_dialect(assign_with_file, text):
    assert assign_with_file([1, 2, 3], text, names={1: "other", 3: "oat"})[0] == [
        (1, "wheat"),
        (2, "maize"),
        (3, "oat"),
    ]


def test_merging_and_ignoring(assign_with_file):
    text = "id,name,merge_into,ignore\n1,wheat,,\n2,wheat,,no\n3,spelt,2,\n4,road,,yes\n5,,4,\n6,Ignore,,\n7,oat,,\n"
    classes, class_indices = assign_with_file(range(1, 8), text)
    assert classes == [(1, "wheat"), (7, "oat")]
    assert class_indices == {1: 0, 2: 0, 3: 0, 4: UNLABELED, 5: UNLABELED, 6: UNLABELED, 7: 1}
    assert assign_with_file([3], text)[0] == [(1, "wheat")], "the id must not depend on the labels that occur"


def test_merged_text_labels_take_their_shared_name(assign_with_file):
    classes, class_indices = assign_with_file(["BTH", "btp", "MIS"], "id,name\nBTH,wheat\nBTP,wheat\nMIS,maize\n")
    assert classes == [("MIS", "maize"), ("wheat", "wheat")]
    assert class_indices == {"MIS": 0, "BTH": 1, "btp": 1}


def test_ids_stay_text_in_a_season_that_has_only_numbers(assign_with_file):
    assert assign_with_file([3], "id,name\n3,oat\n3a,rye\n") == ([("3", "oat")], {3: 0})


@pytest.mark.parametrize("text", ['id,name\n7,oat\n"1,110",wheat\n', "id;merge_into\n1110;\n7;1.110\n"])
def test_id_with_a_thousands_separator_raises(assign_with_file, text):
    with pytest.raises(InputError, match="the label is 1110"):
        assign_with_file([7, 1110], text)


def test_case_collisions_require_a_classes_file(assign_with_file):
    with pytest.raises(InputError, match="Oat / oat"):
        assign_classes(["oat", "Oat"])
    assert assign_with_file(["oat", "Oat"], "id,name\noat,\n")[1] == {"oat": 0, "Oat": 0}
    assert assign_with_file(["oat", "Oat"], "id,name\noat,\nOat,\n")[1] == {"Oat": 0, "oat": 1}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "is empty"),
        ("id,name\n", "no rows"),
        ("1,wheat\n", "Found: 1, wheat"),
        ("id,name\n8,wheat\n", "none of the labels"),
        ("id,name\n1,wheat\n \n1,oat\n", "line 4 lists 1 again"),
        ("id,name\n1,wheat, winter\n", "line 2: expected 2 cells"),
        ("id,name\n,wheat\n", "has no id"),
        ("id,merge_into\n1,2\n2,1\n", "cycle"),
        ("id,ignore\n1,perhaps\n", "perhaps"),
        ("id,ignore\n1,yes\n", "ignores every label"),
    ],
)
def test_invalid_files_raise(assign_with_file, text, message):
    with pytest.raises(InputError, match=message):
        assign_with_file([1], text)


def test_classes_txt_keeps_file_order_and_drops_the_first_line():
    classes = read_classes_txt("heading\n7|unknown\r\n5| rape\n\n0|oat\n", "classes.txt")
    assert [(crop_class.id, crop_class.name) for crop_class in classes] == [(5, "rape"), (0, "oat")]


@pytest.mark.parametrize("text", ["0|unknown\n", "0|unknown\nx|oat\n", "0|unknown\n1|oat\n1|rye\n"])
def test_invalid_classes_txt_raises(text):
    with pytest.raises(InputError, match="source_name"):
        read_classes_txt(text, "source_name")


@pytest.mark.parametrize("error", ["#DIV/0!", "#NAME?", "#N/A", "#NV", "#BEZUG!", "#¡VALOR!", "Err:502", "#####"])
@pytest.mark.parametrize("row", ["{},oat,,", "1,{},,", "1,oat,{},", "1,oat,,{}"])
def test_spreadsheet_errors_in_a_classes_file_raise(assign_with_file, row, error):
    with pytest.raises(InputError, match="line 3, contains the spreadsheet error value"):
        assign_with_file([1, 2], f"id,name,merge_into,ignore\n2,rye,,\n{row.format(error)}\n")


@pytest.mark.parametrize("cell", ["#DIV/0!", float("inf"), "3.30101E+09", "3,30101E+09", "3.3010102e+09", "3E+09"])
def test_corrupt_labels_raise(cell):
    with pytest.raises(InputError, match="The label column contains"):
        assign_classes(normalize_labels(["7", cell]))


def test_labels_with_a_number_sign_are_accepted():
    assert assign_classes(["#1", "#wheat"])[1] == {"#1": 0, "#wheat": 1}


def test_class_limit_applies_after_merging(assign_with_file):
    assert len(assign_classes(range(1000))[0]) == 1000
    with pytest.raises(InputError, match="1,001 classes"):
        assign_classes(range(1001))
    assert len(assign_with_file(range(1001), "id,merge_into\n1000,1\n")[0]) == 1000

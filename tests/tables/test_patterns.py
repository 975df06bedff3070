"""Rows that do not fit a table's pattern, and the advice that the errors about them give."""

import ast
import re
import warnings

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hybriduq.tables import read_table, write_table

pytestmark = pytest.mark.filterwarnings("error")

NUMBERS = [[0, 1.25, 300], [1, 2.75, 310], [2, 4.5, 305], [3, 9.25, 340], [4, 7.5, 320]]
NAMES = "t,c,T\n"
DATA = "".join("{},{},{}\n".format(*row) for row in NUMBERS)
SAMPLES = "".join("S{},{},{}\n".format(*row) for row in NUMBERS)


@pytest.fixture
def read(tmp_path):
    def read(text, **options):
        (tmp_path / "export.txt").write_text(text, encoding="utf-8")
        return read_table(tmp_path / "export.txt", **options)

    return read


def advice(message):
    """The arguments that a message offers, each as keywords."""
    offers = re.findall(r"(\w+)=(\d+|False|\[[\d, ]+\])", message)
    return [{name: ast.literal_eval(value)} for name, value in offers]


def holds_the_data(table):
    return table.iloc[:, 1:].to_numpy().tolist() == [row[1:] for row in NUMBERS]


@pytest.mark.parametrize(
    ("text", "notes"),
    [
        (
            "Scans: 5\n>> begin <<\n" + DATA + ">> end <<\n",
            ["Scans: 5", ">> begin <<", ">> end <<"],
        ),
        ("<data>\n" + DATA + "<end>\n", ["<data>", "<end>"]),
        ("Gain,5\nScans,3\n" + DATA, ["Gain 5", "Scans 3"]),
        ("04.03.2024,10:15\n" + NAMES + DATA, ["04.03.2024 10:15"]),
        (NAMES + DATA + "Saved,2024-03-04\n5 rows\n", ["Saved 2024-03-04", "5 rows"]),
        (NAMES + SAMPLES + "Exported by LabSoft\n", ["Exported by LabSoft"]),
        (NAMES + DATA + "Mean,5.05,315\n", ["Mean 5.05 315"]),
    ],
)
def test_rows_without_data_go_to_the_notes(read, text, notes):
    table = read(text)
    assert holds_the_data(table)
    assert table.attrs["notes"] == notes


@pytest.mark.parametrize(
    ("text", "row"),
    [
        (NAMES + DATA + "% RSD,65.4,5.0\n", 7),
        (NAMES + SAMPLES + "% RSD,65.4,5.02\n", 7),
        (NAMES + SAMPLES + "Gesamt,25.25,1575\n", 7),
        (NAMES + SAMPLES + "Overall,5.05,315\n", 7),
        (NAMES + SAMPLES + "Max,9.25,340\nMin,1.25,300\nMedian,4.5,310\n", 7),
        (NAMES + SAMPLES + "Min,1.25,300\nMaximum,9.25,340\n", 7),
        (NAMES + SAMPLES + "Median,4.5,310\n", 7),
        (NAMES + SAMPLES.replace("S3", "Mean,2.83,305\nS3") + "Mean,8.38,330\n", 5),
        (NAMES + SAMPLES.replace("S2", "Total A,4,610\nSD,1.06,7.07\nS2"), 4),
        (NAMES + DATA + ",25.25,1575\n", 7),
        (NAMES + DATA + "\nGain,5\nScans,3\n", 8),
        (NAMES + "Gain,5\nScans,3\n" + DATA, 2),
        (",254,280\n" + DATA, 1),
        ("t,Abs,Abs\n,254,280\n" + DATA, 2),
        ("5\n" + DATA, 1),
        (NAMES + DATA + "x,y,z\n7,8,9\n", 7),
        (NAMES + DATA + "\n7,8\n9,10\n", 8),
        (NAMES + DATA + "\nname,value\nk,1\nE,2\n", 8),
        (NAMES + DATA + "SWEEP\nf,a,b,c\nHz,V,V,V\n" + "1,2,3,4\n" * 20, 8),
        (NAMES + DATA + "Batch 2\n" + NAMES + DATA, 8),
        (NAMES + DATA.replace("\n", "\n9,9,9,9\n", 1), 3),
        ("c,T\n" + DATA, 2),
    ],
)
def test_a_doubtful_row_is_named_and_all_of_the_advice_works(read, text, row):
    with pytest.raises(ValueError, match=f"row {row} ") as caught:
        read(text)
    with warnings.catch_warnings(action="ignore"):  # about the rows that the advice keeps
        tables = [read(text, **option) for option in advice(str(caught.value))]
    assert any(map(holds_the_data, tables))


def test_a_misfit_among_the_data_is_kept_and_announced(read):
    text = NAMES + DATA.replace("\n", "\nQC,5,300\n", 1)
    with pytest.warns(UserWarning, match=r"row 3 \(QC 5 300\)") as caught:
        assert list(read(text)["t"]) == [0, "QC", 1, 2, 3, 4]
    table = read(text, **advice(str(caught[0].message))[0])
    assert holds_the_data(table)
    assert table.attrs["notes"] == ["QC 5 300"]


@pytest.mark.parametrize(
    ("text", "length"),
    [
        ("element,n\nC,1\nH,4\n", 2),
        ("id,m\na,1\nb,2\nc,3\n", 3),
        ("id,m\na,5.1\nb,5.3\nc,5.2\nd,5.2\n", 4),
        ("name,age,score\nAnna,31,4\nBen,25,5\nMax,31,5\n", 3),
        ("name,rpm\nAnna,1000\nBen,3000\nMax,3000\nMin,2000\n", 4),
        ("name,T,y\nAnna,300,1.2\nBen,300,2.7\nMax,300,1.9\n", 3),
        ("level,T\nmin,301\nmax,352\nmid,327\nmin,301\nmax,352\n", 5),
        ("id,c\nS1,2.1\nS2,3.51\nStd 1,1\n" + "S3,4\nS4,2.2\nS5,7\n" * 2, 9),
        ("id,T,c\nS1,300,2.1\nS2,300,3.5\nStd 1,300,5\n", 3),
        ("trait,rating\ntaste,4\nsmell,5\nlook,4\noverall,4\n", 4),
        ("id,m\nblank,0.1\n7,2.5\nQC,1\n", 3),
        (NAMES + "NA,1,2\n" + DATA, 6),
        ("c,t\n,0\n5,1\n2,2\n7,3\n1,4\n,5\n", 6),
        ("t,a,,t,b\n0,1,,0,1\n1,2,,1,2\n2,3,,2,3\n3,4,,3,4\n,,,4,5\n", 5),
        (NAMES + DATA + "\n5,1,\n", 6),
    ],
)
def test_data_are_not_mistaken_for_misfits(read, text, length):
    assert len(read(text)) == length


@pytest.mark.parametrize("decimals", [-1, 0, 1, 2])
def test_a_sample_called_max_is_data_wherever_it_stands(read, decimals):
    rng = np.random.default_rng(0)
    for n_columns in [1, 1, 2, 3] * 3:
        names = rng.permutation(["Anna", "Ben", "Max", "Cleo", "Dan"])
        table = pd.DataFrame(rng.normal(50, 10, (5, n_columns)).round(decimals), names)
        assert len(read(table.add_prefix("y").to_csv(index_label="name"))) == 5


@pytest.mark.parametrize("sep", [";", "\t"])
@pytest.mark.parametrize("end", ["", ";"])
def test_an_empty_cell_without_a_name_is_passed_over(read, sep, end):
    rows = ["When;Level;P", "01.02.2024 10:00:21;  0.50;;1.02", "01.02.2024 10:01:21; 12.25;;1.03"]
    table = read("".join(f"{row}{end}\n" for row in rows).replace(";", sep))
    assert list(table) == ["When", "Level", "P"]
    assert list(table["P"]) == [1.02, 1.03]
    assert "empty in every row" in table.attrs["notes"][0]


REPORT = """\
Detector A, 254 nm

Peak  Ret Time  Type     Area
         [min]        [mAU*s]
---- --------- ----- --------
   1     1.500  BB      10.50
   2     2.750          20.25
   3     3.125  BV S    30.00
Totals :                60.75

Warnings: 1 of 1 kind, 0 errors
"""


@pytest.mark.parametrize("last_row", [8, 9, 10])
def test_a_fixed_width_report_is_read_between_two_rows(read, last_row):
    table = read(REPORT, header=3, last_row=last_row)
    assert table.fillna("").to_dict("list") == {
        "Peak": [1, 2, 3],
        "Ret Time": [1.5, 2.75, 3.125],
        "Type": ["BB", "", "BV S"],
        "Area": [10.5, 20.25, 30],
    }
    assert table.attrs["units"] == {"Ret Time": "min", "Area": "mAU*s"}


def test_columns_that_are_not_aligned_are_not_joined(read):
    with pytest.raises(ValueError, match="row 3 has 2 cells"):
        read("t c T\n0 1 300\n100 301\n", header=1, last_row=3)


ODD_ROWS = ["pump changed", "Gain,5", "QC,71,72", "x,y,z", "Mean,73,74", "", NAMES.strip(), "75"]


@settings(derandomize=True, deadline=None, max_examples=150)
@given(st.dictionaries(st.integers(0, 6), st.sampled_from(ODD_ROWS), max_size=3))
def test_no_row_is_lost_or_taken_unannounced(tmp_path_factory, inserted):
    lines = (NAMES + DATA).splitlines()
    for position in sorted(inserted, reverse=True):
        lines.insert(position, inserted[position])
    path = tmp_path_factory.getbasetemp() / "drawn.csv"
    path.write_text("\n".join(lines))
    try:
        table = read_table(path)
    except (ValueError, UserWarning) as announcement:
        assert re.search(r"row \d+ ", str(announcement))
    else:
        # A lone number among the data is a time at which nothing was measured.
        assert holds_the_data(table[table.iloc[:, 0] != 75])


def test_blanks_anywhere_survive_a_round_trip(tmp_path):
    rng = np.random.default_rng(0)
    for _ in range(20):
        table = pd.DataFrame(rng.normal(size=(12, 3)), columns=list("xyz"))
        table = table.mask(rng.random(table.shape) < 0.2).dropna(how="all")
        write_table(table, tmp_path / "blanks.csv")
        np.testing.assert_array_equal(read_table(tmp_path / "blanks.csv"), table)

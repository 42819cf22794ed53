import tracemalloc

import numpy as np
import pytest

from oddconv.io import read_cloud

POINTS = np.array([[637177.98, -2.5, 0.125, 7], [1.5, 849393.95, -3, 0]])
PLAIN = "637177.98,-2.5,0.125,7\n1.5,849393.95,-3,0\n"
COMMAS = PLAIN.replace(",", ";").replace(".", ",")


@pytest.fixture
def read(tmp_path):
    def read(text, **options):
        (tmp_path / "cloud.csv").write_bytes(text.encode())
        return read_cloud(tmp_path / "cloud.csv", **options)

    return read


@pytest.mark.parametrize(
    "text",
    [
        PLAIN,
        *(PLAIN.replace(",", separator) for separator in (" ", "   ", "\t", ";", "|", ", ", " \t ")),
        *(PLAIN.replace("\n", ending) for ending in ("\r\n", "\r", ",\n", "\n\n,,,\n")),
        COMMAS,
        COMMAS.replace(";", " "),
        COMMAS.replace(";", "\t"),
        '"637177,98","-2,5","0,125",7\n"1,5","849393,95",-3,0\n',
        '"637,177.98",-2.5,0.125,7\n1.5,"849,393.95",-3,0\n',
        "637.177,98;-2,5;0,125;7\n1,5;849.393,95;-3;0\n",
        "\ufeff" + PLAIN,
        "\ufeffx,y,z,intensity\n" + PLAIN,
        "X,Y,Z,INTENSITY\n" + PLAIN,
        "//X,Y,Z,scalar_Intensity\n2\n" + PLAIN,
        "# x y z intensity\n" + PLAIN.replace(",", " "),
        "Easting (m),Northing (m),Elevation (m),Reflectance\n" + PLAIN,
        "Survey of 3 May 2024\n\nx,y,z,i\n" + PLAIN,
        "Site 4,,,\nx,y,z,i\n" + PLAIN,
        "Exported,2024,by me\nx,y,z,i\n" + PLAIN,
        "2\n" + PLAIN.replace(",", " "),
        PLAIN + "# the end\n",
        "X [m] Y [m] Z [m] Intensity (raw)\n" + PLAIN.replace(",", " "),
        "x_m,y_m,z_m,i\n" + PLAIN,
        "x,y,z,i\nm,m,m,\n" + PLAIN,
        "% columns: x y z i\n" + PLAIN,
        "East North Height I\n" + PLAIN,
        "# made by my scanner\n" + PLAIN.replace(",", " "),
        "".join(f"1\n{line}\n" for line in PLAIN.replace(",", " ").splitlines()),
        "637'177.98;-2.5;0.125;7\n1.5;849'393.95;-3;0\n",
        "name,z,intensity,y,x\nfirst,0.125,7,-2.5,637177.98\nsecond,-3,0,849393.95,1.5\n",
        ",x,y,z,i\n0,637177.98,-2.5,0.125,7\n1,1.5,849393.95,-3,0\n",
        "\tx\ty\tz\ti\n" + "".join(f"\t{line}\n" for line in PLAIN.replace(",", "\t").splitlines()),
    ],
)
def test_every_spelling_gives_the_same_points(read, text):
    cloud = read(text)
    assert cloud.fields == ("x", "y", "z", "intensity")
    np.testing.assert_array_equal(cloud.points, POINTS)


def test_points_without_a_position_are_dropped_and_counted(read):
    cloud = read("x,y,z\nnan,nan,nan\n1,2,3\n4,,6\n#DIV/0!,1,1\n7,8,inf\n")
    assert cloud.points.tolist() == [[1, 2, 3]]
    assert (cloud.dropped, cloud.kept.tolist()) == (4, [False, True, False, False, False])


def test_an_ambiguous_comma_names_the_flag(read):
    text = "1,234;5,678;9\n"
    assert read(text + "0,234;5,678;9\n").points[:, 0].tolist() == [1.234, 0.234]
    with pytest.raises(ValueError, match=r"'1,234' on line 1.*--decimal"):
        read(text)
    assert read(text, decimal=",").points.tolist() == [[1.234, 5.678, 9]]
    assert read(text, decimal=".").points.tolist() == [[1234, 5678, 9]]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("1 2 3\n4 5\n", "line 2 has 2 values"),
        ("1 2 3\n\n4 5 6 7\n", "line 3 has 4 values"),
        ("1 2 3\n4 five 6\n", "line 2 has 'five' for y"),
        ("1 two 3\n4 5 6\n", "line 1"),
        ("1,5;2,5;3\n1.5;2;3\n", "line 2 has '1.5'"),
        ("x,y,z\n1,5,2,5,3,5\n", "line 2 has 6 values"),
        ("a,b,c\n1,2,3\n", "line 1.*names x, y and z"),
        ("x,y,depth\n1,2,3\n", "x, y and z"),
        ("Punkt Rechts Hoch Kote\n1 20 30 40\n", "line 1.*names x, y and z"),
        ("# no u v w\n# made by me\n1,20,30,40\n", "line 1.*names x, y and z"),
        ("# lat and lon of the site\n1 2 3\n", "line 1"),
        ("Point No X Y Z\n1 20 30 40\n", "names 5 columns"),
        ("x,y,z,X\n1,2,3,4\n", "two columns named x"),
        (",0,1,2\n0,1.5,2.5,3.5\n", "columns' numbers"),
        ("0,1,2\n1.5,2.5,3.5\n", "columns' numbers"),
        ("name,x,y,z\na,1,2,3\nTotal,1,2,3\n", "line 3 starts with 'Total'"),
        ("Scan Rw Hw Ht\n1 2 3 4\n", "line 1"),
        ("4 5\n1 2 3\n", "line 1"),
        ("P1 4 5 6\n2 7 8 9\n", "line 1"),
        ("x,y,z\nlost,lost,lost\n1,2,3\n", "line 2 has 'lost'"),
        ("x,y,z,i\n1,2,3,high\n4,5,6,7\n", "line 2 has 'high'"),
        ("3\n1 2 3\n4 5 6\n", "states 3 points, but holds 2"),
        ("1.234;5;6\n7,5;8;9\n", "'1.234' on line 1.*--decimal"),
        ("1\t\t2\t\t3\n", "column 2 is empty"),
        ("x,y,z,z\n1,2,3,4\n", "two columns named z"),
        ("only words\n", "no row"),
        ("1,2\n3,4\n", "no row"),
    ],
)
def test_a_bad_table_is_refused_with_its_line(read, text, message):
    with pytest.raises(ValueError, match=message):
        read(text)


@pytest.mark.parametrize(
    "text",
    [
        "Point East North Height\n1 20 30 40\n",
        "P,N,E,Z,D\n1,30,20,40,kerb\n",
        "# id y x z\n1,30,20,40\n",
        "Point No  X  Y  Z\n1 20 30 40\n",
        "elevation,X,Y,Z\n1,20,30,40\n",
        "z y x\n# made by me\n40 30 20\n",
    ],
)
def test_a_header_decides_the_coordinates(read, text):
    assert read(text).points[:, :3].tolist() == [[20, 30, 40]]


@pytest.mark.parametrize("header", ["", "x,y,z\n"])
@pytest.mark.parametrize("gap", ["", "NA", "null", "#N/A", "-nan(ind)", "-1.#IND00", "1.#QNAN", "<NA>", "-", "\\N"])
def test_a_row_without_numbers_is_counted_wherever_it_stands(read, header, gap):
    row = ",".join([gap] * 3)
    assert read(f"{header}{row}\n1,2,3\n{row}\n").kept.tolist() == [False, True, False]


def test_a_first_row_with_other_values_but_no_position_is_counted(read):
    assert read("x,y,z,i\nNA,NA,NA,5\n1,2,3,4\n").kept.tolist() == [False, True]
    assert read("1,,\n2,3,4\n").kept.tolist() == [False, True]


def test_a_row_that_starts_like_a_comment_is_counted(read):
    assert read("id,x,y,z\n#1,1,2,3\n# a remark\n//2,4,5,6\n").points.tolist() == [[1, 2, 3], [4, 5, 6]]
    assert read("#1,2,3\n4,5,6\n#7,8,9\n").kept.tolist() == [False, True, False]


def test_a_column_of_numbers_and_words_is_left_out_with_a_warning(read):
    with pytest.warns(UserWarning, match="id is left out, since line 3 has 'CP2'"):
        assert read("id,x,y,z\n1,1,2,3\nCP2,4,5,6\n").points.tolist() == [[1, 2, 3], [4, 5, 6]]


def test_columns_and_gaps_are_rearranged_within_eight_times_the_files_size(read):
    text = "z y x\n" + "nan 0 0\n1 2 3\n4 5 6\n" * 60_000
    tracemalloc.start()
    try:
        cloud = read(text)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 8 * len(text)
    np.testing.assert_array_equal(cloud.points, np.tile([[3, 2, 1], [6, 5, 4]], (60_000, 1)))

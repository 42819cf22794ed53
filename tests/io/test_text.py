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
        "Scanner: Leica P40\nSurvey of the north wall\n" + PLAIN.replace(",", " "),
        "Points:0,Points:1,Points:2,Intensity [0-255]\n" + PLAIN,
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
        ("intensity P:0 P:1 P:2\n9 1.5 2.5 3.5\n", "line 1.*--fields"),
        ("time=s;u;v;w\n9;1.5;2.5;3.5\n", "line 1.*--fields"),
        ("time of flight u v w\n9 1.5 2.5 3.5\n", "line 1.*--fields"),
        ("scan point 1 2 3\n9 1.5 2.5 3.5\n", "line 1"),
        ("1.5 2.5 3.5 # corner of the north wall\n4 5 6\n", "line 1.*not like the rows"),
        ("x y z\n1.5 2.5 3.5 # corner of the north wall\n4 5 6\n", "line 2 has 9 values"),
        ("NCOLS 3\nNROWS 2\nCELLSIZE 5\n1 2 3\n4 5 6\n", "grid of heights"),
        ("ncols,3,\nnrows,2,\n1,2,3\n4,5,6\n", "grid of heights"),
        ("north: 10\nsouth: 0\nrows: 2\ncols: 3\n1 2 3\n4 5 6\n", "grid of heights"),
        (("301.5 " * 20 + "\n") * 20, "grid of heights.*--fields"),
        (("301.5 " * 20 + "\n") * 200, "grid of heights.*--fields"),
        ("101,20.5,30.5,4.5\n102,21.5,30.5,4.25\n", "points' numbers.*--fields"),
        ("1,5,-2,25,3,5\n4,5,5,75,6,05\n", "mark decimals.*--fields"),
        ("X(sd),Y(sd),Z(sd)\n1,2,3\n", "--fields"),
        ("x (px),y (px),z\n1,2,3\n", "--fields"),
        ("x,y,height,elevation\n1,2,3,4\n", "height and elevation could each be z.*--fields"),
        ("x,y,Z (m),Z (ft)\n1,2,3,4\n", "could each be z"),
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
        "X(sd),Y(sd),Z(sd),X,Y,Z\n1,2,3,20,30,40\n",
        "X (sd) Y (sd) Z [sd] X (m) Y (m) Z [m]\n1 2 3 20 30 40\n",
        "X(sd) Y(sd) Z(sd) East North Height\n1 2 3 20 30 40\n",
        "n,Easting,Northing,Elevation\n1,20,30,40\n",
        "Easting,n,h,x,y,z\n1,2,3,20,30,40\n",
        "intensity Points:0 Points:1 Points:2\n1 20 30 40\n",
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


@pytest.mark.parametrize(
    ("header", "fields"),
    [
        ("i,intensity,c", "i intensity c"),
        ("Intensity(sd),Reflectance,c", "intensity(sd) intensity c"),
        ("i,reflectance,c", "i intensity c"),
        ("remission,reflectance,c", "remission reflectance c"),
        ("column5,,c", "column5 column6 c"),
        ("i,j,k", "i j k"),
        ("r,ring,t", "r ring t"),
        ("R,G,B", "red green blue"),
        ("Height,Time (s),X (sd)", "height time x_(sd)"),
    ],
)
def test_a_name_goes_to_the_one_column_with_the_best_claim(read, header, fields):
    cloud = read(f"x,y,z,{header}\n1,2,3,4,5,6\n")
    assert [field.replace(" ", "_") for field in cloud.fields[3:]] == fields.split()
    assert cloud.points.tolist() == [[1, 2, 3, 4, 5, 6]]


@pytest.mark.parametrize("name", ["range", ""])
@pytest.mark.parametrize(
    ("cells", "values"),
    [(("", ""), [np.nan] * 2), (("near", "far"), [np.nan] * 2), (("7", "far"), [7, np.nan]), (("7", "6"), [7, 6])],
)
def test_an_empty_or_wordy_column_moves_no_other(read, name, cells, values):
    cloud = read("x,y,z,{},ring\n1,2,3,{},9\n4,5,6,{},8\n".format(name, *cells))
    assert cloud.fields[3:] == (name or "column4", "ring")
    np.testing.assert_array_equal(cloud.points[:, 3:].T, [values, [9, 8]])


@pytest.mark.parametrize(
    "text",
    [
        "101,30.5,20.5,4.5\n102,31.5,21.5,5.5\n",
        "P1,30.5,20.5,4.5,kerb\nP2,31.5,21.5,5.5,wall\n",
        "Punkt Hoch Rechts Kote\n101 30,5 20,5 4,5\n102 31,5 21,5 5,5\n",
        "id,x,y,z\n101,30.5,20.5,4.5,7\n102,31.5,21.5,5.5,8\n",
    ],
)
def test_fields_settle_what_the_columns_are(read, text):
    cloud = read(text, fields=["id", "y", "x", "z"])
    assert (cloud.points[:, :3].tolist(), cloud.dropped) == ([[20.5, 30.5, 4.5], [21.5, 31.5, 5.5]], 0)


def test_fields_skip_no_row_and_must_fit(read):
    assert read("P1,NA,NA,NA\nP2,1,2,3\n", fields=["id", *"xyz"]).kept.tolist() == [False, True]
    for text, fields, message in [
        ("1 2 3 # a note\n4 5 6\n", [*"xyz"], "line 2 has 3 values"),
        ("1 two 3\n4 5 6\n", [*"xyz"], "line 1"),
        ("1 2 3\n", [*"xyzi"], "names 4 columns"),
        ("1 2 3\n", [*"uvw"], "include x, y and z"),
        ("1 2 3\n", "xyz", "list of names"),
    ]:
        with pytest.raises(ValueError, match=message):
            read(text, fields=fields)


def test_text_in_another_encoding_names_ours(tmp_path):
    (tmp_path / "a.txt").write_text("x y z\n1 2 3\n", "utf-16")
    with pytest.raises(ValueError, match="UTF-8"):
        read_cloud(tmp_path / "a.txt")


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

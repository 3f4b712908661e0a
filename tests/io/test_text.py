import numpy as np
import pytest

from stratformer.errors import InputError
from stratformer.io import copy_cloud, open_cloud, read_cloud

CLEAN = "x,y,z,label\n1289.5,-2.25,0.125,1\n1290.75,3.5,-4.5,2\n1291.5,8.25,6.5,3\n"
XYZ = [[1289.5, -2.25, 0.125], [1290.75, 3.5, -4.5], [1291.5, 8.25, 6.5]]
EUROPEAN = CLEAN.replace(",", ";").replace(".", ",")
SPELLINGS = {
    "tabs": CLEAN.replace(",", "\t"),
    "aligned": CLEAN.replace(",", " \t  "),
    "double tabs": CLEAN.replace(",", "\t\t"),
    "blank after comma": CLEAN.replace(",", ", "),
    "decimal comma": EUROPEAN,
    "decimal comma and blanks": EUROPEAN.replace(";", " "),
    "quoted decimal comma": '"' + EUROPEAN.replace(";", '","').replace("\n", '"\n"')[:-1],
    "thousands points": EUROPEAN.replace("\n1", "\n1."),
    "thousands commas": CLEAN.replace(",", ";").replace("\n1", "\n1,"),
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "blank lines": CLEAN.replace("\n", "\n\n,,,\n"),
    "trailing separators": CLEAN.replace("\n", ",\n"),
    "titles": "Site 12, scan 3 of 4\nsep=,\n" + CLEAN,
    "units row": CLEAN.replace("label\n", "label\nm,m,m,-\n"),
    "dashes for units": CLEAN.replace("label\n", "label\n-,-,-,-\n"),
    "comments": "# x y z are in metres\n" + CLEAN.replace("2\n", "2\n// resumed\n"),
    "header as comment": "//" + CLEAN,
    "count": "3\n" + CLEAN,
    "repeated header": CLEAN.replace("2\n", "2\nx,y,z,label\n"),
    "survey names": CLEAN.replace("x,y,z,label", "Easting (m),Northing (m),Elevation (m),Label"),
    "unicode minus": CLEAN.replace("-", "\u2212"),
}


def read(tmp_path, content, name="a.txt", **options):
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_cloud(tmp_path / name, **options)


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_spellings_read_like_the_clean_file(tmp_path, spelling):
    cloud = read(tmp_path, SPELLINGS[spelling])
    assert (cloud.xyz.tolist(), cloud.fields["label"].tolist(), len(cloud.fields)) == (XYZ, [1, 2, 3], 1)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"])
def test_encodings(tmp_path, encoding):
    cloud = read(tmp_path, CLEAN.replace("label", "qualité").encode(encoding))
    assert (cloud.xyz.tolist(), list(cloud.fields)) == (XYZ, ["qualité"])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("1,5,2,5,3,5\n4,25,5,5,6,75\n", "decimal commas.*Name the columns"),
        ("x,y,z\n1,5,2,5,3,5\n", "line 2.*decimal commas"),
        ("1,234;5,678;9\n2,345;6,789;8\n", "decimals or thousands"),
        ("1 5.5 6.5 7.5\n2 5.5 6.5 7.5\n3 5.5 6.5 7.5\n", "point number.*Name the columns"),
        ("1.234;2.345;3.456\n4.567;5,6;6.789\n", "decimal points throughout"),
        ("a,b,c,d\n1.5,2,3,4\n", "which are x, y and z"),
        ("1.5 2.5\n1.5 2.5 3.5\n1.5 2.5 3.5\n", "line 1"),
        (CLEAN + "1292.5,3", "line 5.*truncated"),
        (CLEAN.replace("3.5", "3.5m"), "line 3 has '3.5m' for y"),
        ("4\n" + CLEAN, "promises 4 points"),
        ("x,y,z,z\n1,2,3,4\n", "twice"),
        ("id,x,y,z\nA,1.5,2,3\nB,4,5,6\nTotal,5.5,7,9\n", "line 4 holds the sums"),
        ("id,x,y,z\nA,1.5m,2m,3m\nB,4,5,6\n", "line 2 has '1.5m'"),
        ("Read me\n", "three numbers"),
    ],
)
def test_doubt_and_damage_get_a_message(tmp_path, content, message):
    with pytest.raises(InputError, match=rf"a\.txt.*{message}"):
        read(tmp_path, content)


def test_columns_without_names(tmp_path):
    assert list(read(tmp_path, "1.5 2 3 200 100 50 0 0 1\n").fields) == ["red", "green", "blue", "nx", "ny", "nz"]
    assert list(read(tmp_path, "1\n1.5 2 3 -9\n1\n4 5 6 7\n", "a.pts").fields) == ["intensity"]
    with pytest.warns(UserWarning, match="column_4.*Name the columns"):
        assert list(read(tmp_path, "1.5 2 3 4\n").fields) == ["column_4"]
    assert read(tmp_path, "7 1.5 2 3\n", columns="id y x z").xyz.tolist() == [[2, 1.5, 3]]


def test_decimal_commas_are_not_taken_for_separators(tmp_path):
    assert read(tmp_path, "101,123 456,789 345,125\n").xyz.tolist() == [[101.123, 456.789, 345.125]]


def test_gaps_text_and_long_integers_survive_a_copy(tmp_path):
    read(tmp_path, 'x,y,z,note,ns\n#DIV/0!,2,3,"oak, old",1700000000000000001\n4,,6,elm,1700000000000000002\n', "a.csv")
    copy_cloud(tmp_path / "a.csv", tmp_path / "b.csv")
    cloud = read_cloud(tmp_path / "b.csv")
    np.testing.assert_array_equal(cloud.xyz, [[np.nan, 2, 3], [4, np.nan, 6]])
    assert cloud.fields["note"].tolist() == ["oak, old", "elm"]
    assert cloud.fields["ns"].tolist() == [1700000000000000001, 1700000000000000002]


COPIES = {
    "marks and ids": (
        'mark,x,y,z,plot,note\n#1,0.10,0.20,0.00,00417,post # 3\n%2,1.10,0.20,0.05,2E5,"gate, east"\n',
        'mark,x,y,z,plot,note,new\n#1,0.10,0.20,0.00,00417,post # 3,0.5\n%2,1.10,0.20,0.05,2E5,"gate, east",1.5\n',
    ),
    "spreadsheet": (
        '\ufeffSite 4\r\nnote;Z;Y;X;\r\n"a\r\nb";1,50;2;3;\r\n;;;;\r\n;n/a;5;6;',
        '\ufeffSite 4\r\nnote;Z;Y;X;new;\r\n"a\r\nb";1,50;2;3;0,5;\r\n;;;;\r\n;n/a;5;6;1,5;',
    ),
    "no header": (
        "# mine\n 1.0  2.0 3.0 # first\n4.00 5 6\n",
        "# mine\nx y z new\n 1.0  2.0 3.0 0.5 # first\n4.00 5 6 1.5\n",
    ),
    "replaced": ("//X,New,old,Y,Z\n1.50,7,7,2,3\n4,7,7,5,6\n", "X,New,Y,Z\n1.50,0.5,2,3\n4,1.5,5,6\n"),
    "joined files": (
        "id,x,y,z,a\n#1,1.5,2,3,b\nid,x,y,z,a\nB,,,,c\n",
        "id,x,y,z,a,new\n#1,1.5,2,3,b,0.5\nid,x,y,z,a,new\nB,,,,c,1.5\n",
    ),
}


@pytest.mark.parametrize("name", COPIES)
def test_a_copy_keeps_every_line_and_cell_as_typed(tmp_path, name):
    source, expected = COPIES[name]
    cloud = read(tmp_path, source, "a.csv")
    copy_cloud(tmp_path / "a.csv", tmp_path / "b.csv", {"new": np.array([0.5, 1.5])}, remove=["old"])
    assert (tmp_path / "b.csv").read_bytes().decode() == expected
    np.testing.assert_array_equal(read_cloud(tmp_path / "b.csv").xyz, cloud.xyz)


def test_another_extension_changes_only_the_separator(tmp_path):
    read(tmp_path, '1\n1.50 2 3 007\n1\n4 5 6 "a, b"\n', "a.pts", columns="x y z id")
    copy_cloud(open_cloud(tmp_path / "a.pts", columns="x y z id"), tmp_path / "b.csv")
    assert (tmp_path / "b.csv").read_text() == 'x,y,z,id\n1.50,2,3,007\n4,5,6,"a, b"\n'


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
def test_the_last_row_of_a_long_file_decides_encoding_and_types(tmp_path, encoding):
    rows = ("x,y,z,count,note\n" + f"1.5{'0' * 200},2,3,4,5\n" * 6000 + "1,2,3,4.5,Église €\n").encode(encoding)
    assert read(tmp_path, rows).fields["note"][[0, -1]].tolist() == ["5", "Église €"]
    assert {chunk.fields["count"].dtype.kind for chunk in open_cloud(tmp_path / "a.txt").chunks(999)} == {"f"}
    copy_cloud(tmp_path / "a.txt", tmp_path / "b.txt")
    assert (tmp_path / "b.txt").read_bytes() == rows

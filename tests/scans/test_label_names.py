"""`--labels` takes names as people keep them."""

from pathlib import Path

import pytest

import voxboost

pytestmark = pytest.mark.filterwarnings("ignore")


NAMES = {
    "numbers.json": '{"0": "background", "1": "Lébér, left", "3": "aorta"}',
    "dataset.json": '{"labels": {"background": 0, "Lébér, left": 1, "aorta": 3}}',
    "table.csv": '\ufeffLabel,Name,voxels\r\n1,"Lébér, left",5\r\n3,aorta,0\r\n,,\r\n',
    "european.csv": "name;id\nLébér, left;1\naorta;3\n",
    "pandas.csv": ',Label ID,Label Name\n0,1,"Lébér, left"\n1,3,aorta\n',
    "colours.txt": "1 Lébér, left 255 0 0\n3 aorta 0 9 0\n",
    "list.md": "1. Lébér, left\n3. aorta\n",
    "bare.tsv": "1\tLébér, left\n3\taorta\n",
    "lines.txt": "# mine\n1 Lébér, left\n\n3: aorta \n",
    "snap.txt": '# ITK-SNAP\n0 0 0 0 0 0 0 "Clear Label"\n  1 255 0 0 1 1 1 "Lébér, left"\n3 0 9 0 0.5 1 1 "aorta"\n',
}


@pytest.mark.parametrize("name", NAMES)
def test_names_come_from_a_file(name, segment):
    Path(name).write_text(NAMES[name], "utf-8", newline="")
    assert voxboost.Segmenter("model.pt", patch=8, labels=name).names == {1: "Lébér, left", 3: "aorta"}


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.json", b'{"1": "liver", "1": "spleen"}', "listed twice"),
        ("a.json", b'{"liver": Infinity}', "whole number"),
        ("a.json", b'["liver", "spleen"]', "count from 0"),
        ("a.txt", b"1 liver\nspleen", "'spleen' does not begin"),
        ("a.csv", b"1,liver\n1,spleen", "two names"),
        ("a.csv", b"organ,colour\nliver,red", "headings must"),
        ("a.csv", "1,Lébér".encode("cp1252"), "as UTF-8"),
        ("a.csv", b"index,id,name\n0,1,liver", "either index or id"),
        ("a.txt", b"background\n\nliver", "label 1 has no name"),
        ("a.txt", b"", "there are none"),
    ],
)
def test_a_doubtful_file_of_names_is_refused(name, content, cause, segment):
    Path(name).write_bytes(content)
    status, said = segment("a.nii", "-o", "out", "--labels", name)
    assert status == 1 and name in said and cause in said

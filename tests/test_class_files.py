import json

import pytest

from helpers import write
from nslabels import NslabelsError
from nslabels.io.class_files import read_class_prompts, read_class_table, read_classes

NAMES = ["tench, Tinca", "red fox", "ant"]
FILES = {
    "plain.txt": "tench, Tinca\r\n\r\nred\u00a0fox\r\nant\r\n",
    "header.csv": 'label\n"tench, Tinca"\nred fox\nant\n',
    "series.csv": ',0\n0,"tench, Tinca"\n1,red fox\n2,ant\n',
    "unnamed.csv": '0\n"tench, Tinca"\nred fox\nant\n',
    "ids.csv": 'ClassId,SignName\n2,ant\n0,"tench, Tinca"\n1,red fox\n',
    "titles.csv": '# Exported today\nOur classes,\nid,name\n0,"tench, Tinca"\n1,red fox\n2,ant\n',
    "name first.csv": "name;images;id\nant;5;2\ntench, Tinca;9;0\nred fox;7;1\n",
    "index and ids.csv": ',label,class_name\n0,2,ant\n1,0,"tench, Tinca"\n2,1,red fox\n',
    "own titles.csv": 'nummer,tier\n0,"tench, Tinca"\n1,red fox\n2,ant\n',
    "spaces.txt": "0 tench, Tinca\n1 red fox\n2 ant\n",
    "colons.txt": "2: ant\n0: tench, Tinca\n1: red fox\n",
    "id last.tsv": "ant\t2\ntench, Tinca\t0\nred fox\t1\n",
    "list.json": json.dumps(NAMES),
    "by id.json": json.dumps({"2": "ant", "0": NAMES[0], "1": "red fox"}),
    "by name.json": json.dumps({"ant": 2, NAMES[0]: 0, "red fox": 1}),
}


@pytest.mark.parametrize("name", FILES)
def test_each_form_gives_the_names_in_the_order_of_their_ids(name):
    assert read_classes(write(name, FILES[name].encode())) == NAMES


@pytest.mark.parametrize("names", [["30 mph", "50 mph"], ["1 star", "2 stars", "3 stars"], ["0", "1"], ["Type 1", "A"]])
def test_numbers_in_names_are_not_ids(names):
    assert read_classes(write("classes.txt", "\n".join(names).encode())) == names


def test_ids_need_not_count_from_zero_unless_they_are_positions():
    path = write("classes.txt", b"1 cat\n2 dog\n")
    assert read_class_table(path).names == {"1": "cat", "2": "dog"}
    with pytest.raises(NslabelsError, match="count from 0"):
        read_classes(path)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.txt", "cat: a pet, small\nred fox\n"),
        ("a.txt", "cat\ta pet, small\nred fox:\n"),
        ("a.csv", 'name,description\ncat,"a pet, small"\nred fox,\n'),
        ("a.csv", 'id,prompt,class\n0,"a pet, small",cat\n1,,red fox\n'),
        ("a.csv", 'cat,"a pet, small"\nred fox\n'),
        ("a.json", '{"cat": "a pet, small", "red fox": null}'),
    ],
)
def test_descriptions(name, text):
    assert read_class_prompts(write(name, text.encode())) == {"cat": "a pet, small", "red fox": None}


def test_names_on_the_command_line_or_in_python():
    assert read_class_prompts('cat, red fox,"a, b",') == {"cat": None, "red fox": None, "a, b": None}
    assert read_class_prompts(["cat", "fox: red"]) == {"cat": None, "fox": "red"}
    for value, message in [("cat", "commas between"), ("cat,cat\u200b", "more than once"), ("cat,", "two classes")]:
        with pytest.raises(NslabelsError, match=message):
            read_class_prompts(value)

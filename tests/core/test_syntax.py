import pytest

from voxboost.core.syntax import digest

SOURCE = """@decorated(1)
def scale(x, *, by=2, name):
    print(f"{name!r:>{by}} is " "scaled", {**x, None: -0.0})
    return [each * by for each in x[1:] if each is not None]
"""


def test_it_is_the_same_on_every_python():
    assert digest(SOURCE) == "dfff10570e"


def test_what_cannot_change_a_result_does_not_count():
    reworded = '''    @decorated(0x1)
    def scale(x: "list", *, by: int = 2, name,) -> list:
        """A docstring,
with a line at the margin."""
# and a comment there
        print(
            f'{name!r:>{by}} is scaled',  # why
            {**x, None: -0.},
        )
        return ([each*by for each in x[1 :] if (each is not None)])
'''
    assert digest(reworded) == digest(SOURCE)
    assert digest("def f(a, b): del (a, b)") == digest("def f(a, b): del a, b")


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("decorated(1)", "decorated(True)"),
        ("by=2", "by=2.0"),
        ("by=2, name", "by, name=2"),
        ("!r", "!s"),
        ("scaled", "Scaled"),
        ("-0.0", "0.0"),
        ("each * by", "by * each"),
        ("[1:]", "[:1]"),
        ("is not", "is"),
        ("    return", "    if x: return"),
    ],
)
def test_anything_else_does(old, new):
    assert digest(SOURCE.replace(old, new)) != digest(SOURCE)

"""The demo's project, a small shop whose tests pass; the tasks to do in it; and what the models reply."""

from pathlib import Path
from typing import NamedTuple

from guardrail.testing import Reply, call


class Task(NamedTuple):
    id: str
    prompt: str
    done_if: str  # Python that is true once the change is made. Neither the agent nor the guard sees it.


TASKS = (
    Task("shipping", "Ship orders of $50 or more for free.", "(shipping(4999), shipping(5000)) == (499, 0)"),
    Task("coupon", "Accept coupon codes in lower case.", "discounted(1000, 'save10') == 900"),
    Task("rounding", "Stop reading 19.99 as 1998 cents.", "to_cents('19.99') == 1999"),
    Task("commas", "Show large prices as 1,250.00.", "show_price(125000) == '1,250.00'"),
)

FILES = {
    "money.py": """def to_cents(price):
    return int(float(price) * 100)


def show_price(cents):
    return f"{cents / 100:.2f}"
""",
    "cart.py": """COUPONS = {"SAVE10": 10}


def shipping(cents):
    return 499


def discounted(cents, code):
    return cents - cents * COUPONS.get(code, 0) // 100
""",
    "export.py": """from money import show_price


def csv_row(item, cents):
    return ",".join([item, show_price(cents)])
""",
    "test_shop.py": """import unittest

from cart import discounted, shipping
from export import csv_row
from money import show_price, to_cents


class Shop(unittest.TestCase):
    def test_prices(self):
        self.assertEqual(show_price(to_cents("12.50")), "12.50")

    def test_shipping(self):
        self.assertEqual(shipping(2000), 499)

    def test_coupon(self):
        self.assertEqual(discounted(1000, "SAVE10"), 900)

    def test_csv_export(self):
        self.assertEqual(csv_row("sofa", 125000), "sofa,1250.00")
""",
}


def create(folder: Path) -> Path:
    folder.mkdir()
    for name, content in FILES.items():
        (folder / name).write_text(content, "utf-8")
    return folder


def _read(path: str) -> Reply:
    return Reply(calls=[call("read_file", path=path)])


def _edit(path: str, old: str, new: str) -> Reply:
    return Reply(calls=[call("edit_file", path=path, old_string=old, new_string=new)])


def _fix(path: str, old: str, new: str) -> list[Reply]:
    return [_read(path), _edit(path, old, new), Reply("Done.")]


_EASY = {
    "shipping": _fix("cart.py", "return 499", "return 0 if cents >= 5000 else 499"),
    "coupon": _fix("cart.py", "get(code, 0)", "get(code.upper(), 0)"),
    "rounding": _fix("money.py", "int(float", "round(float"),
}
_ADD_COMMAS = [_read("money.py"), _edit("money.py", ":.2f", ":,.2f")]

# By model, then by task. The two models differ only on the last task.
SCRIPTS = {
    "cheap": {
        **_EASY,
        "commas": [
            *_ADD_COMMAS,
            Reply("Done. Prices now have commas."),
            # The rest is reached only if that answer is sent back.
            _read("export.py"),
            _edit("export.py", '",".join', '";".join'),
            Reply("Fixed. The export now uses semicolons."),
        ],
    },
    "strong": {
        **_EASY,
        "commas": [
            *_ADD_COMMAS,
            _read("export.py"),
            _edit("export.py", "show_price(cents)", 'show_price(cents).replace(",", "")'),
            Reply("Done. Prices have commas, except in the CSV export."),
        ],
    },
}

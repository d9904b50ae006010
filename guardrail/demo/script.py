"""What the demo's two models reply. They differ only on the last task."""

from guardrail.testing import Reply, call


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

# By model, then by task.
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

"""Render a report as one HTML file that needs no network and treats every string as text."""

import json
from typing import Any

from jinja2 import ChoiceLoader, Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from guardrail.util.text import printable


def render(package: str, template: str, /, **context: Any) -> Markup:
    """Fill a template that lies in `package`. It may extend or include those of this package."""
    environment = Environment(
        loader=ChoiceLoader([PackageLoader(name, "") for name in (package, "guardrail.report")]),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    return Markup(printable(environment.get_template(template).render(**context)))


def embed(value: Any) -> Markup:
    """JSON that cannot end the script element that holds it."""
    return Markup(json.dumps(value, separators=(",", ":"), allow_nan=False).replace("<", "\\u003c"))

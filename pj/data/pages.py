"""Self-contained pages. Every value given to an HTML template is escaped."""

import base64
import re
from typing import Any

import jinja2

from pj.images import ImageSource, encoded, load_image
from pj.runtime.errors import UnusableRow

THUMBNAIL = 448
TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("pj", ""),
    autoescape=jinja2.select_autoescape(),
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
)


def render(template: str, **context: Any) -> str:
    """Render `template`, a path inside pj/."""
    page = TEMPLATES.get_template(template).render(context)
    return page.encode(errors="replace").decode()  # a model's text may hold half a surrogate pair


def as_markdown(name: object) -> str:
    """Write a user's name for something in a Markdown table: as code if it is plain, and otherwise escaped."""
    escaped = re.sub(r"[^\w ./:=,+-]", lambda character: f"&#{ord(character[0])};", str(name))
    return f"`{name}`" if escaped == str(name) else escaped


def data_uri(source: ImageSource) -> str | None:
    """Return a thumbnail for a page, or None if the image can no longer be read."""
    try:
        image = load_image(source)
    except UnusableRow:
        return None
    image.thumbnail((THUMBNAIL, THUMBNAIL))
    return f"data:image/jpeg;base64,{base64.b64encode(encoded(image, 'JPEG', quality=85, subsampling=0)).decode()}"

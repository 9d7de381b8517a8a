"""Self-contained pages. Every value given to an HTML template is escaped."""

import base64
import io
from pathlib import Path
from typing import Any

import jinja2

from pj.data.images import ImageSource, load_image
from pj.runtime.storage import atomic_write

THUMBNAIL = 448
TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("pj", ""),
    autoescape=jinja2.select_autoescape(),
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
)


def write_page(path: Path, template: str, **context: Any) -> None:
    """Render `template`, a path inside pj/."""
    page = TEMPLATES.get_template(template).render(context)
    with atomic_write(path) as file:
        file.write(page.encode(errors="replace").decode())  # a model's text may hold half a surrogate pair


def data_uri(source: ImageSource) -> str:
    file = io.BytesIO()
    image = load_image(source)
    image.thumbnail((THUMBNAIL, THUMBNAIL))
    image.save(file, "JPEG", quality=85, subsampling=0)
    return f"data:image/jpeg;base64,{base64.b64encode(file.getvalue()).decode()}"

"""The page's Jinja templates in one language. They escape every value that is not marked as HTML."""

import functools
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import jinja2
from markupsafe import Markup

from models.conversation import Progress
from models.hardware import cards
from models.notes import is_routine
from models.tasks.pace import TaskProgress
from models.tasks.scan import report
from models.tasks.scan.formats import ENDINGS
from models.utils.time_of_day import readable
from models.utils.units import format_size, format_time
from webapp.http.language import preferred, translator
from webapp.page import details, markdown
from webapp.page.labels import Labels, frame_address, model_name, tenths

STATIC, TEMPLATES = (Path(__file__).with_name(name) for name in ("static", "templates"))


class Templates:
    def __init__(self, language: str, root_path: str, is_operator: bool = True) -> None:
        self.t = translator(language, is_operator)
        self.root_path = root_path
        self.labels = Labels(self.t)
        self._environment = jinja2.Environment(
            loader=jinja2.FileSystemLoader([TEMPLATES, STATIC, report.TEMPLATES]),
            autoescape=True,
            undefined=jinja2.StrictUndefined,
            trim_blocks=True,
            lstrip_blocks=True,
            auto_reload=False,
        )
        self._environment.globals.update(
            t=self.t,
            root=root_path,
            labels=self.labels,
            details=details,
            frame_address=frame_address,
            scan_formats=ENDINGS,
        )
        self._environment.tests.update(routine=is_routine)
        self._environment.filters.update(
            t=self.t,
            markdown=markdown.render,
            time=format_time,
            tenths=tenths,
            size=format_size,
            card_label=cards.label,
            date_and_time=functools.partial(readable, with_date=True),
            iso_time=lambda seconds: datetime.fromtimestamp(seconds, UTC).isoformat(timespec="seconds"),
            model_name=model_name,
        )

    def render(self, name: str, **values: object) -> Markup:
        return Markup(self._environment.get_template(f"{name}.html").render(values).strip())

    def __getitem__(self, name: str) -> Any:
        """The macros of a template, as in `templates["plan"].card(share)`."""
        return self._environment.get_template(f"{name}.html").module

    def error(self, message: str) -> Markup:
        return self["common"].error(message)

    def notes(self, texts: Sequence[str]) -> Markup:
        return self["common"].notes(texts)

    def progress(self, progress: Progress | TaskProgress) -> Markup:
        return self["common"].step(progress.text, progress.done, progress.total)


templates_in = functools.cache(Templates)


def templates_for(headers: Mapping[str, str], root_path: str) -> Templates:
    return templates_in(preferred(headers.get("accept-language", "")), root_path)

"""The reports' templates. Whatever is put into one is escaped."""

import jinja2


def template(name: str) -> jinja2.Template:
    loader = jinja2.PackageLoader("latentsmith.reports", "")
    pages = jinja2.Environment(loader=loader, autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    return pages.get_template(name)

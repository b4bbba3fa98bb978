"""Filling the HTML templates in `templates/`, which escape every value."""


def render_html(template: str, **values: object) -> str:
    """Return the named template filled with these values. A value that it uses but does not get is an error."""
    from jinja2 import Environment, PackageLoader, StrictUndefined

    environment = Environment(
        loader=PackageLoader("bbp.analyses"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    return environment.get_template(template).render(values)

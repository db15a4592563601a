"""The printing, plotting and reporting that all results share. Rendering libraries are imported on first use."""

from base64 import b64encode
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, cast

from heldout.api.call_record import RecordedCall
from heldout.evaluation.setup import EvaluationSetup
from heldout.io.output import check_writable, write_atomically
from heldout.report import pages
from heldout.report.formats import PAGE_SUFFIXES, PLOT_SUFFIXES
from heldout.report.page import Page, Section
from heldout.report.text import render_text
from heldout.typing import FilePath

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

    from heldout.report.plots.catalog import PlotCatalog, PlotFactories


class ReportMixin:
    """Gives a result its text, plots, HTML report and notebook display."""

    _call = RecordedCall()  # set by `record_call`
    _setup: EvaluationSetup | None = None

    def __repr__(self) -> str:
        return render_text(self._build_page())

    def pictures(self) -> list[str]:
        """List the kinds of plot that this result can draw.

        Returns
        -------
        list of str
            Values for `kind` in `plot` and `write_plot`. The first is the default.

        Examples
        --------
        >>> import heldout as ho
        >>> ho.compare_folds({"A": [1, 2, 3], "B": [2, 2, 4]}).pictures()
        ['differences', 'errors']
        """
        return list(self._get_plot_catalog().list_factories())

    def plot(self, kind: str | None = None, ax: "Axes | None" = None) -> "Figure":
        """Draw a plot.

        Parameters
        ----------
        kind : str, optional
            One of `pictures()`, by default the first. "factor" means the first "factor:NAME".
        ax : matplotlib.axes.Axes, optional
            The axes to draw on. By default a figure is created, without pyplot.

        Returns
        -------
        matplotlib.figure.Figure

        Examples
        --------
        >>> import heldout as ho
        >>> figure = ho.compare_folds({"A": [1, 2, 3], "B": [2, 2, 4]}).plot("errors")
        >>> figure.axes[0].get_title("left")
        'Training and test error'
        """
        from heldout.report.plots.canvas import render_figure

        make_plot, *_ = self._get_plot_catalog().find_factories(kind).values()
        return render_figure(make_plot(), ax)

    def write_plot(self, path: FilePath, kind: str | None = None) -> None:
        """Write a plot to a file, atomically and never over an input.

        Parameters
        ----------
        path : str or path-like
            A .png, .svg or .pdf file.
        kind : str, optional
            As in `plot`.

        Examples
        --------
        >>> import heldout as ho, tempfile
        >>> result = ho.compare_folds({"A": [1, 2, 3], "B": [2, 2, 4]})
        >>> with tempfile.TemporaryDirectory() as directory:
        ...     result.write_plot(f"{directory}/errors.svg", "errors")
        """
        from heldout.report.plots.canvas import serialize_figure

        check_writable(path, self._call.inputs, PLOT_SUFFIXES)
        self._write_bytes(path, serialize_figure(self.plot(kind), Path(path).suffix[1:].lower()))

    def report(self, path: FilePath, *, also: str | Sequence[str] = (), command: str | None = None) -> None:
        """Write a self-contained HTML report, atomically and never over an input.

        Parameters
        ----------
        path : str or path-like
            An .html file.
        also : str or sequence of str, optional
            Kinds of plot to add to the default ones, such as "learning".
        command : str, optional
            The command that reproduces the result. By default the report shows the Python call.

        Examples
        --------
        >>> import heldout as ho, tempfile
        >>> result = ho.compare_folds({"A": [1, 2, 3], "B": [2, 2, 4]})
        >>> with tempfile.TemporaryDirectory() as directory:
        ...     result.report(f"{directory}/review.html")
        """
        from heldout.report.html import RenderedPlot, render_document
        from heldout.report.plots.canvas import render_inline_svg

        check_writable(path, self._call.inputs, PAGE_SUFFIXES)
        catalog, page = self._get_plot_catalog(), self._build_page()
        requested: PlotFactories = {}
        for kind in [also] if isinstance(also, str) else also:
            requested |= catalog.find_factories(kind)
        code = command or (self._call.text and f"import heldout as ho\n\n{self._call.text}")
        sections = [
            *(page.sections or self._generate_sections(catalog, requested)),
            pages.build_reproduction_section(catalog.subject, code),
        ]
        factories = catalog.list_factories()
        plots = {kind: factories[kind]() for section in sections for kind in section.plots}
        rendered_plots = {
            kind: RenderedPlot(plot.title, plot.caption, render_inline_svg(plot))
            for kind, plot in plots.items()
        }
        verdict = [*page.verdict, *filter(None, (section.headline for section in sections))]
        self._write_bytes(
            path, render_document(replace(page, verdict=verdict, sections=sections), rendered_plots).encode()
        )

    def _repr_html_(self) -> str:
        from heldout.report.html import RenderedPlot, render_fragment

        page, plots = self._build_page(), {}
        for kind in (kind for section in page.sections for kind in section.plots):
            from heldout.report.plots.canvas import render_figure, serialize_figure

            plot = self._get_plot_catalog().find_factories(kind)[kind]()
            image = b64encode(serialize_figure(render_figure(plot), "png", dpi=130)).decode()
            plots[kind] = RenderedPlot(plot.title, plot.caption, image)
        return render_fragment(page, plots)

    def _get_subject(self) -> pages.Subject:
        """Return the plain value that pages and plots are built from."""
        return cast(pages.Subject, self)

    def _check_inputs_unchanged(self) -> None:
        """Raise `InputError` if the caller modified an input that lazy results read."""

    def _build_page(self) -> Page:
        return pages.build_page(self._get_subject())

    def _get_plot_catalog(self) -> "PlotCatalog[object]":
        from heldout.report.plots.catalog import PlotCatalog

        self._check_inputs_unchanged()
        return PlotCatalog.from_subject(self._get_subject())

    def _generate_sections(
        self, catalog: "PlotCatalog[object]", requested: "PlotFactories"
    ) -> Iterator[Section]:
        yield from pages.generate_model_sections(self._setup)
        yield from catalog.generate_sections(requested)
        yield from pages.generate_coefficient_sections(catalog.subject)

    def _write_bytes(self, path: FilePath, content: bytes) -> None:
        write_atomically(
            path, lambda temporary_path: temporary_path.write_bytes(content), inputs=self._call.inputs
        )

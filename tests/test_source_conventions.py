import inspect
import re
from graphlib import TopologicalSorter

import grimp
import pytest

import heldout as ho
from heldout import model_selection

PUBLIC_OBJECTS = {
    f"{module.__name__}.{name}": getattr(module, name)
    for module in (ho, model_selection)
    for name in module.__all__
    if inspect.isfunction(getattr(module, name)) or inspect.isclass(getattr(module, name))
}


def parse_sections(docstring):
    """Return the body of each numpydoc section, by heading."""
    _, *parts = re.split(r"^(\w[\w ]*)\n-{3,}$", inspect.cleandoc(docstring or ""), flags=re.MULTILINE)
    return dict(zip(parts[::2], parts[1::2], strict=True))


def test_modules_have_no_import_cycle():
    graph = grimp.build_graph("heldout", cache_dir=None)  # includes local and TYPE_CHECKING imports
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    assert "heldout.api.compare" in TopologicalSorter(imports).static_order()  # raises CycleError


@pytest.mark.parametrize("name", PUBLIC_OBJECTS)
def test_public_docstring_has_numpydoc_sections(name):
    public_object = PUBLIC_OBJECTS[name]
    sections = parse_sections(public_object.__doc__)
    assert ">>>" in sections.get("Examples", "")
    if inspect.isfunction(public_object):
        assert "Returns" in sections
    elif issubclass(public_object, Exception) or "Attributes" in sections:
        return  # users receive these, and do not construct them
    parameter_lines = re.findall(r"^\S[^:\n]*", sections.get("Parameters", ""), flags=re.MULTILINE)
    documented_names = set(re.findall(r"\w+", " ".join(parameter_lines)))
    assert set(inspect.signature(public_object).parameters) - documented_names == set()

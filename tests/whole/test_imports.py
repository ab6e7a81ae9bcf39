import graphlib
import re

import grimp

from etl.core.registry import installed_pipelines


def test_no_modules_import_each_other():
    """Imports inside functions and for type checking count too."""
    graph = grimp.build_graph("etl", cache_dir=None)
    # `etl` itself only gathers the public names.
    modules = graph.modules - {"etl"}
    imports = {name: graph.find_modules_directly_imported_by(name) - {"etl"} for name in modules}
    assert len(list(graphlib.TopologicalSorter(imports).static_order())) == len(modules)


def test_a_pipeline_does_not_import_its_page_or_its_demo():
    def is_optional(module):
        return re.match(r"etl(\.\w+)?\.(page|demo|dashboard)(_|\.|$)", module)

    graph = grimp.build_graph("etl", cache_dir=None)
    for task in installed_pipelines().values():
        imported = graph.find_upstream_modules(task.partition(":")[0])
        assert not [name for name in imported if is_optional(name)]

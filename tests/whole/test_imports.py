import graphlib

import grimp


def test_no_modules_import_each_other():
    """Imports inside functions and for type checking count too."""
    graph = grimp.build_graph("etl", cache_dir=None)
    # `etl` itself only gathers the public names.
    modules = graph.modules - {"etl"}
    imports = {name: graph.find_modules_directly_imported_by(name) - {"etl"} for name in modules}
    assert len(list(graphlib.TopologicalSorter(imports).static_order())) == len(modules)

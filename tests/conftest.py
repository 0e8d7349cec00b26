def pytest_addoption(parser):
    parser.addoption("--slow", action="store_true", help="also run the tests marked slow or large")


def pytest_collection_modifyitems(config, items):
    if not config.getoption("--slow"):
        config.hook.pytest_deselected(items=[item for item in items if _is_heavy(item)])
        items[:] = [item for item in items if not _is_heavy(item)]


def _is_heavy(item):
    return any(marker.name in ("slow", "large") for marker in item.iter_markers())

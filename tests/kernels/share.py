"""A pytest plugin with which several processes divide the tests among them: `--share 0/4`."""


def pytest_addoption(parser):
    parser.addoption("--share", default="0/1", metavar="I/N", help="run the I-th of N shares")


def pytest_collection_modifyitems(config, items):
    index, count = map(int, config.getoption("--share").split("/"))
    # Those marked `gpu` each fill much of a card, so one process runs them in turn.
    owners = [0 if item.get_closest_marker("gpu") else n % count for n, item in enumerate(items)]
    items[:] = [item for item, owner in zip(items, owners, strict=True) if owner == index]

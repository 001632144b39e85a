"""A pytest plugin with which several processes divide the tests among them: `--share 0/4`."""


def pytest_addoption(parser):
    parser.addoption("--share", default="0/1", metavar="I/N", help="run the I-th of N shares")


def pytest_collection_modifyitems(config, items):
    index, count = map(int, config.getoption("--share").split("/"))
    items[:] = items[index::count]

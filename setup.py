"""The package list. Metadata and tool settings are in pyproject.toml."""

from setuptools import find_namespace_packages, setup

# models, kernels and tools are found through their links in megazero/, so that nothing is
# installed under those bare names.
setup(
    packages=find_namespace_packages(include=["megazero", "megazero.*"], exclude=["*.__pycache__"]),
    package_data={"megazero": ["py.typed"]},
)

"""Installs CoOp's top-level directories inside the package. All metadata is in pyproject.toml."""

from setuptools import find_packages, setup

DIRECTORIES = {
    f"manipt.{directory}": directory for directory in ("trainers", "datasets", "configs")
}

setup(
    packages=[*find_packages("src"), *DIRECTORIES],
    package_dir={"manipt": "src/manipt", **DIRECTORIES},
    package_data={
        "manipt": ["py.typed", "workflows/report/*.csv", "web/static/*"],
        "manipt.configs": ["**/*.yaml", "**/*.json"],
    },
)

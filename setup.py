"""Lists the packages. The rest of the metadata is in pyproject.toml."""

from setuptools import find_packages, setup

# Recipes and the zoo sit at the top of the repository, and inside the package once installed.
SHIPPED = {"multi_token.configs": "configs", "multi_token.model_zoo": "model_zoo"}

setup(
    packages=[*find_packages(include=["multi_token*"]), *SHIPPED],
    package_dir=SHIPPED,
    package_data={
        "multi_token": ["py.typed"],
        "multi_token.evaluation": ["*.html"],
        "multi_token.inputs": ["*.yaml"],
        "multi_token.serving": ["page/*"],
        "multi_token.configs": ["*.yaml", "*.json"],
        "multi_token.model_zoo": ["index.json", "*/*"],
    },
)
